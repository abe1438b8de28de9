"""Stores finished rows as compressed JSON, and the key hashes of expired rows.

Most rows are finished and never change again, so they have no Python object here. Sequence numbers
follow the order of the rows' last change, which is also the order in which they expire. A row that
changes again gets a new sequence number, and leaves a deleted slot.
"""

import sys
from array import array
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, compress

import numpy as np
from cramjam import snappy
from xxhash import xxh3_64_intdigest

from streamproc.state.hash_index import Hashes, HashIndex, SequenceNumbers

EXPIRED_BLOCK_SIZE = 256
"""The number of hashes in one stored block. The last block is stored again whenever it grows."""

_PAGE_ROW_COUNT = 2048
_BLOCK_ROW_COUNT = 64
_SEPARATOR = b"\xff"  # This byte never occurs in UTF-8.
_DELETED_SLOT = 0  # Replaces the row's change time.
_STORED_HASH = np.dtype("<u8")


def hash_keys(keys: Sequence[bytes]) -> Hashes:
    """The hashes of expired rows are stored in Kafka, so the hash function must never change."""
    return np.fromiter(map(xxh3_64_intdigest, keys), np.uint64, len(keys))


def hash_runtime_name(name: str) -> int:
    """Stored in Kafka, like the hashes of `hash_keys`."""
    return xxh3_64_intdigest(name.encode())


def decode_hash_blocks(blocks: Mapping[int, bytes]) -> Hashes:
    """Return the hashes of the stored `blocks`, in the order of their block numbers."""
    return np.frombuffer(b"".join(block for _, block in sorted(blocks.items())), _STORED_HASH)


def encode_hashes(hashes: Hashes) -> bytes:
    return hashes.astype(_STORED_HASH).tobytes()


class InheritedKeys:
    """The keys that had expired before a restore or reshard. A process's shards share them.

    A hash does not determine a shard, so every shard must look in all of them.
    """

    def __init__(self, hashes: Hashes) -> None:
        self._index = HashIndex()
        self._index.add_hashes(hashes.astype(np.uint64, copy=False), 0)
        self._count = len(hashes)

    def find_positions(self, hashes: list[int]) -> dict[int, int]:
        """Return the negative position of each hash that is present, by its index in `hashes`."""
        numbers = self._index.find_hashes(hashes)
        return {index: number - self._count for index, number in numbers.items()}


class _Page:
    """The rows of _PAGE_ROW_COUNT consecutive sequence numbers."""

    __slots__ = ("blocks", "change_times", "deleted_count", "keys", "min_change_time", "open_block")

    def __init__(self) -> None:
        self.keys: list[bytes] | bytes = []
        """Compressed once the page is full."""
        self.blocks: list[bytes] = []
        """The values, compressed _BLOCK_ROW_COUNT at a time."""
        self.open_block: list[bytes] = []
        """The remaining values."""
        self.change_times = array("q")
        self.min_change_time = sys.maxsize
        self.deleted_count = 0

    def add_rows(self, keys: list[bytes], values: list[bytes], change_times: list[int]) -> None:
        assert isinstance(self.keys, list)
        self.keys += keys
        if len(self.keys) == _PAGE_ROW_COUNT:
            self.keys = _compress_parts(self.keys)
        self.change_times.fromlist(change_times)
        values = self.open_block + values
        stop = len(values) - len(values) % _BLOCK_ROW_COUNT
        for start in range(0, stop, _BLOCK_ROW_COUNT):
            self.blocks.append(_compress_parts(values[start : start + _BLOCK_ROW_COUNT]))
        self.open_block = values[stop:]

    def get_value(self, slot: int) -> bytes:
        block_index, index = divmod(slot, _BLOCK_ROW_COUNT)
        if block_index == len(self.blocks):
            return self.open_block[index]
        return _decompress_block(self.blocks[block_index])[index]

    def list_keys(self) -> list[bytes]:
        return self.keys if isinstance(self.keys, list) else _decompress_parts(self.keys)

    def list_values(self) -> list[bytes]:
        return [*chain.from_iterable(map(_decompress_parts, self.blocks)), *self.open_block]

    def compact_slots(self) -> None:
        """Free the keys and values of the deleted slots."""
        times = self.change_times
        keys, values = (
            [
                b"" if time == _DELETED_SLOT else part
                for part, time in zip(parts, times, strict=True)
            ]
            for parts in (self.list_keys(), self.list_values())
        )
        self.keys, self.blocks, self.open_block, self.change_times = [], [], [], array("q")
        self.add_rows(keys, values, times.tolist())


