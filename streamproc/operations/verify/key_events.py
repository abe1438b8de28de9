"""Collects the events of selected row keys, and what is known about the effect of each."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from streamproc.ingest.input_records import split_record
from streamproc.model.runtime_name import get_explicit_runtime_name, normalize_runtime_name
from streamproc.model.validated_event import LIVE_STATES, Event
from streamproc.operations.verify.history import (
    ApplicationHistory,
    compute_row_keys,
    find_runtime_name,
)
from streamproc.operations.verify.input_reader import (
    MISSING_TIMESTAMP_MS,
    InputReader,
    InputSlice,
    deserialize_records,
)
from streamproc.operations.verify.table_index import find_members
from streamproc.serde import DecodedBatch, EventDeserializer
from streamproc.settings.schema import Settings
from streamproc.state.checkpoint import decode_value
from streamproc.state.finished_rows import hash_keys
from streamproc.state.hash_index import Hashes

_SCHEMA_REASONS = {"unsupported_format", "unknown_schema", "invalid_schema"}
"""The daemon may have lacked a schema that the registry has now."""


@dataclass(slots=True)
class KeyEvents:
    required: list[Event] = field(default_factory=list)
    """The events that the daemon has certainly folded into the row."""
    optional: list[Event] = field(default_factory=list)
    """The events that a limit may have rejected, or that `forget` may have removed."""
    predates_upgrade: bool = False
    has_unknown_event: bool = False
    """An event is in flight, or depends on the daemon's clock or on earlier settings."""


class KeyEventCollector:
    def __init__(
        self, settings: Settings, history: ApplicationHistory, sorted_hashes: Hashes
    ) -> None:
        self.events_by_key: dict[bytes, KeyEvents] = defaultdict(KeyEvents)
        self._default_runtime = settings.default_runtime
        self._history = history
        self._sorted_hashes = sorted_hashes
        self._deserializer = EventDeserializer(settings.timezone)
        self._no_timezone_deserializer = EventDeserializer()

    async def collect_events(self, reader: InputReader, repartitioned_records: list[bytes]) -> None:
        for record in repartitioned_records:
            self._mark_unknown(decode_value("rerouted", record))
        async for input_slice in reader.read_slices():
            decoded = deserialize_records(
                self._deserializer, input_slice.records, input_slice.schemas
            )
            if input_slice.is_committed:
                self._add_events(input_slice, decoded)
                self._mark_unknown(list(self._iter_ambiguous_events(input_slice, decoded)))
            else:
                self._mark_unknown(decoded.events)

    def _add_events(self, input_slice: InputSlice, decoded: DecodedBatch) -> None:
        history, reasons = self._history, self._history.rejection_reasons
        partial_indexes = {index for index, _ in decoded.partially_rejected}
        for index, key_events in self._select_events(decoded.events):
            event, record_index = decoded.events[index], decoded.get_record_index(index)
            record = input_slice.records[record_index]
            runtime_name = find_runtime_name(event, self._default_runtime)
            predates_upgrade = (record.timestamp or 0) <= history.upgraded_at_ms
            key_events.predates_upgrade |= predates_upgrade
            key_events.has_unknown_event |= event.timestamp == MISSING_TIMESTAMP_MS
            has_limited_queue = "too_many_queues" in reasons and (event.queue or event.node_label)
            may_lack_schema = (
                not reasons.isdisjoint(_SCHEMA_REASONS)
                and split_record(record)[0] in input_slice.schemas
            )
            is_optional = (
                may_lack_schema
                or history.precedes_forget(runtime_name, input_slice.partition, record.offset)
                or history.may_exceed_runtime_limit(
                    runtime_name, event, input_slice.partition, record.offset
                )
                or ("too_many_live" in reasons and event.state in LIVE_STATES)
                # Format 1 rejected these events entirely.
                or (predates_upgrade and (has_limited_queue or record_index in partial_indexes))
            )
            if has_limited_queue:
                key_events.optional.append(event)
                event = replace(event, queue=None, node_label=None)
            (key_events.optional if is_optional else key_events.required).append(event)

    def _iter_ambiguous_events(
        self, input_slice: InputSlice, decoded: DecodedBatch
    ) -> Iterator[Event]:
        """Yield the events that earlier settings or format 1 would assign to another row."""
        history, records, schemas = self._history, input_slice.records, input_slice.schemas
        if len(history.default_runtimes) > 1:
            for event in decoded.events:
                if not normalize_runtime_name(
                    get_explicit_runtime_name(event.runtime_name, event.identifier)
                ):
                    for name in history.default_runtimes:
                        yield replace(event, runtime_name=name)
        if history.has_changed_timezone:
            rejected = deserialize_records(
                self._no_timezone_deserializer, records, schemas
            ).rejected
            rejected_records = [records[index] for index, _ in rejected]
            yield from deserialize_records(self._deserializer, rejected_records, schemas).events
        for index, event in enumerate(decoded.events if history.upgraded_at_ms > 0 else ()):
            if event.attempt:
                record = records[decoded.get_record_index(index)]
                if (record.timestamp or 0) <= history.upgraded_at_ms:
                    yield from (event, replace(event, attempt=0))

    def _mark_unknown(self, events: list[Event]) -> None:
        for _, key_events in self._select_events(events):
            key_events.has_unknown_event = True

    def _select_events(self, events: list[Event]) -> Iterator[tuple[int, KeyEvents]]:
        keys = compute_row_keys(events, self._default_runtime)
        for index in np.flatnonzero(find_members(self._sorted_hashes, hash_keys(keys))).tolist():
            yield index, self.events_by_key[keys[index]]
