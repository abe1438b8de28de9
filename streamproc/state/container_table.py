"""The fold without Kafka."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched

import msgspec

from streamproc.common.clock import get_current_time_ms
from streamproc.common.errors import InvalidEventError
from streamproc.fold.causes import CauseClassifier
from streamproc.fold.limits import CardinalityLimits
from streamproc.fold.totals import build_summary
from streamproc.model.cause_rule import CauseRule
from streamproc.model.event import ResourceStatusEvent
from streamproc.model.row import ContainerRow
from streamproc.model.runtime_name import normalize_runtime_name
from streamproc.model.summary import RuntimeSummary
from streamproc.model.validated_event import Event, Rejection
from streamproc.serde import EventDeserializer, encode_event_object
from streamproc.state.store import ShardStateStore

_BATCH_SIZE = 500
_EVENTS_PER_FLUSH = 20_000
# No termination is recent at this time, so none is counted for alerts.
_FLUSH_TIME_MS = 2**62
_decode_row = msgspec.json.Decoder(ContainerRow).decode


class ContainerTable:
    """Rows and totals, exactly as the daemon computes them. Nothing expires."""

    def __init__(
        self,
        default_runtime: str = "default",
        timezone: str | None = None,
        cause_rules: Sequence[CauseRule] = (),
    ) -> None:
        self._default_runtime = normalize_runtime_name(default_runtime)
        self._store = ShardStateStore(
            self._default_runtime, CardinalityLimits(), CauseClassifier(cause_rules)
        )
        self._deserializer = EventDeserializer(timezone)
        self._unflushed_count = 0

    def __len__(self) -> int:
        return len(self._flush_store())

    def apply(self, event: ResourceStatusEvent | bytes) -> None:
        """Fold an event, or a record's bytes. Raises `InvalidEventError` if it is invalid."""
        self.apply_all([event])

    def apply_all(self, events: Iterable[ResourceStatusEvent | bytes]) -> None:
        """Fold every valid event, and then raise `InvalidEventError` if one was invalid.

        An event with an invalid attribute is folded without it, and counts as invalid.
        """
        errors: list[InvalidEventError] = []
        default_timestamp = get_current_time_ms()
        for batch in batched(events, _BATCH_SIZE, strict=False):
            self._apply_batch(batch, default_timestamp, errors)
            del errors[1:]
        if errors:
            raise errors.pop()  # Left in the list, it would be in a cycle with this frame.

    def apply_validated_events(self, events: list[Event]) -> list[Rejection]:
        """Fold events from an `EventDeserializer`. Returns those that exceed a limit."""
        rejected = self._store.apply_events(events).rejected
        self._store.flush_full_pages(_FLUSH_TIME_MS, None)
        self._unflushed_count += len(events)
        if self._unflushed_count >= _EVENTS_PER_FLUSH:
            self._flush_store()
        return rejected

    def get(
        self, identifier: str, runtime_name: str | None = None, attempt: int = 0
    ) -> ContainerRow | None:
        """Return a copy of the row of one attempt of one container."""
        name = normalize_runtime_name(runtime_name) or self._default_runtime
        value = self._flush_store().get_row(name, str(identifier), int(attempt))
        return None if value is None else _decode_row(value)

    def rows(self) -> Iterator[ContainerRow]:
        """Yield a copy of each row: the finished rows, oldest change first, and then the live."""
        return map(_decode_row, self.iter_encoded_rows())

    def iter_encoded_rows(self) -> Iterator[bytes]:
        """Yield each row as the JSON of `<name>.containers`."""
        return (value for _, value in self.iter_records())

    def iter_records(self) -> Iterator[tuple[bytes, bytes]]:
        """Yield each row's Kafka key and JSON."""
        return self._flush_store().iter_records()

    def summaries(self) -> list[RuntimeSummary]:
        """Return one summary for each runtime, sorted by name."""
        runtimes = self._flush_store().runtimes
        summaries = [build_summary(name, runtimes[name].totals) for name in sorted(runtimes)]
        return [summary for summary in summaries if any(summary.containers.values())]

    def count_late_starts(self) -> int:
        """Count the ignored RUNNING and SUSPEND events that are dated after their row's finish."""
        return sum(runtime.totals.late_start_count for runtime in self._store.runtimes.values())

    def _apply_batch(
        self,
        events: Iterable[ResourceStatusEvent | bytes],
        default_timestamp: int,
        errors: list[InvalidEventError],
    ) -> None:
        values = []
        for event in events:
            try:
                values.append(event if isinstance(event, bytes) else encode_event_object(event))
            except InvalidEventError as error:
                errors.append(error)
        decoded = self._deserializer.deserialize_batch(values, lambda _: default_timestamp)
        rejected = decoded.collect_errors(self.apply_validated_events(decoded.events))
        errors += [error for _, error in rejected]

    def _flush_store(self) -> ShardStateStore:
        if self._unflushed_count:
            self._store.flush_rows(_FLUSH_TIME_MS)
            self._unflushed_count = 0
        return self._store
