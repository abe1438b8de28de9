"""The merge rules: how an event changes a row, and the counts that follow from the rows.

Every rule is a minimum or a maximum, so order and duplicates do not matter, except between events
with equal timestamps:

- `containerState` only moves forward: NEW, RUNNING, COMPLETE. Any of them may be seen first.
- Among INIT events, and among RUNNING and SUSPEND events, the latest gives `state` and `reason`.
- Among terminal events, the one with the highest precedence gives them: see `_has_precedence`.
- `createdAt` is the least timestamp of any event, and `startedAt` of a RUNNING or SUSPEND event.
- Each attribute has the value of the latest event that carries it.

A stored row holds all that the rules need, so a restored row behaves as the original did.

Cython compiles this module where a C compiler is present, and it also runs as plain Python. Only
code in the same module can reach the C fields of these classes, so they stay together.
"""

import sys
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import cython

from streamproc.common.errors import InvalidEventError
from streamproc.fold.causes import NO_EXIT_CODE, CauseClassifier, CauseFinder
from streamproc.fold.diagnostics import truncate_diagnostics
from streamproc.fold.limits import CardinalityLimits
from streamproc.fold.row_page import PAGE_ROW_COUNT, RowPage
from streamproc.fold.row_record import RowRecord, Termination
from streamproc.fold.totals import (
    QueueKey,
    RuntimeTotals,
    Usage,
    observe_durations,
    round_to_thousandths,
)
from streamproc.model.attributes import ATTRIBUTE_NAMES, Number
from streamproc.model.enums import FAILURE_CAUSES
from streamproc.model.row import build_row_key_prefix
from streamproc.model.statistics import RUN_TIME_BOUNDS_MS, START_DELAY_BOUNDS_MS
from streamproc.model.validated_event import LIVE_STATES, EventFields, get_field_index

IS_COMPILED = cython.compiled
SPECIFIC_CAUSES = frozenset({"out_of_memory", "preempted", "node_lost", "disk_failure"})
TERMINAL_STATE_BY_CAUSE = {
    "out_of_memory": "FAILED",
    "preempted": "KILLED",
    "node_lost": "FAILED",
    "disk_failure": "FAILED",
    "stopped": "KILLED",
    "killed": "KILLED",
    "error": "FAILED",
    "succeeded": "DONE",
    "unknown": "DONE",
}
"""The `state` of a row whose terminal event has YARN's state COMPLETE."""

# One bit for each attribute, in the order of their declaration.
_QUEUE_BIT = cython.declare(cython.int, 1)
_APPLICATION_BIT = cython.declare(cython.int, 2)
_HOST_BIT = cython.declare(cython.int, 4)
_NODE_LABEL_BIT = cython.declare(cython.int, 8)
_MEMORY_MB_BIT = cython.declare(cython.int, 16)
_VCORES_BIT = cython.declare(cython.int, 32)
_USER_BIT = cython.declare(cython.int, 64)
_GPUS_BIT = cython.declare(cython.int, 128)
_LABELS_BIT = cython.declare(cython.int, 256)
# The index of each field in `EventFields`.
_IDENTIFIER = cython.declare(cython.int, get_field_index("identifier"))
_STATE = cython.declare(cython.int, get_field_index("state"))
_TIMESTAMP = cython.declare(cython.int, get_field_index("timestamp"))
_EXIT_CODE = cython.declare(cython.int, get_field_index("exit_code"))
_DIAGNOSTICS = cython.declare(cython.int, get_field_index("diagnostics"))
_QUEUE = cython.declare(cython.int, get_field_index("queue"))
_APPLICATION = cython.declare(cython.int, get_field_index("application"))
_HOST = cython.declare(cython.int, get_field_index("host"))
_NODE_LABEL = cython.declare(cython.int, get_field_index("node_label"))
_MEMORY_MB = cython.declare(cython.int, get_field_index("memory_mb"))
_VCORES = cython.declare(cython.int, get_field_index("vcores"))
_USER = cython.declare(cython.int, get_field_index("user"))
_GPUS = cython.declare(cython.int, get_field_index("gpus"))
_LABELS = cython.declare(cython.int, get_field_index("labels"))
_ATTEMPT = cython.declare(cython.int, get_field_index("attempt"))
_CAUSE = cython.declare(cython.int, get_field_index("cause"))
_REASON = cython.declare(cython.int, get_field_index("reason"))
_MAX_INTERNED_VALUES = 20_000
_prefetch_checksum = 0
_get_attributes = attrgetter(*ATTRIBUTE_NAMES)
# Type checkers do not know the position of the attributes among the fields.
_create_record: Callable[..., RowRecord] = RowRecord


