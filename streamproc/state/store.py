"""One shard's state store: applies events, and flushes the changes for a commit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from heapq import nlargest, nsmallest
from typing import Protocol, cast

import msgspec

from streamproc.fold.activity import TerminationLog
from streamproc.fold.buckets import ACTIVITY_RETENTION_MS, TerminationBuckets
from streamproc.fold.causes import CauseClassifier
from streamproc.fold.diagnostics import MAX_DIAGNOSTICS_BYTES, truncate_diagnostics
from streamproc.fold.limits import CardinalityLimits
from streamproc.fold.merge import RuntimeState, ShardContext, merge_events
from streamproc.fold.row_page import PAGE_ROW_COUNT, RowPage
from streamproc.fold.totals import (
    MAX_RETAINED_OLDEST_NEW,
    STUCK_LOOKBACK_MS,
    NewContainer,
    QueueKey,
    RuntimeTotals,
    Usage,
)
from streamproc.model.event import CauseName
from streamproc.model.row import build_row_key
from streamproc.model.runtime_name import resolve_runtime_name, validate_runtime_name
from streamproc.model.validated_event import LIVE_STATES, Event
from streamproc.state.finished_rows import FinishedRowStore, hash_keys
from streamproc.state.row_lookup import RowLookup, UnappliedEvents

_encode_json = msgspec.json.Encoder().encode
# After a long downtime, expiry is spread over several commits, so that none of them times out.
_MAX_EXPIRY_BACKLOG_PER_FLUSH = 20_000
_MIN_SCAN_INTERVAL_MS = 2000
_SCANNED_ROWS_PER_INTERVAL_MS = 20


class RowSink(Protocol):
    """Receives the records of `<name>.containers`, each with its timestamp."""

    def add_finished_rows(self, keys: list[bytes], values: list[bytes], now_ms: int) -> None: ...
    def add_other_records(
        self, keys: list[bytes], values: Sequence[bytes | None], now_ms: int
    ) -> None:
        """Add live rows or tombstones."""


@dataclass(frozen=True)
class RetentionPolicy:
    """One shard's share of the retention settings."""

    max_age_ms: int
    max_finished: int
    max_expired: int
    stuck_after_ms: int = 0
    window_ms: int = ACTIVITY_RETENTION_MS


@dataclass(slots=True)
class ChangeSet:
    """The checkpoint state that has changed since the last flush. None marks a deletion.

    The values are the store's own objects, so encode them before applying more events.
    """

    totals: dict[str, RuntimeTotals] = field(default_factory=dict)
    usage: dict[str, dict[QueueKey, Usage | None]] = field(default_factory=dict)
    termination_buckets: TerminationBuckets = field(default_factory=dict)
    expired_blocks: dict[int, bytes | None] = field(default_factory=dict)


