"""A map from 64-bit hashes to sequence numbers, for millions of entries and mostly absent keys.

It is a hash table with linear probing, at 22 to 33 bytes an entry. The home slot, where probing
starts, is monotonic in the hash, so a rebuild needs only one sort. Every operation takes a batch.
"""

import cython
import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
SequenceNumbers = NDArray[np.int64]

_MIN_CAPACITY = 1024
_MIN_LOAD, _MAX_LOAD = 0.48, 0.72
_OVERFLOW_SLOT_COUNT = 64
"""Probes do not wrap around, so the last cluster extends past the capacity."""
_ABSENT = -1  # Below every `min_sequence_number`.


def find_last_occurrences(hashes: Hashes) -> NDArray[np.int64]:
    """Return the highest index of each distinct value of `hashes`, ordered by that value."""
    order = np.argsort(hashes)
    sorted_hashes = hashes[order]
    is_distinct = sorted_hashes[1:] != sorted_hashes[:-1]
    if is_distinct.all():
        return order
    return np.maximum.reduceat(order, np.flatnonzero(np.append(True, is_distinct)))


@cython.final
@cython.cclass
class HashIndex:
    min_sequence_number = cython.declare(cython.longlong, visibility="public")
    """Entries with a lower sequence number are evicted."""
    _hashes = cython.declare(cython.ulonglong[::1], visibility="private")  # type: ignore[misc]
    """0 marks an empty slot, so the hash 0 is stored as 1. The last slot is always empty."""
    _sequence_numbers = cython.declare(cython.longlong[::1], visibility="private")  # type: ignore[misc]
    _capacity: cython.ulonglong
    _remaining_count: cython.longlong
    """How many more entries fit before a rebuild."""
    _prefetch_checksum: cython.ulonglong

    def __init__(self) -> None:
        self.min_sequence_number = 0
        self._fill_table(np.empty(0, np.uint64), np.empty(0, np.int64))

    def add_hashes(self, hashes: Hashes, first_sequence_number: cython.longlong) -> None:
        """Number `hashes` consecutively. A hash keeps its highest sequence number."""
        if len(hashes) > self._remaining_count:
            self._rebuild_table(hashes, first_sequence_number)
            return
        index: cython.Py_ssize_t
        values: list[int] = hashes.tolist()
        self._prefetch_slots(values)
        self._remaining_count -= len(values)
        for index, value in enumerate(values):
            key_hash: cython.ulonglong = value or 1
            slot: cython.Py_ssize_t = self._find_slot(key_hash)
            if slot == len(self._hashes) - 1:
                self._rebuild_table(hashes[index:], first_sequence_number + index)
                return
            self._hashes[slot] = key_hash
            self._sequence_numbers[slot] = first_sequence_number + index

    def find_hashes(self, hashes: list[int]) -> dict[int, int]:
        """Return the sequence number of each hash that is present, by its index in `hashes`."""
        index: cython.Py_ssize_t
        self._prefetch_slots(hashes)
        numbers = {}
        for index, value in enumerate(hashes):
            slot: cython.Py_ssize_t = self._find_slot(value or 1)
            if self._hashes[slot] and self._sequence_numbers[slot] >= self.min_sequence_number:
                numbers[index] = self._sequence_numbers[slot]
        return numbers

    @cython.cfunc
    def _find_slot(self, key_hash: cython.ulonglong) -> cython.Py_ssize_t:
        """Return the slot of `key_hash`, or the empty slot that it would take."""
        slot: cython.Py_ssize_t = (key_hash >> 32) * self._capacity >> 32
        stored_hash: cython.ulonglong
        while (stored_hash := self._hashes[slot]) and stored_hash != key_hash:
            slot += 1
        return slot

    @cython.cfunc
    def _prefetch_slots(self, hashes: list[int]) -> cython.void:
        """Read the home slots, in a loop so short that the cache misses overlap."""
        key_hash: cython.ulonglong
        if cython.compiled:
            for key_hash in hashes:
                self._prefetch_checksum ^= self._hashes[(key_hash >> 32) * self._capacity >> 32]

    def _rebuild_table(self, new_hashes: Hashes, first_sequence_number: int) -> None:
        """Drop the evicted entries, and add `new_hashes`."""
        hashes, numbers = np.asarray(self._hashes), np.asarray(self._sequence_numbers)
        slots = np.flatnonzero(numbers >= self.min_sequence_number)
        new_numbers = np.arange(len(new_hashes)) + first_sequence_number
        hashes = np.concatenate((hashes[slots], np.maximum(new_hashes, 1)))
        numbers = np.concatenate((numbers[slots], new_numbers))
        self._hashes = self._sequence_numbers = None  # Freed first, to lower the peak memory.
        del slots
        order = find_last_occurrences(hashes)
        hashes = hashes[order]
        numbers = numbers[order]
        self._fill_table(hashes, numbers)

    def _fill_table(self, sorted_hashes: Hashes, numbers: SequenceNumbers) -> None:
        capacity = max(_MIN_CAPACITY, int(len(numbers) / _MIN_LOAD))
        self._capacity, self._remaining_count = capacity, int(capacity * _MAX_LOAD) - len(numbers)
        # An entry takes its home slot, or the slot after the previous entry if that is later.
        slots = ((sorted_hashes >> 32) * capacity >> 32).view(np.int64)
        ranks = np.arange(len(numbers))
        slots -= ranks
        np.maximum.accumulate(slots, out=slots)
        slots += ranks
        slot_count = int(slots.max(initial=capacity)) + _OVERFLOW_SLOT_COUNT
        slot_hashes, slot_numbers = np.zeros(slot_count, np.uint64), np.full(slot_count, _ABSENT)
        slot_hashes[slots], slot_numbers[slots] = sorted_hashes, numbers
        self._hashes, self._sequence_numbers = slot_hashes.data, slot_numbers.data