@cython.final
@cython.no_gc
@cython.cclass
class UsageChange:
    """The change in one queue's usage since the last flush. Python integers hold the sums."""

    is_limited: cython.bint
    """False for the rows that have neither a queue nor a node label."""
    live_row_count: cython.longlong
    """The queue's current count, not a change."""
    is_dirty: cython.bint
    container_count: cython.longlong
    memory_mb: cython.longlong
    millicores: cython.longlong
    milligpus: cython.longlong

    def __init__(self, is_limited: bool) -> None:
        self.is_limited = is_limited
        self.live_row_count = 0
        self.is_dirty = False
        self.container_count = self.memory_mb = self.millicores = self.milligpus = 0


@cython.final
@cython.no_gc
@cython.cclass
class Row:
    """One attempt of one container. Times are epoch milliseconds, and 0 means absent."""

    identifier: str
    container_state: str
    state: str
    cause: str | None
    created_at: cython.longlong
    updated_at: cython.longlong
    started_at: cython.longlong
    attempt: cython.int
    dirty_position: cython.int
    """The row's index in `dirty_rows` plus 1, or 0 if it is not dirty."""
    has_init_event: cython.bint
    is_start_delay_counted: cython.bint
    usage: UsageChange | None
    """The queue that counts this row's resources. None unless the row is live."""
    described_at: cython.longlong
    older_at: cython.longlong
    newest_mask: cython.int
    """The attributes that are dated at `described_at`."""
    older_mask: cython.int
    """The attributes that are dated at `older_at`."""
    oldest_masks: dict[int, int] | None
    """The remaining attributes, by date. Few rows have more than two dates."""
    queue: str | None
    application: str | None
    host: str | None
    node_label: str | None
    memory_mb: int | None
    vcores: Number | None
    user: str | None
    gpus: Number | None
    labels: dict[str, str] | None
    reason: str | None
    exit_code: int | None
    diagnostics: str | None
    key_hash: cython.ulonglong
    arrived_at: cython.longlong
    """The earliest time at which the row was flushed, by the daemon's clock."""


if not cython.compiled:
    # Uncompiled, slots make a row a third of the size, and much faster to create.
    globals()["Row"] = type("Row", (), {"__slots__": tuple(Row.__annotations__)})


