"""Encodes records into compressed batches, which can then be sent to any number of partitions."""

from collections.abc import Callable, Sequence
from itertools import count, repeat
from typing import Any, NamedTuple

from streamproc.kafka.records import Headers, TopicPartition

_NO_HEADERS: Headers = []


class EncodedBatch(NamedTuple):
    data: bytearray
    """A Kafka record batch. The producer sets its producer ID and sequence number."""
    record_count: int


class EncodedRecords(NamedTuple):
    """Encoded batches for one partition."""

    partition: TopicPartition
    batches: Sequence[EncodedBatch]


class BatchEncoder:
    """Compresses each batch as soon as it is full, while it is still in the CPU cache.

    A record that is larger than a batch gets a batch of its own, which Kafka rejects.
    """

    def __init__(self, create_builder: Callable[[], Any]) -> None:
        self._create_builder = create_builder
        self._batches: list[EncodedBatch] = []
        self._builder, self._record_count = create_builder(), 0

    def add_records(
        self,
        keys: Sequence[bytes | None],
        values: Sequence[bytes | None],
        timestamps: Sequence[int] | int,
        headers: Sequence[Headers] | None = None,
    ) -> None:
        columns = (
            repeat(timestamps) if isinstance(timestamps, int) else iter(timestamps),
            iter(keys),
            iter(values),
            repeat(_NO_HEADERS) if headers is None else iter(headers),
        )
        index = 0
        while index < len(values):
            offsets = count(self._record_count)
            # `append` returns None for the first record that does not fit, which ends `all`.
            is_full = not all(map(self._builder.append, offsets, *columns, strict=False))
            added_count = next(offsets) - 1 - self._record_count
            self._record_count += added_count
            index += added_count
            if is_full:
                self._close_batch()
                timestamp = timestamps if isinstance(timestamps, int) else timestamps[index]
                record = keys[index], values[index], headers[index] if headers else []
                self._builder.append(0, timestamp, *record)
                self._record_count = 1
                index += 1

    def finish_batches(self) -> list[EncodedBatch]:
        """Return the batches of all records that were added since the previous call."""
        if self._record_count:
            self._close_batch()
        batches, self._batches = self._batches, []
        return batches

    def _close_batch(self) -> None:
        self._batches.append(EncodedBatch(self._builder.build(), self._record_count))
        self._builder, self._record_count = self._create_builder(), 0
