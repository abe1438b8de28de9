"""Rebuilds a state store from the records that its flushes produced."""

from collections.abc import Iterable, Iterator

import msgspec
from xxhash import xxh3_64_intdigest

from streamproc.common.errors import InvalidStateError
from streamproc.fold.row_record import decode_row, is_row_finished
from streamproc.fold.totals import RuntimeTotals
from streamproc.state.checkpoint import ShardSnapshot
from streamproc.state.store import ShardStateStore

_BATCH_ROW_COUNT = 16_384


class CheckpointMismatchError(InvalidStateError):
    """A shard's topics and its checkpoint do not come from the same commit."""


class RowChangelog:
    """The latest record of each row, in the order of their last change."""

    def __init__(self) -> None:
        self._latest: dict[bytes | None, tuple[bytes, int]] = {}

    def add_records(self, records: Iterable[tuple[bytes | None, bytes | None, int | None]]) -> None:
        """Add each record's key, value and timestamp, in log order."""
        latest = self._latest
        for key, value, timestamp in records:
            if key in latest:
                del latest[key]
            if value is not None:
                latest[key] = value, timestamp or 1

    def remove_keys(self, keys: Iterable[bytes | None]) -> None:
        """The fast path for tombstones, whose rows compaction has mostly removed."""
        for key in self._latest.keys() & keys:
            del self._latest[key]

    def count_rows(self) -> int:
        return len(self._latest)

    def restore_store(self, store: ShardStateStore, snapshot: ShardSnapshot) -> Iterator[None]:
        """Fill the empty `store` and check it. Yields often, so the caller can do other work."""
        store.finished_rows.restore_expired_keys(snapshot.expired_blocks)
        for name, totals in snapshot.totals.items():
            store.restore_runtime(name, totals)
        for (name, queue_key), usage in snapshot.usage.items():
            store.runtimes[name].restore_usage(queue_key, usage)
        for (name, start_ms), bucket in snapshot.termination_buckets.items():
            store.termination_log.restore_bucket(name, start_ms, bucket)
        # Popping from a reversed list frees the records as the store grows.
        remaining = list(reversed(self._latest.items()))
        self._latest = {}
        while remaining:
            batch = [remaining.pop() for _ in range(min(_BATCH_ROW_COUNT, len(remaining)))]
            _restore_rows(store, batch)
            yield
        store.finished_rows.index_added_rows()
        _check_counts(store, snapshot)


def _restore_rows(
    store: ShardStateStore, records: list[tuple[bytes | None, tuple[bytes, int]]]
) -> None:
    keys, values, timestamps = [], [], []
    for key, (value, timestamp) in records:
        if is_row_finished(value):
            keys.append(key or b"")
            values.append(value)
            timestamps.append(timestamp)
            continue
        try:
            record = decode_row(value)
        except msgspec.DecodeError as error:
            raise CheckpointMismatchError(f"the record {key!r} is not a row ({error})") from None
        if record.runtime_name not in store.runtimes:
            store.restore_runtime(record.runtime_name, RuntimeTotals())
        runtime = store.runtimes[record.runtime_name]
        runtime.restore_live_row(record, xxh3_64_intdigest(key or b""), timestamp)
    store.finished_rows.add_rows(keys, values, timestamps, list(map(xxh3_64_intdigest, keys)))


def _check_counts(store: ShardStateStore, snapshot: ShardSnapshot) -> None:
    expected_count = snapshot.checkpoint.row_count if snapshot.checkpoint else 0
    if len(store) != expected_count:
        raise CheckpointMismatchError(
            f"it has {len(store):,} rows, but its checkpoint counts {expected_count:,}"
        )
    for name, runtime in store.runtimes.items():
        totals = runtime.totals
        if runtime.count_container_states() != (totals.new_count, totals.running_count):
            raise CheckpointMismatchError(
                f"the live rows of {name!r} differ from the totals in its checkpoint"
            )