@cython.final
@cython.cclass
class ShardContext:
    """What the runtimes of one shard share."""

    find_cause: CauseFinder
    limits: CardinalityLimits
    intern_pool: dict[Any, Any]
    max_queue_count: cython.longlong
    max_live_row_count: cython.longlong
    queue_count: cython.longlong
    live_row_count: cython.longlong
    finished_row_count: cython.longlong
    finishing_runtimes: list[RuntimeState]
    """The runtimes that have `finished_rows`."""

    def __init__(
        self, classifier: CauseClassifier, limits: CardinalityLimits, shard_count: int
    ) -> None:
        self.find_cause = classifier.find_cause
        self.limits = limits
        self.intern_pool = {}
        self.max_queue_count = limits.max_queues
        self.max_live_row_count = min(-(-limits.max_live // shard_count), sys.maxsize)
        self.queue_count = self.live_row_count = self.finished_row_count = 0
        self.finishing_runtimes = []

    def get_live_row_count(self) -> int:
        return self.live_row_count

    def get_finished_row_count(self) -> int:
        """Return the number of rows that `flush_finished_rows` has yet to move."""
        return self.finished_row_count

    def flush_finished_rows(self) -> RowPage:
        """Remove a page of newly finished rows from their runtimes, and return it."""
        row: Row
        max_count: cython.Py_ssize_t = PAGE_ROW_COUNT
        page = RowPage()
        keys: list[bytes] = page.keys
        records: list[RowRecord] = page.records
        hashes: list[int] = page.hashes
        while self.finishing_runtimes and len(keys) < max_count:
            runtime: RuntimeState = self.finishing_runtimes[0]
            rows = runtime.finished_rows[: max_count - len(keys)]
            del runtime.finished_rows[: len(rows)]
            if not runtime.finished_rows:
                del self.finishing_runtimes[0]
            self.finished_row_count -= len(rows)
            termination_counts = runtime.totals.termination_counts
            for row in rows:
                del runtime.rows[_get_row_id(row)]
                _count_start_delay(runtime, row)
                _increment_count(termination_counts, row.cause)
                _count_run_time(runtime, row)
                keys.append(_build_key(runtime, row))
                records.append(_build_record(runtime, row))
                hashes.append(row.key_hash)
        return page


@cython.final
@cython.cclass
class RuntimeState:
    """One runtime's live rows and totals in one shard.

    `rows` also holds, until it is flushed, each row that has finished or was reloaded.
    """

    name = cython.declare(str, visibility="readonly")
    key_prefix = cython.declare(bytes, visibility="readonly")
    rows = cython.declare(dict, visibility="readonly")
    totals = cython.declare(object, visibility="readonly")
    usage: dict[QueueKey, Usage]
    context: ShardContext
    usage_changes: dict[QueueKey, UsageChange]
    last_plain_termination: tuple[str, int | None, tuple[str, str | None]] | None
    """The state, exit code and classification of the last event with no diagnostics or cause."""
    # The remaining fields hold what has changed since the last flush.
    has_events: cython.bint
    dirty_rows: list[Row | None]
    """The live rows that have changed. None replaces one that has since finished."""
    finished_rows: list[Row]
    """A finished row is flushed early, so that a new row reuses its memory while it is cached."""
    reloaded_rows: list[tuple[Row, int, RowRecord]]
    dirty_queue_keys: list[QueueKey]
    new_count_change: cython.longlong
    running_count_change: cython.longlong
    suspended_count_change: cython.longlong
    start_delays: list[int]
    run_times: list[int]

    def __init__(self, name: str, context: ShardContext, totals: RuntimeTotals) -> None:
        self.name = name
        self.key_prefix = build_row_key_prefix(name).encode()
        self.rows = {}
        self.totals = totals
        self.usage = {}
        self.context = context
        self.usage_changes = {}
        self.last_plain_termination = None
        self.has_events = False
        self.dirty_rows, self.finished_rows = [], []
        self.reloaded_rows = []
        self.dirty_queue_keys = []
        self.start_delays, self.run_times = [], []
        self.new_count_change = self.running_count_change = self.suspended_count_change = 0

    def has_changes(self) -> bool:
        return self.has_events or bool(self.dirty_queue_keys)

    def restore_usage(self, queue_key: QueueKey, usage: Usage) -> None:
        self.usage[queue_key] = usage
        change = _open_queue(self, queue_key)
        if not usage.container_count:
            _mark_queue_dirty(self, change, queue_key)  # The next flush deletes it.

    def restore_live_row(self, record: RowRecord, key_hash: int, written_at: int) -> None:
        """Add a stored row, which the restored totals and usage already count."""
        row = _load_row(self.context, record, key_hash)
        row.arrived_at = written_at
        row.usage = usage = _open_queue(self, (row.queue, row.node_label))
        _count_live_row(self, usage, 1)
        self.rows[_get_row_id(row)] = row
        self.context.live_row_count += 1

    def load_finished_row(self, record: RowRecord, key_hash: int, sequence_number: int) -> Row:
        """Make a stored finished row available for merging until the next flush."""
        row = _load_row(self.context, record, key_hash)
        self.rows[_get_row_id(row)] = row
        self.reloaded_rows.append((row, sequence_number, record))
        return row

    def get_record(self, identifier: str, attempt: int) -> RowRecord | None:
        row = _find_row(self, identifier, attempt)
        return None if row is None else _build_record(self, row)

    def iter_records(self) -> Iterator[tuple[bytes, RowRecord]]:
        for row in self.rows.values():
            yield _build_key(self, row), _build_record(self, row)

    def count_container_states(self) -> tuple[int, int]:
        """Count the NEW and the RUNNING rows, independently of the totals."""
        new_count = len(self.list_new_rows())
        return new_count, len(self.rows) - new_count

    def list_new_rows(self) -> list[tuple[int, str, int]]:
        """Return the creation time, identifier and attempt of each NEW row.

        The time is no later than the row's arrival, since a producer's clock may be fast.
        """
        row: Row
        new_rows = []
        for row in self.rows.values():
            if row.container_state == "NEW":
                new_rows.append((min(row.created_at, row.arrived_at), row.identifier, row.attempt))
        return new_rows

    def find_earliest_arrival(self, limit_ms: cython.longlong) -> int:
        """Return the least of `limit_ms` and the rows' arrival times."""
        row: Row
        for row in self.rows.values():
            if row.arrived_at < limit_ms:
                limit_ms = row.arrived_at
        return limit_ms

    def is_row_new(self, identifier: str, attempt: int) -> bool:
        row = _find_row(self, identifier, attempt)
        return row is not None and row.container_state == "NEW"

    def flush_live_rows(self, now_ms: int, has_output: bool) -> Iterator[RowPage]:
        """Mark the dirty rows as clean, and yield them if `has_output`."""
        dirty_rows, self.dirty_rows = self.dirty_rows, []
        for start in range(0, len(dirty_rows), PAGE_ROW_COUNT):
            rows = _mark_rows_clean(self, dirty_rows[start : start + PAGE_ROW_COUNT], now_ms)
            if has_output:
                yield _build_page(self, rows)

    def flush_reloaded_rows(self, page: RowPage) -> list[tuple[int, RowRecord]]:
        """Move the reloaded rows that changed into `page`.

        Returns the sequence number and the previous record of each.
        """
        row: Row
        replaced = []
        for row, sequence_number, previous in self.reloaded_rows:
            del self.rows[_get_row_id(row)]
            record = _build_record(self, row)
            if record == previous:
                continue
            _count_start_delay(self, row)
            if not _has_run_time(previous.started_at or 0, previous.updated_at):
                _count_run_time(self, row)
            if previous.cause != row.cause:
                _increment_count(self.totals.correction_counts, previous.cause)
                _increment_count(self.totals.termination_counts, row.cause)
            page.keys.append(_build_key(self, row))
            page.records.append(record)
            page.hashes.append(row.key_hash)
            replaced.append((sequence_number, previous))
        self.reloaded_rows = []
        return replaced

    def flush_totals(self) -> dict[QueueKey, Usage | None]:
        """Add the pending changes to `totals` and `usage`.

        Returns the usage of each queue that changed, or None if it has no live container left.
        """
        totals = self.totals
        self.has_events = False
        totals.new_count += self.new_count_change
        totals.running_count += self.running_count_change
        totals.suspended_count += self.suspended_count_change
        self.new_count_change = self.running_count_change = self.suspended_count_change = 0
        observe_durations(totals.start_delay, START_DELAY_BOUNDS_MS, self.start_delays)
        observe_durations(totals.run_time, RUN_TIME_BOUNDS_MS, self.run_times)
        self.start_delays, self.run_times = [], []
        changed_usage = {key: _flush_queue(self, key) for key in self.dirty_queue_keys}
        self.dirty_queue_keys = []
        if len(self.context.intern_pool) > _MAX_INTERNED_VALUES:
            self.context.intern_pool.clear()
        return changed_usage


def find_rows(events: list[EventFields], runtimes: list[RuntimeState]) -> list[Row | int | None]:
    """Return the row of each event, or None if its runtime has none."""
    index: cython.Py_ssize_t
    event: tuple[Any, ...]
    rows: list[Row | int | None] = [None] * len(events)
    for index, event in enumerate(events):
        rows[index] = _find_row(runtimes[index], event[_IDENTIFIER], event[_ATTEMPT])
    if cython.compiled:
        _prefetch_rows([row for row in rows if isinstance(row, Row)])
    return rows


def merge_events(
    events: list[EventFields], runtimes: list[RuntimeState], rows: list[Row | int | None]
) -> list[tuple[int, InvalidEventError]]:
    """Merge each event into its row. Returns the index and error of each that exceeds a limit.

    An entry of `rows` is the event's row, the hash of its key if it had none, or None to skip it.
    """
    index: cython.Py_ssize_t
    rejected = []
    for index, row in enumerate(rows):
        if row is None:
            continue
        runtime: RuntimeState = runtimes[index]
        try:
            if not isinstance(row, Row):
                row = _get_or_create_row(runtime, events[index], row)
            _merge_event(runtime, row, events[index])
        except InvalidEventError as error:
            rejected.append((index, error))
    return rejected


# The merge rules.


@cython.cfunc
def _merge_event(runtime: RuntimeState, row: Row, event: tuple[Any, ...]) -> cython.void:
    timestamp: cython.longlong = event[_TIMESTAMP]
    state: str = event[_STATE]
    runtime.has_events = True
    if timestamp < row.created_at:
        row.created_at = timestamp
    if state == "RUNNING" or state == "SUSPEND":
        _merge_start(runtime, row, event, state, timestamp)
    elif state == "INIT" or state == "NEW":
        _merge_init(row, event, timestamp)
    else:
        _merge_termination(runtime, row, event, state, timestamp)
    if row.cause is None and not row.dirty_position:
        runtime.dirty_rows.append(row)
        row.dirty_position = len(runtime.dirty_rows)
    # Last, because a queue limit raises, and must not block the state change.
    _merge_attributes(runtime, row, event, timestamp)


@cython.cfunc
def _merge_init(row: Row, event: tuple[Any, ...], timestamp: cython.longlong) -> cython.void:
    row.has_init_event = True
    if row.container_state == "NEW" and timestamp >= row.updated_at:
        row.updated_at = timestamp
        row.reason = event[_REASON]


@cython.cfunc
def _merge_start(
    runtime: RuntimeState, row: Row, event: tuple[Any, ...], state: str, timestamp: cython.longlong
) -> cython.void:
    if not row.started_at or timestamp < row.started_at:
        row.started_at = timestamp
    if row.cause is not None:
        if timestamp > row.updated_at:
            runtime.totals.late_start_count += 1
    elif row.container_state == "NEW" or timestamp >= row.updated_at:
        _leave_live_state(runtime, row)
        runtime.running_count_change += 1
        if state == "SUSPEND":
            runtime.suspended_count_change += 1
        row.container_state = "RUNNING"
        row.state = state
        row.reason = event[_REASON]
        row.updated_at = timestamp


@cython.cfunc
def _merge_termination(
    runtime: RuntimeState, row: Row, event: tuple[Any, ...], state: str, timestamp: cython.longlong
) -> cython.void:
    exit_code, diagnostics = event[_EXIT_CODE], event[_DIAGNOSTICS]
    if exit_code == NO_EXIT_CODE:
        exit_code = None
    cause, reason = _find_cause(runtime, state, exit_code, diagnostics, event[_CAUSE])
    reason = event[_REASON] or reason
    if state == "COMPLETE":
        state = TERMINAL_STATE_BY_CAUSE[cause]
    diagnostics = truncate_diagnostics(diagnostics) if diagnostics else None

    if row.cause is None:
        _finish_row(runtime, row)
    elif not _has_precedence(
        (timestamp, cause, state, exit_code, diagnostics, reason),
        (row.updated_at, row.cause, row.state, row.exit_code, row.diagnostics, row.reason),
    ):
        return
    row.state = state
    row.cause = cause
    row.reason = reason
    row.exit_code = exit_code
    row.diagnostics = diagnostics
    row.updated_at = timestamp


@cython.cfunc
def _find_cause(
    runtime: RuntimeState,
    state: str,
    exit_code: int | None,
    diagnostics: str | None,
    stated_cause: str | None,
) -> tuple[str, str | None]:
    find_cause = runtime.context.find_cause
    if diagnostics is not None or stated_cause is not None:
        return find_cause(runtime.name, state, exit_code, diagnostics, stated_cause)
    last = runtime.last_plain_termination
    if last is None or last[0] != state or last[1] != exit_code:
        last = state, exit_code, find_cause(runtime.name, state, exit_code, None, None)
        runtime.last_plain_termination = last
    return last[2]


@cython.cfunc
def _finish_row(runtime: RuntimeState, row: Row) -> cython.void:
    _leave_live_state(runtime, row)
    _release_usage(runtime, row)
    row.container_state = "COMPLETE"
    if row.dirty_position:
        runtime.dirty_rows[row.dirty_position - 1] = None
    context = runtime.context
    context.live_row_count -= 1
    context.finished_row_count += 1
    if not runtime.finished_rows:
        context.finishing_runtimes.append(runtime)
    runtime.finished_rows.append(row)


def _has_precedence(candidate: Termination, current: Termination) -> bool:
    is_failure = candidate[1] in FAILURE_CAUSES
    if candidate[0] == current[0] and is_failure != (current[1] in FAILURE_CAUSES):
        return is_failure
    return _rank_termination(candidate) > _rank_termination(current)


def _rank_termination(termination: Termination) -> tuple[object, ...]:
    """Rank by information, and then by time. The remaining values only make the order total."""
    timestamp, cause, state, exit_code, diagnostics, reason = termination
    information = cause in SPECIFIC_CAUSES, exit_code is not None, cause != "unknown"
    return *information, -timestamp, cause, state, exit_code or 0, diagnostics or "", reason or ""


@cython.cfunc
def _merge_attributes(
    runtime: RuntimeState, row: Row, event: tuple[Any, ...], timestamp: cython.longlong
) -> cython.void:
    newer: cython.int = (
        _find_newer_attributes(row, timestamp) if timestamp < row.described_at else 0
    )
    merged: cython.int = 0
    pool = runtime.context.intern_pool
    if (application := event[_APPLICATION]) is not None and not newer & _APPLICATION_BIT:
        merged |= _APPLICATION_BIT
        if application != row.application:
            row.application = pool.setdefault(application, application)
    if (host := event[_HOST]) is not None and not newer & _HOST_BIT:
        merged |= _HOST_BIT
        if host != row.host:
            row.host = pool.setdefault(host, host)
    if (user := event[_USER]) is not None and not newer & _USER_BIT:
        merged |= _USER_BIT
        row.user = pool.setdefault(user, user)
    if (labels := event[_LABELS]) is not None and not newer & _LABELS_BIT:
        merged |= _LABELS_BIT
        row.labels = labels

    # The remaining attributes decide a live row's queue usage.
    if (memory_mb := event[_MEMORY_MB]) is not None and not newer & _MEMORY_MB_BIT:
        merged |= _MEMORY_MB_BIT
        if memory_mb != row.memory_mb:
            _release_usage(runtime, row)
            row.memory_mb = pool.setdefault(memory_mb, memory_mb)
    if (vcores := event[_VCORES]) is not None and not newer & _VCORES_BIT:
        merged |= _VCORES_BIT
        if vcores != row.vcores:
            _release_usage(runtime, row)
            row.vcores = _round_amount(vcores)
    if (gpus := event[_GPUS]) is not None and not newer & _GPUS_BIT:
        merged |= _GPUS_BIT
        _release_usage(runtime, row)
        row.gpus = _round_amount(gpus)
    queue = None if newer & _QUEUE_BIT else event[_QUEUE]
    node_label = None if newer & _NODE_LABEL_BIT else event[_NODE_LABEL]
    try:
        if queue is not None or node_label is not None:
            _move_to_queue(runtime, row, queue or row.queue, node_label or row.node_label)
            merged |= (0 if queue is None else _QUEUE_BIT) | (
                0 if node_label is None else _NODE_LABEL_BIT
            )
    finally:
        if merged:
            _date_attributes(row, merged, timestamp)
        if row.usage is None and row.cause is None:
            _acquire_usage(runtime, row)


@cython.cfunc
def _move_to_queue(
    runtime: RuntimeState, row: Row, queue: str | None, node_label: str | None
) -> cython.void:
    """Raises `InvalidEventError`, and keeps the row's queue, if the move would exceed the limit."""
    if queue == row.queue and node_label == row.node_label:
        return
    _release_usage(runtime, row)  # First, because this may free the row's previous queue.
    context = runtime.context
    if context.queue_count >= context.max_queue_count and row.cause is None:
        usage: UsageChange | None = runtime.usage_changes.get((queue, node_label))
        if usage is None or not usage.live_row_count:
            raise context.limits.build_queue_error(queue, node_label)
    row.queue, row.node_label = context.intern_pool.setdefault(queue, queue), node_label


@cython.cfunc
def _round_amount(amount: Number) -> Number:
    return amount if type(amount) is int else round_to_thousandths(amount)


# The date of each attribute: the timestamp of the event that gave its value.


@cython.cfunc
def _date_attributes(row: Row, mask: cython.int, timestamp: cython.longlong) -> cython.void:
    if timestamp >= row.described_at and not row.older_mask & ~mask and row.oldest_masks is None:
        if timestamp == row.described_at:
            mask |= row.newest_mask
        row.older_at, row.older_mask = row.described_at, row.newest_mask & ~mask
        row.described_at, row.newest_mask = timestamp, mask
    else:
        masks = {date: dated & ~mask for date, dated in _get_masks_by_date(row).items()}
        masks[timestamp] = masks.get(timestamp, 0) | mask
        _set_masks_by_date(row, masks)


@cython.cfunc
def _find_newer_attributes(row: Row, timestamp: cython.longlong) -> cython.int:
    return sum([mask for date, mask in _get_masks_by_date(row).items() if date > timestamp])


@cython.cfunc
def _get_masks_by_date(row: Row) -> dict[int, int]:
    """Return the masks, newest first."""
    masks = {row.described_at: row.newest_mask}
    if row.older_mask:
        masks[row.older_at] = row.older_mask
    return masks if row.oldest_masks is None else masks | row.oldest_masks


@cython.cfunc
def _set_masks_by_date(row: Row, masks: dict[int, int]) -> cython.void:
    entries = sorted([(date, mask) for date, mask in masks.items() if mask], reverse=True)
    row.described_at, row.newest_mask = entries[0]
    row.older_at, row.older_mask = entries[1] if len(entries) > 1 else (0, 0)
    row.oldest_masks = dict(entries[2:]) if len(entries) > 2 else None


@cython.cfunc
def _encode_attribute_ages(row: Row) -> list[int]:
    ages = [row.described_at - row.older_at, row.older_mask]
    if row.oldest_masks is not None:
        for date, mask in row.oldest_masks.items():
            ages += row.described_at - date, mask
    return ages


# The counts that follow from the rows.


@cython.cfunc
def _leave_live_state(runtime: RuntimeState, row: Row) -> cython.void:
    if row.container_state == "NEW":
        runtime.new_count_change -= 1
    else:
        runtime.running_count_change -= 1
        if row.state == "SUSPEND":
            runtime.suspended_count_change -= 1


@cython.cfunc
def _acquire_usage(runtime: RuntimeState, row: Row) -> cython.void:
    row.usage = usage = _open_queue(runtime, (row.queue, row.node_label))
    _add_usage(runtime, usage, row, 1)


@cython.cfunc
def _release_usage(runtime: RuntimeState, row: Row) -> cython.void:
    if row.usage is not None:
        _add_usage(runtime, row.usage, row, -1)
        row.usage = None


@cython.cfunc
def _add_usage(
    runtime: RuntimeState, usage: UsageChange, row: Row, sign: cython.longlong
) -> cython.void:
    if not usage.is_dirty:
        _mark_queue_dirty(runtime, usage, (row.queue, row.node_label))
    _count_live_row(runtime, usage, sign)
    usage.container_count += sign
    if row.memory_mb is not None:
        memory_mb: cython.longlong = row.memory_mb
        usage.memory_mb += sign * memory_mb
    if row.vcores is not None:
        usage.millicores += sign * _to_thousandths(row.vcores)
    if row.gpus is not None:
        usage.milligpus += sign * _to_thousandths(row.gpus)


@cython.cfunc
def _count_live_row(
    runtime: RuntimeState, usage: UsageChange, sign: cython.longlong
) -> cython.void:
    """A queue counts towards the limit from its first live row to its last, even within a flush."""
    previous_count: cython.longlong = usage.live_row_count
    usage.live_row_count += sign
    if usage.is_limited and not (previous_count and usage.live_row_count):
        runtime.context.queue_count += sign


@cython.cfunc
def _to_thousandths(amount: Number) -> cython.longlong:
    # A double holds the largest amount to far less than a thousandth, so this rounds exactly.
    units: cython.double = amount
    return int(units * 1000 + 0.5)


@cython.cfunc
def _mark_queue_dirty(runtime: RuntimeState, usage: UsageChange, key: QueueKey) -> cython.void:
    usage.is_dirty = True
    runtime.dirty_queue_keys.append(key)


@cython.cfunc
def _open_queue(runtime: RuntimeState, key: QueueKey) -> UsageChange:
    usage: UsageChange | None = runtime.usage_changes.get(key)
    if usage is None:
        usage = runtime.usage_changes[key] = UsageChange(key != (None, None))
    return usage


@cython.cfunc
def _flush_queue(runtime: RuntimeState, key: QueueKey) -> Usage | None:
    pending: UsageChange = runtime.usage_changes[key]
    change = Usage(
        pending.container_count, pending.memory_mb, pending.millicores, pending.milligpus
    )
    pending.is_dirty = False
    pending.container_count = pending.memory_mb = pending.millicores = pending.milligpus = 0
    runtime.totals.add_resources(change)
    usage: Usage = runtime.usage.get(key) or runtime.usage.setdefault(key, Usage())
    usage.add_usage(change)
    if usage.container_count:
        return usage
    del runtime.usage[key], runtime.usage_changes[key]
    return None


@cython.cfunc
def _has_start_delay(row: Row) -> cython.bint:
    """A start after the finish belongs to another run of the identifier, and has no delay."""
    if not row.started_at or (row.cause is not None and row.started_at > row.updated_at):
        return False
    return row.has_init_event


@cython.cfunc
def _count_start_delay(runtime: RuntimeState, row: Row) -> cython.void:
    if not row.is_start_delay_counted and _has_start_delay(row):
        row.is_start_delay_counted = True
        runtime.start_delays.append(row.started_at - row.created_at)


@cython.cfunc
def _has_run_time(started_at: cython.longlong, finished_at: cython.longlong) -> cython.bint:
    return 0 < started_at <= finished_at


@cython.cfunc
def _count_run_time(runtime: RuntimeState, row: Row) -> cython.void:
    if _has_run_time(row.started_at, row.updated_at):
        runtime.run_times.append(row.updated_at - row.started_at)


@cython.cfunc
def _increment_count(counts: dict[str | None, int], name: str | None) -> cython.void:
    counts[name] = counts.get(name, 0) + 1


# Conversion between rows, events and stored records.


@cython.cfunc
def _get_or_create_row(
    runtime: RuntimeState, event: tuple[Any, ...], key_hash: cython.ulonglong
) -> Row:
    """An earlier event of the same batch may have created the row. Raises `InvalidEventError`."""
    identifier: str = event[_IDENTIFIER]
    attempt: cython.int = event[_ATTEMPT]
    row = _find_row(runtime, identifier, attempt)
    if row is not None:
        return row
    context = runtime.context
    if context.live_row_count >= context.max_live_row_count and event[_STATE] in LIVE_STATES:
        raise context.limits.build_live_row_error()
    row = _create_row(identifier, attempt, key_hash, event[_TIMESTAMP])
    runtime.rows[_get_row_id(row)] = row
    context.live_row_count += 1
    runtime.new_count_change += 1
    return row


@cython.cfunc
def _create_row(
    identifier: str, attempt: cython.int, key_hash: cython.ulonglong, timestamp: cython.longlong
) -> Row:
    row: Row = Row.__new__(Row)
    row.identifier, row.attempt, row.key_hash = identifier, attempt, key_hash
    row.container_state, row.state = "NEW", "INIT"
    row.created_at = row.updated_at = timestamp
    if not cython.compiled:  # C fields start as 0 or None.
        row.has_init_event = row.is_start_delay_counted = False
        row.usage = row.cause = row.reason = row.exit_code = row.diagnostics = None
        row.queue = row.application = row.host = row.node_label = row.memory_mb = None
        row.vcores = row.user = row.gpus = row.labels = row.oldest_masks = None
        row.started_at = row.arrived_at = row.described_at = row.older_at = 0
        row.newest_mask = row.older_mask = row.dirty_position = 0
    return row


@cython.cfunc
def _find_row(runtime: RuntimeState, identifier: str, attempt: cython.int) -> Row | None:
    row: Row | None = runtime.rows.get((identifier, attempt) if attempt else identifier)
    return row


@cython.cfunc
def _get_row_id(row: Row) -> str | tuple[str, int]:
    return (row.identifier, row.attempt) if row.attempt else row.identifier


@cython.cfunc
def _prefetch_rows(rows: list[Row]) -> cython.void:
    """Read each cache line of `rows`, in loops so short that the cache misses overlap."""
    global _prefetch_checksum  # Without a result, the C compiler would remove the reads.
    row: Row
    checksum: cython.longlong = 0
    for row in rows:
        checksum ^= row.updated_at ^ row.older_at ^ (row.user is None) ^ row.arrived_at
    for row in rows:
        checksum ^= ord(row.identifier[-1])
    _prefetch_checksum = checksum


@cython.cfunc
def _mark_rows_clean(
    runtime: RuntimeState, dirty_rows: list[Row | None], now_ms: cython.longlong
) -> list[Row]:
    row: Row
    rows = [entry for entry in dirty_rows if entry is not None]
    if cython.compiled:
        _prefetch_rows(rows)
    for row in rows:
        row.dirty_position = 0
        if not 0 < row.arrived_at <= now_ms:
            row.arrived_at = now_ms
        _count_start_delay(runtime, row)
    return rows


@cython.cfunc
def _build_page(runtime: RuntimeState, rows: list[Row]) -> RowPage:
    page = RowPage()
    page.keys = [_build_key(runtime, row) for row in rows]
    page.records = [_build_record(runtime, row) for row in rows]
    return page


@cython.cfunc
def _build_key(runtime: RuntimeState, row: Row) -> bytes:
    if row.attempt:
        return build_row_key_prefix(runtime.name, row.attempt).encode() + row.identifier.encode()
    prefix: bytes = runtime.key_prefix
    return prefix + row.identifier.encode()


@cython.cfunc
def _build_record(runtime: RuntimeState, row: Row) -> RowRecord:
    updated_at: object = row.updated_at
    return _create_record(
        row.identifier,
        runtime.name,
        row.container_state,
        row.state,
        row.created_at,
        updated_at,
        row.described_at if row.described_at else None,
        row.queue,
        row.application,
        row.host,
        row.node_label,
        row.memory_mb,
        row.vcores,
        row.user,
        row.gpus,
        row.labels,
        row.started_at if row.started_at else None,
        None if row.cause is None else updated_at,
        row.cause,
        row.exit_code,
        row.diagnostics,
        row.attempt,
        row.reason,
        _encode_attribute_ages(row) if row.older_mask else None,
        None if row.has_init_event == _implies_init_event(row) else bool(row.has_init_event),
    )


@cython.cfunc
def _implies_init_event(row: Row) -> cython.bint:
    """Most rows need not store `initSeen`, because their other fields imply it."""
    return row.container_state == "NEW" or row.created_at < row.started_at


@cython.cfunc
def _load_row(context: ShardContext, record: RowRecord, key_hash: cython.ulonglong) -> Row:
    row = _create_row(record.identifier, record.attempt, key_hash, record.created_at)
    row.container_state, row.state = record.container_state, record.state
    row.updated_at, row.started_at = record.updated_at, record.started_at or 0
    row.cause, row.reason = record.cause, record.reason
    row.exit_code, row.diagnostics = record.exit_code, record.diagnostics
    row.has_init_event = _implies_init_event(row) if record.init_seen is None else record.init_seen
    row.is_start_delay_counted = _has_start_delay(row)

    pool = context.intern_pool
    row.queue = pool.setdefault(record.queue, record.queue)
    row.application = pool.setdefault(record.application, record.application)
    row.host = pool.setdefault(record.host, record.host)
    row.memory_mb = pool.setdefault(record.memory_mb, record.memory_mb)
    row.user = pool.setdefault(record.user, record.user)
    row.node_label, row.labels = record.node_label, record.labels
    row.vcores, row.gpus = record.vcores, record.gpus
    if record.described_at:
        _load_attribute_dates(row, record, record.described_at)
    return row


@cython.cfunc
def _load_attribute_dates(row: Row, record: RowRecord, described_at: int) -> cython.void:
    index: cython.int
    newest_mask: cython.int = 0
    for index, value in enumerate(_get_attributes(record)):
        if value is not None:
            newest_mask |= 1 << index
    ages = record.attribute_ages or []
    masks = {described_at - ages[index]: ages[index + 1] for index in range(0, len(ages), 2)}
    masks[described_at] = newest_mask & ~sum(masks.values())
    _set_masks_by_date(row, masks)
