"""Loads into a `RowTable` only the rows whose JSON passes a fast test."""

from collections.abc import Callable, Iterable

from streamproc.kafka.records import Record, TopicPartition
from streamproc.kafka.topic_reader import TopicReader
from streamproc.query.row_table import RowTable

_MAX_BUFFERED_BYTES = 32 * 2**20


class PrefilteredView:
    """Buffers the matching records, since a later record of the key often does not match."""

    def __init__(self, table: RowTable, value_filter: Callable[[bytes], object]) -> None:
        self._table = table
        self._value_filter = value_filter
        self._buffered: dict[bytes, tuple[bytes, int, int]] = {}
        """The value, timestamp and shard, by key. An empty value deletes a loaded row."""
        self._buffered_bytes = 0
        self._loaded_keys: set[bytes] = set()

    @property
    def is_batch_full(self) -> bool:
        return self._buffered_bytes >= _MAX_BUFFERED_BYTES

    async def start_loading(self, reader: TopicReader) -> None:
        """Do nothing: any record may match."""

    def apply_records(self, partition: TopicPartition, records: Iterable[Record]) -> None:
        buffered, value_filter, shard = self._buffered, self._value_filter, partition.partition
        for record in records:
            key, value = record.key, record.value
            if key in buffered:
                self._buffered_bytes -= len(buffered.pop(key)[0])
            if key and value and value_filter(value):
                buffered[key] = value, record.timestamp or 0, shard
                self._buffered_bytes += len(value)
            elif key in self._loaded_keys:
                buffered[key] = b"", 0, shard

    async def flush_records(self, *, is_loading: bool = False) -> None:
        buffered, self._buffered, self._buffered_bytes = self._buffered, {}, 0
        self._loaded_keys.update(buffered)
        for key, entry in buffered.items():
            self._table.apply_record(key, *entry)
            if self._table.is_batch_full:
                await self._table.flush_records(is_loading=True)
        await self._table.flush_records(is_loading=is_loading)