def _compress_parts(parts: list[bytes]) -> bytes:
    return bytes(snappy.compress_raw(_SEPARATOR.join(parts)))


def _decompress_parts(data: bytes) -> list[bytes]:
    return bytes(snappy.decompress_raw(data)).split(_SEPARATOR)


# Late events tend to concern rows that finished at about the same time.
_decompress_block = lru_cache(maxsize=256)(_decompress_parts)


class FinishedRowStore:
    def __init__(self) -> None:
        self.inherited_keys: InheritedKeys | None = None
        """Older than the store's own expired keys, and so released at the first eviction."""
        self.forgotten_positions: dict[int, int] = {}
        """By runtime hash, the `expired_position` of the runtime's last `ForgetMarker`."""
        self._first_restored_position = 0
        self._row_count = 0
        self._index = HashIndex()
        self._unindexed_hashes = array("Q")
        self._pages: dict[int, _Page] = {}
        self._first_block_number = 0
        self._block_starts: deque[int] = deque()
        """The first sequence number of each block of expired keys."""
        self._open_block = np.empty(0, _STORED_HASH)
        self._oldest_sequence_number = 0
        """Every lower sequence number has expired."""
        self._next_sequence_number = 0

    def __len__(self) -> int:
        return self._row_count

    def __iter__(self) -> Iterator[tuple[bytes, bytes]]:
        return ((key, value) for key, value, _ in self.iter_rows())

    def iter_rows(self) -> Iterator[tuple[bytes, bytes, int]]:
        """Yield each row's key, JSON and change time, oldest change first."""
        for page_number, page in self._pages.items():
            first = max(0, self._oldest_sequence_number - page_number * _PAGE_ROW_COUNT)
            times = page.change_times[first:]
            rows = zip(page.list_keys()[first:], page.list_values()[first:], times, strict=True)
            yield from compress(rows, times)

    def restore_expired_keys(self, expired_blocks: dict[int, bytes]) -> None:
        """Load the blocks that `record_expired_keys` returned. Call it before adding any row."""
        hashes = decode_hash_blocks(expired_blocks)
        self._index.add_hashes(hashes.astype(np.uint64), 0)
        self._first_block_number = min(expired_blocks, default=0)
        self._first_restored_position = self._first_block_number * EXPIRED_BLOCK_SIZE
        self._block_starts = deque(range(0, len(hashes), EXPIRED_BLOCK_SIZE))
        self._open_block = hashes[len(hashes) - len(hashes) % EXPIRED_BLOCK_SIZE :].copy()
        # Retained rows start at a page boundary.
        first = -(-len(hashes) // _PAGE_ROW_COUNT) * _PAGE_ROW_COUNT
        self._oldest_sequence_number = self._next_sequence_number = first

    def find_sequence_numbers(self, hashes: list[int]) -> dict[int, int]:
        """Return the sequence number of each retained or expired key, by its index in `hashes`."""
        self.index_added_rows()
        numbers = self._index.find_hashes(hashes)
        if self.inherited_keys:
            return self.inherited_keys.find_positions(hashes) | numbers
        return numbers

    def is_forgotten(self, runtime_name: str, sequence_number: int) -> bool:
        """Return True if the key with `sequence_number` expired before its runtime was forgotten.

        A shard restores after it forgets, so such a key was numbered by `restore_expired_keys`.
        """
        if not self.forgotten_positions:
            return False
        position = self.forgotten_positions.get(hash_runtime_name(runtime_name))
        return position is not None and self._first_restored_position + sequence_number < position

    def get_value(self, sequence_number: int) -> bytes | None:
        """Return None if the row has expired."""
        if sequence_number < self._oldest_sequence_number:
            return None
        page_number, slot = divmod(sequence_number, _PAGE_ROW_COUNT)
        return self._pages[page_number].get_value(slot)

    def add_rows(
        self, keys: list[bytes], values: list[bytes], change_times: list[int], hashes: list[int]
    ) -> None:
        """Each key must be new, or its row must have been removed."""
        self._unindexed_hashes.fromlist(hashes)
        self._row_count += len(hashes)
        start = 0
        while start < len(hashes):
            page_number, slot = divmod(self._next_sequence_number, _PAGE_ROW_COUNT)
            stop = min(len(hashes), start + _PAGE_ROW_COUNT - slot)
            page = self._pages.get(page_number) or self._pages.setdefault(page_number, _Page())
            page.add_rows(keys[start:stop], values[start:stop], change_times[start:stop])
            page.min_change_time = min(page.min_change_time, min(change_times[start:stop]))
            self._next_sequence_number += stop - start
            start = stop

    def find_earliest_change_time(self) -> int:
        """Return a lower bound for the change times of the retained rows."""
        return min((page.min_change_time for page in self._pages.values()), default=sys.maxsize)

    def index_added_rows(self) -> None:
        """Deferred until a lookup, because the index takes large batches much faster."""
        if self._unindexed_hashes:
            hashes, self._unindexed_hashes = self._unindexed_hashes, array("Q")
            first = self._next_sequence_number - len(hashes)
            self._index.add_hashes(np.frombuffer(hashes, np.uint64), first)

    def remove_row(self, sequence_number: int) -> int:
        """Remove a row whose new version is added next. Returns the time of its last change."""
        page_number, slot = divmod(sequence_number, _PAGE_ROW_COUNT)
        page = self._pages[page_number]
        change_time, page.change_times[slot] = page.change_times[slot], _DELETED_SLOT
        page.deleted_count += 1
        self._row_count -= 1
        if page.deleted_count == _PAGE_ROW_COUNT:
            del self._pages[page_number]
        elif (_PAGE_ROW_COUNT - page.deleted_count).bit_count() == 1:  # At each halving.
            page.compact_slots()
        return change_time

    def expire_rows(
        self, *, cutoff_ms: int, max_retained: int, max_count: int
    ) -> tuple[list[bytes], SequenceNumbers]:
        """Remove the oldest rows while they last changed by `cutoff_ms`, or exceed `max_retained`.

        Returns the keys and sequence numbers of at most `max_count` removed rows.
        """
        keys: list[bytes] = []
        sequence_numbers: list[SequenceNumbers] = [np.empty(0, np.int64)]
        while self._row_count and len(keys) < max_count:
            page_number, first = divmod(self._oldest_sequence_number, _PAGE_ROW_COUNT)
            page = self._pages.get(page_number)
            if page is None:
                self._oldest_sequence_number = (page_number + 1) * _PAGE_ROW_COUNT
                continue
            if self._row_count <= max_retained and page.change_times[first] > cutoff_ms:
                break
            times = np.array(page.change_times)
            slots = np.flatnonzero(times[first:]) + first
            recent_indexes = np.flatnonzero(times[slots] > cutoff_ms)
            old_count = int(recent_indexes[0]) if len(recent_indexes) else len(slots)
            excess_count = self._row_count - max_retained
            count = min(max(old_count, excess_count), max_count - len(keys), len(slots))
            keys += map(page.list_keys().__getitem__, slots[:count].tolist())
            sequence_numbers.append(slots[:count] + page_number * _PAGE_ROW_COUNT)
            self._row_count -= count
            stop = int(slots[count]) if count < len(slots) else len(times)
            self._oldest_sequence_number = page_number * _PAGE_ROW_COUNT + stop
            if stop < _PAGE_ROW_COUNT:
                break
            del self._pages[page_number]
        return keys, np.concatenate(sequence_numbers)

    def record_expired_keys(
        self, keys: Sequence[bytes], sequence_numbers: SequenceNumbers, max_expired: int
    ) -> dict[int, bytes | None]:
        """Record the hashes of `keys`, and evict the oldest blocks beyond about `max_expired`.

        Returns the blocks to store, by block number. None marks an evicted block.
        """
        open_count = len(self._open_block)
        first_number = self._first_block_number + len(self._block_starts) - bool(open_count)
        first_start = -open_count % EXPIRED_BLOCK_SIZE
        self._block_starts += sequence_numbers[first_start::EXPIRED_BLOCK_SIZE].tolist()
        hashes = np.concatenate((self._open_block, hash_keys(keys))).astype(_STORED_HASH)
        self._open_block = hashes[len(hashes) - len(hashes) % EXPIRED_BLOCK_SIZE :].copy()
        blocks: dict[int, bytes | None] = {
            number: hashes[start : start + EXPIRED_BLOCK_SIZE].tobytes()
            for number, start in enumerate(range(0, len(hashes), EXPIRED_BLOCK_SIZE), first_number)
        }
        while (len(self._block_starts) - 2) * EXPIRED_BLOCK_SIZE >= max_expired:
            blocks[self._first_block_number] = None
            self.inherited_keys = None
            self._first_block_number += 1
            self._block_starts.popleft()
            self._index.min_sequence_number = self._block_starts[0]
        return blocks
