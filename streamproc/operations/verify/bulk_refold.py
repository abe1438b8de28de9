"""Refolds the whole input with the daemon's state store, and compares the rows by digest."""

import sys
from itertools import batched, compress
from typing import BinaryIO, NamedTuple, override

import numpy as np

from streamproc.common.errors import SettingsError
from streamproc.fold.causes import CauseClassifier
from streamproc.fold.limits import CardinalityLimits
from streamproc.model.validated_event import Event
from streamproc.operations.verify.history import ApplicationHistory, find_runtime_name
from streamproc.operations.verify.input_reader import InputReader, InputSlice, deserialize_records
from streamproc.operations.verify.report import Report
from streamproc.operations.verify.table_index import TableIndex, find_members
from streamproc.serde import DecodedBatch, EventDeserializer, RejectionReason
from streamproc.serde.confluent import NO_REGISTRY_HINT
from streamproc.settings.schema import Settings
from streamproc.state.finished_rows import FinishedRowStore
from streamproc.state.hash_index import Hashes, HashIndex
from streamproc.state.store import ShardStateStore

_EVENTS_PER_FLUSH = 20_000
_ROWS_PER_COMPARISON = 16_384
# No termination is recent at this time, so none is counted for alerts.
_FLUSH_TIME_MS = 2**62
_EXPIRED_SEQUENCE_NUMBER = -1
_MAX_INDEXED_DISCARDED_KEYS = 1_000_000
_HASH_BYTES_PER_READ = 8 * 1024 * 1024


class AbsentKeys(NamedTuple):
    """The keys that have events, but no row in the table."""

    key_count: int
    unexplained_hashes: Hashes
    """Without finished rows if expired keys were evicted, since any of them may have expired."""


class _TableRowStore(FinishedRowStore):
    """Retains only the rows that the table has, since the input may have far more containers.

    The key hashes of the other rows are written to `file`, and only the latest are indexed.
    """

    def __init__(self, table_hashes: Hashes, file: BinaryIO) -> None:
        super().__init__()
        self._file = file
        self._discarded_count = 0
        self._discarded_index = HashIndex()
        self._unindexed_arrays: list[Hashes] = []
        self._table_hashes = table_hashes

    @override
    def find_sequence_numbers(self, hashes: list[int]) -> dict[int, int]:
        """Report a discarded row as expired, or its late events would accumulate as live rows."""
        numbers = super().find_sequence_numbers(hashes)
        self._index_discarded_hashes()
        if not self._discarded_count:
            return numbers
        discarded = self._discarded_index.find_hashes(hashes)
        return numbers | dict.fromkeys(discarded, _EXPIRED_SEQUENCE_NUMBER)

    @override
    def add_rows(
        self, keys: list[bytes], values: list[bytes], change_times: list[int], hashes: list[int]
    ) -> None:
        hash_array = np.array(hashes, np.uint64)
        has_row = find_members(self._table_hashes, hash_array)
        if not has_row.all():
            self._unindexed_arrays.append(hash_array[~has_row])
            mask = has_row.tolist()
            keys, values = list(compress(keys, mask)), list(compress(values, mask))
            change_times, hashes = list(compress(change_times, mask)), list(compress(hashes, mask))
        super().add_rows(keys, values, change_times, hashes)

    def find_absent_keys(self, live_hashes: Hashes, history: ApplicationHistory) -> AbsentKeys:
        """`live_hashes` are those of the refolded live rows that the table lacks."""
        self._index_discarded_hashes()
        self._file.seek(0)
        finished_arrays = []
        while data := self._file.read(_HASH_BYTES_PER_READ):
            hashes = np.frombuffer(data, np.uint64)
            # An event that arrives after its key has left the index creates a live row.
            live_hashes = live_hashes[~find_members(np.sort(hashes), live_hashes)]
            if not history.has_evicted_keys:
                finished_arrays.append(hashes)
        candidates = np.concatenate([live_hashes, *finished_arrays])
        return AbsentKeys(
            self._discarded_count + len(live_hashes),
            np.unique(history.remove_expired_hashes(candidates)),
        )

    def _index_discarded_hashes(self) -> None:
        if self._unindexed_arrays:
            hashes, self._unindexed_arrays = np.concatenate(self._unindexed_arrays), []
            self._file.write(hashes.tobytes())
            index = self._discarded_index
            index.add_hashes(hashes, self._discarded_count)
            self._discarded_count += len(hashes)
            index.min_sequence_number = max(0, self._discarded_count - _MAX_INDEXED_DISCARDED_KEYS)


async def refold_input(
    settings: Settings,
    history: ApplicationHistory,
    reader: InputReader,
    table: TableIndex,
    report: Report,
    temporary_file: BinaryIO,
) -> AbsentKeys:
    """Record the result for each row in `table`, and the counts of records in `report`."""
    finished_rows = _TableRowStore(table.key_hashes, temporary_file)
    store = ShardStateStore(
        settings.default_runtime,
        CardinalityLimits(max_runtimes=sys.maxsize, max_queues=sys.maxsize),
        CauseClassifier(settings.cause_rules),
        finished_rows=finished_rows,
    )
    deserializer = EventDeserializer(settings.timezone)
    next_flush_count = _EVENTS_PER_FLUSH
    async for input_slice in reader.read_slices():
        if not input_slice.is_committed:
            report.uncommitted_count += len(input_slice.records)
            continue
        decoded = deserialize_records(deserializer, input_slice.records, input_slice.schemas)
        _require_registry(history, decoded)
        events = _remove_forgotten_events(settings, history, input_slice, decoded)
        rejected = store.apply_events(events).rejected
        store.flush_full_pages(_FLUSH_TIME_MS, None)
        report.event_count += len(events) - len(rejected)
        report.rejected_count += sum(
            error.reason != RejectionReason.NULL_VALUE
            for _, error in decoded.collect_errors(rejected)
        )
        if report.event_count >= next_flush_count:
            store.flush_rows(_FLUSH_TIME_MS)
            next_flush_count = report.event_count + _EVENTS_PER_FLUSH
    store.flush_rows(_FLUSH_TIME_MS)
    live_hashes = [np.empty(0, np.uint64)]
    for records in batched(store.iter_records(), _ROWS_PER_COMPARISON, strict=False):
        keys, values = zip(*records, strict=True)
        live_hashes.append(table.compare_rows(keys, values))
    return finished_rows.find_absent_keys(np.concatenate(live_hashes), history)


def _require_registry(history: ApplicationHistory, decoded: DecodedBatch) -> None:
    """Raise if the daemon read a record with a registry, and this process has none."""
    if RejectionReason.UNSUPPORTED_FORMAT not in history.rejection_reasons:
        for _, error in decoded.rejected:
            if error.detail.endswith(NO_REGISTRY_HINT):
                raise SettingsError(f"the input contains {error.detail}")


def _remove_forgotten_events(
    settings: Settings, history: ApplicationHistory, input_slice: InputSlice, decoded: DecodedBatch
) -> list[Event]:
    partition, records = input_slice.partition, input_slice.records
    if not history.has_forgotten_events(partition, records[0].offset):
        return decoded.events
    return [
        event
        for index, event in enumerate(decoded.events)
        if not history.precedes_forget(
            find_runtime_name(event, settings.default_runtime),
            partition,
            records[decoded.get_record_index(index)].offset,
        )
    ]