class ShardStateStore:
    """`len`, `get_row` and `iter_records` are valid only when no event is unflushed."""

    def __init__(
        self,
        default_runtime: str,
        limits: CardinalityLimits,
        classifier: CauseClassifier,
        *,
        shard: int = 0,
        shard_count: int = 1,
        finished_rows: FinishedRowStore | None = None,
    ) -> None:
        self.runtimes: dict[str, RuntimeState] = {}
        self.finished_rows = FinishedRowStore() if finished_rows is None else finished_rows
        self.termination_log = TerminationLog()
        self._classifier = classifier
        self._default_runtime = default_runtime
        self._limits = limits
        self._context = ShardContext(classifier, limits, shard_count)
        self._lookup = RowLookup(self._open_runtime, self.finished_rows, shard, shard_count)
        self._restored_runtimes: list[RuntimeState] = []
        self._unscanned_runtimes: set[RuntimeState] = set()
        self._next_scan_ms = self._written_finished_count = 0
        self._min_row_timestamp_ms = self._next_timestamp_scan_ms = 0

    def __len__(self) -> int:
        return self._context.get_live_row_count() + len(self.finished_rows)

    def restore_runtime(self, name: str, totals: RuntimeTotals) -> None:
        self._limits.runtime_names.add(name)
        runtime = self.runtimes[name] = RuntimeState(name, self._context, totals)
        self._restored_runtimes.append(runtime)
        self._unscanned_runtimes.add(runtime)

    def get_row(self, runtime_name: str, identifier: str, attempt: int = 0) -> bytes | None:
        """Return the row's JSON, or None if it does not exist or has expired."""
        runtime = self.runtimes.get(runtime_name)
        if runtime and (record := runtime.get_record(identifier, attempt)):
            return _encode_json(record)
        hashes = hash_keys([build_row_key(runtime_name, identifier, attempt)]).tolist()
        sequence_number = self.finished_rows.find_sequence_numbers(hashes).get(0)
        return None if sequence_number is None else self.finished_rows.get_value(sequence_number)

    def iter_records(self) -> Iterator[tuple[bytes, bytes]]:
        """Yield each row's key and JSON: the finished rows, oldest change first, then the live."""
        yield from self.finished_rows
        for runtime in self.runtimes.values():
            for key, record in runtime.iter_records():
                yield key, _encode_json(record)

    def apply_events(self, events: list[Event]) -> UnappliedEvents:
        unapplied = UnappliedEvents()
        events, fields, runtimes = self._lookup.find_runtimes(events, unapplied)
        rows = self._lookup.find_rows(events, fields, runtimes, unapplied)
        for index, error in merge_events(fields, runtimes, rows):
            unapplied.rejected.append((events[index], error))
        for events in unapplied.events_by_target_shard.values():
            self._truncate_diagnostics(events)
        return unapplied

    def flush_full_pages(self, now_ms: int, sink: RowSink | None) -> int:
        """Write the full pages of finished rows while they are in the CPU cache, and count them."""
        page_count = self._context.get_finished_row_count() // PAGE_ROW_COUNT
        for _ in range(page_count):
            self._write_finished_rows(self._context.flush_finished_rows(), now_ms, sink)
        return page_count

    def flush_changes(self, now_ms: int, retention: RetentionPolicy, sink: RowSink) -> ChangeSet:
        """Pass the changed and the expired rows to `sink`, and return the other changes."""
        changes = self._flush_runtimes(now_ms, sink)
        self._scan_new_rows(now_ms, now_ms - retention.stuck_after_ms - STUCK_LOOKBACK_MS, changes)
        changes.termination_buckets = self.termination_log.flush_buckets(
            now_ms, retention.window_ms
        )
        expired_keys, sequence_numbers = self.finished_rows.expire_rows(
            cutoff_ms=now_ms - retention.max_age_ms,
            max_retained=retention.max_finished,
            max_count=self._written_finished_count + _MAX_EXPIRY_BACKLOG_PER_FLUSH,
        )
        self._written_finished_count = 0
        if expired_keys:
            changes.expired_blocks = self.finished_rows.record_expired_keys(
                expired_keys, sequence_numbers, retention.max_expired
            )
            sink.add_other_records(expired_keys, [None] * len(expired_keys), now_ms)
        return changes

    def find_min_row_timestamp(self, now_ms: int) -> int:
        """Return a lower bound for the timestamp of each row's latest record, after a flush."""
        if now_ms >= self._next_timestamp_scan_ms:
            min_ms = self.finished_rows.find_earliest_change_time()
            for runtime in self.runtimes.values():
                min_ms = runtime.find_earliest_arrival(min_ms)
            self._min_row_timestamp_ms = min_ms
            scanned_count = self._context.get_live_row_count() + len(self.runtimes)
            self._next_timestamp_scan_ms = now_ms + _get_scan_interval_ms(scanned_count)
        self._min_row_timestamp_ms = min(self._min_row_timestamp_ms, now_ms)
        return self._min_row_timestamp_ms

    def flush_rows(self, now_ms: int) -> None:
        """Store the finished rows and update the totals, with no output and no expiry."""
        self._flush_runtimes(now_ms, None)

    def _flush_runtimes(self, now_ms: int, sink: RowSink | None) -> ChangeSet:
        changes, page = ChangeSet(), RowPage()
        while self._context.get_finished_row_count():
            self._write_finished_rows(self._context.flush_finished_rows(), now_ms, sink)
        for runtime in dict.fromkeys(self._lookup.active_runtimes.values()):
            totals = runtime.totals
            # A runtime whose events all belong to other shards has nothing to store here.
            if not (runtime.has_changes() or totals.ignored_event_count):
                continue
            for sequence_number, previous in runtime.flush_reloaded_rows(page):
                written_at = self.finished_rows.remove_row(sequence_number)
                self.termination_log.count_terminations([previous], written_at, now_ms, sign=-1)
            for live_page in runtime.flush_live_rows(now_ms, has_output=sink is not None):
                cast(RowSink, sink).add_other_records(
                    live_page.keys, live_page.encode_values(), now_ms
                )
            changes.usage[runtime.name] = runtime.flush_totals()
            totals.oldest_new = [
                row for row in totals.oldest_new if runtime.is_row_new(row.identifier, row.attempt)
            ]
            totals.last_event_at = now_ms
            changes.totals[runtime.name] = totals
            self._unscanned_runtimes.add(runtime)
        if page.keys:
            self._write_finished_rows(page, now_ms, sink)
        self._lookup.active_runtimes.clear()
        while self._restored_runtimes:
            if (runtime := self._restored_runtimes.pop()).has_changes():
                changes.usage[runtime.name] = runtime.flush_totals()
        return changes

    def _write_finished_rows(self, page: RowPage, now_ms: int, sink: RowSink | None) -> None:
        values = page.encode_values()
        if sink:
            sink.add_finished_rows(page.keys, values, now_ms)
        self.finished_rows.add_rows(page.keys, values, [now_ms] * len(values), page.hashes)
        self.termination_log.count_terminations(page.records, now_ms, now_ms)
        self._written_finished_count += len(page.keys)

    def _truncate_diagnostics(self, events: list[Event]) -> None:
        """Bound the size of repartitioned `events`, once the cause rules have seen the text."""
        for event in events:
            if event.diagnostics and len(event.diagnostics) > MAX_DIAGNOSTICS_BYTES:
                runtime_name = resolve_runtime_name(event, self._default_runtime)
                cause, reason, _, _ = self._classifier.classify_termination(
                    runtime_name, event.state, event.exit_code, event.diagnostics, event.cause
                )
                event.diagnostics = truncate_diagnostics(event.diagnostics)
                if event.state not in LIVE_STATES:
                    event.cause, event.reason = cast(CauseName, cause), event.reason or reason

    def _open_runtime(self, event_runtime_name: str | None) -> RuntimeState:
        name = validate_runtime_name(event_runtime_name) or self._default_runtime
        if name not in self.runtimes:
            self._limits.register_runtime(name)
            self.runtimes[name] = RuntimeState(name, self._context, RuntimeTotals())
        return self.runtimes[name]

    def _scan_new_rows(self, now_ms: int, pivot_ms: int, changes: ChangeSet) -> None:
        """Update `oldest_new` periodically, which costs far less than updating it per event."""
        if now_ms < self._next_scan_ms:
            return
        scanned_count = 0
        for runtime in self._unscanned_runtimes:
            if runtime.totals.new_count:
                scanned_count += len(runtime.rows)
                oldest_new = _select_new_rows(runtime.list_new_rows(), pivot_ms)
                if oldest_new != runtime.totals.oldest_new:
                    runtime.totals.oldest_new = oldest_new
                    changes.totals[runtime.name] = runtime.totals
        self._unscanned_runtimes = set()
        self._next_scan_ms = now_ms + _get_scan_interval_ms(scanned_count)


def _get_scan_interval_ms(scanned_count: int) -> int:
    return max(_MIN_SCAN_INTERVAL_MS, scanned_count // _SCANNED_ROWS_PER_INTERVAL_MS)


def _select_new_rows(rows: list[tuple[int, str, int]], pivot_ms: int) -> list[NewContainer]:
    """Select the rows created nearest to `pivot_ms`, on both sides.

    The very oldest rows may come from a replayed log, and would hide those that are stuck now.
    """
    earlier = nlargest(MAX_RETAINED_OLDEST_NEW, [row for row in rows if row[0] < pivot_ms])
    later = nsmallest(MAX_RETAINED_OLDEST_NEW, [row for row in rows if row[0] >= pivot_ms])
    return [NewContainer(*row) for row in (*reversed(earlier), *later)]
