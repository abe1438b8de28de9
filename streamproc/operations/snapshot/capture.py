"""Reads one consistent cut of an application's state, while its daemon may be committing.

1. Read the rows. The cut must be later, because compaction may have removed older versions.
2. Read the checkpoints. The cut is the time of the latest commit of any shard.
3. Read them again, up to that time. A shard processes only repartitioned events that were
   committed earlier, so the sender's commit is in the cut whenever the receiver's is.
4. Read the repartitioned events that were sent before the cut and not processed before it.
5. Read the remaining rows of the commits in the cut. A row has one of its commit's two timestamps.

With clock skew between hosts, step 3 can omit a sender's commit. Its events are then folded again
after a restore, which changes no row. No event is ever omitted.
"""

import math
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import chain, takewhile

from streamproc.common.clock import get_current_time_ms
from streamproc.common.errors import InvalidStateError, StreamprocError
from streamproc.fold.row_record import is_row_finished
from streamproc.kafka.consumer import OffsetOutOfRangeError, PartitionConsumer, open_consumer
from streamproc.kafka.records import Record, TopicPartition
from streamproc.kafka.topic_reader import open_topic_reader
from streamproc.operations.snapshot.contents import (
    ProgressCallback,
    SnapshotHeader,
    ignore_progress,
)
from streamproc.operations.snapshot.row_spool import RowSpool
from streamproc.settings.schema import Settings
from streamproc.state.checkpoint import (
    CHECKPOINT_KEY,
    FORGET_OUTPUTS_KEY,
    ShardCheckpoint,
    ShardSnapshot,
    decode_value,
)
from streamproc.topics.metadata import RESET_HINT
from streamproc.topics.names import ApplicationTopics

_RECORDS_PER_SLICE = 1000
_MAX_CUT_ATTEMPTS = 3

type _Records = dict[bytes, bytes | None]


@dataclass
class CapturedSnapshot:
    header: SnapshotHeader
    rows: RowSpool
    row_count_errors: list[str]
    """A message for each shard whose row count differs from that of its checkpoint."""

    def require_consistency(self) -> None:
        for message in self.row_count_errors:
            raise InvalidStateError(f"cannot take a snapshot: {message}; run `streamproc verify`")


@dataclass
class _CheckpointLog:
    """One shard's checkpoint records, applied a commit at a time."""

    latest: dict[bytes, bytes] = field(default_factory=dict)
    checkpoint: ShardCheckpoint = field(default_factory=ShardCheckpoint)
    commit_times: set[int] = field(default_factory=set)
    first_commit_time: int = 0
    unapplied_commits: deque[tuple[ShardCheckpoint, _Records]] = field(default_factory=deque)
    trailing_records: _Records = field(default_factory=dict)

    def add_records(self, records: list[Record]) -> None:
        for record in records:
            self.trailing_records[record.key or b""] = record.value
            if record.key == CHECKPOINT_KEY and record.value:
                checkpoint = decode_value("position", record.value)
                self.unapplied_commits.append((checkpoint, self.trailing_records))
                self.trailing_records = {}

    def is_row_committed(self, record: Record) -> bool:
        """Compaction may have removed the checkpoints before the first one that was read."""
        if record.timestamp_type:
            raise InvalidStateError(
                "cannot take a snapshot while the daemon runs: the topic of the rows has "
                "message.timestamp.type=LogAppendTime; set it to CreateTime"
            )
        timestamp = record.timestamp or 0
        return timestamp in self.commit_times or timestamp < self.first_commit_time

    def apply_commits(self, max_time_ms: float) -> None:
        while self.unapplied_commits and self.unapplied_commits[0][0].written_at <= max_time_ms:
            self.checkpoint, records = self.unapplied_commits.popleft()
            self.commit_times |= {self.checkpoint.written_at, self.checkpoint.early_rows_written_at}
            self.first_commit_time = self.first_commit_time or self.checkpoint.written_at
            for key, value in records.items():
                if value:
                    self.latest[key] = value
                else:
                    self.latest.pop(key, None)


@asynccontextmanager
async def capture_snapshot(
    settings: Settings, shard_count: int, report_progress: ProgressCallback = ignore_progress
) -> AsyncIterator[CapturedSnapshot]:
    """The snapshot's rows are in a temporary file, which exists until the context exits."""
    with tempfile.TemporaryFile(prefix="streamproc-") as file:
        rows = RowSpool(file, shard_count)
        async with open_consumer(settings) as consumer:
            reader = _StateReader(settings, shard_count, consumer)
            await reader.read_committed_rows(rows, report_progress)
            repartitioned_records = await reader.read_cut()
            await reader.read_rows_until_cut(rows)
        row_counts = rows.compact_rows()
        header = SnapshotHeader(
            settings.name,
            get_current_time_ms(),
            await _read_metadata_records(settings),
            [log.latest for log in reader.logs],
            repartitioned_records,
            sum(row_counts),
            max(_find_complete_since(log, rows, shard) for shard, log in enumerate(reader.logs)),
        )
        errors = [
            f"shard {shard} has {count:,} rows, but its checkpoint counts "
            f"{log.checkpoint.row_count:,}"
            for shard, (count, log) in enumerate(zip(row_counts, reader.logs, strict=True))
            if count != log.checkpoint.row_count
        ]
        yield CapturedSnapshot(header, rows, errors)


class _StateReader:
    def __init__(self, settings: Settings, shard_count: int, consumer: PartitionConsumer) -> None:
        self.logs = [_CheckpointLog() for _ in range(shard_count)]
        self._topics = ApplicationTopics(settings.name)
        self._consumer = consumer
        self._next_offsets: dict[TopicPartition, int] = {}

    async def read_committed_rows(self, rows: RowSpool, report_progress: ProgressCallback) -> None:
        topics, admin = self._topics, self._consumer.admin
        names = [topics.containers, topics.checkpoints, topics.repartition]
        for name in set(names).difference(await admin.describe_topics(names)):
            raise InvalidStateError(f"the state topic {name} is missing; {RESET_HINT}")
        self._next_offsets = await admin.fetch_start_offsets(
            partition for name in names for partition in self._list_partitions(name)
        )
        partitions = self._list_partitions(topics.containers)
        end_offsets = await admin.fetch_end_offsets(partitions, committed=True)
        total = sum(end_offsets.values())
        async for shard, records in self._read_until(end_offsets):
            rows.add_records(shard, records)
            completed = sum(min(self._next_offsets[p], end) for p, end in end_offsets.items())
            report_progress("Reading rows", completed, total)

    async def read_cut(self) -> list[bytes]:
        """Advance `logs` to a cut, and return the repartitioned records that are pending at it."""
        remaining_attempts = _MAX_CUT_ATTEMPTS
        while True:
            await self._read_checkpoints(math.inf)
            await self._read_checkpoints(max(log.checkpoint.written_at for log in self.logs))
            first_log = self.logs[0]
            if (first_log.latest | first_log.trailing_records).get(FORGET_OUTPUTS_KEY):
                raise StreamprocError(
                    "`streamproc forget` is in progress or was interrupted; wait for the daemon "
                    "to complete it, or run it again"
                )
            try:
                return await self._read_pending_records()
            except OffsetOutOfRangeError:
                # The daemon has processed and deleted them since the cut.
                if not (remaining_attempts := remaining_attempts - 1):
                    raise

    async def read_rows_until_cut(self, rows: RowSpool) -> None:
        shards_past_cut = set()
        async for shard, records in self._read_to_high_watermark(self._topics.containers):
            if shard not in shards_past_cut:
                selected = list(takewhile(self.logs[shard].is_row_committed, records))
                rows.add_records(shard, selected)
                if len(selected) < len(records):
                    shards_past_cut.add(shard)

    async def _read_checkpoints(self, max_time_ms: float) -> None:
        for log in self.logs:
            log.apply_commits(max_time_ms)
        async for shard, records in self._read_to_high_watermark(self._topics.checkpoints):
            self.logs[shard].add_records(records)
            self.logs[shard].apply_commits(max_time_ms)

    async def _read_pending_records(self) -> list[bytes]:
        # A record's key is the number of the shard that sent it. Format 1 wrote no key.
        sent_offsets: dict[bytes | None, dict[int, int]] = {
            b"%d" % shard: log.checkpoint.repartition_end_offsets
            for shard, log in enumerate(self.logs)
        }
        max_offsets = {
            shard: max(offsets.get(shard, 0) for offsets in sent_offsets.values())
            for shard in range(len(self.logs))
        }
        end_offsets = {}
        for shard, partition in enumerate(self._list_partitions(self._topics.repartition)):
            self._next_offsets[partition] = self.logs[shard].checkpoint.repartition_offset
            end_offsets[partition] = max_offsets[shard]
        return [
            record.value or b""
            async for shard, records in self._read_until(end_offsets)
            for record in records
            if record.offset < sent_offsets.get(record.key, max_offsets).get(shard, 0)
        ]

    async def _read_to_high_watermark(self, topic: str) -> AsyncIterator[tuple[int, list[Record]]]:
        """A commit seen in another topic may still be above the last stable offset of `topic`."""
        end_offsets = await self._consumer.admin.fetch_end_offsets(self._list_partitions(topic))
        async for shard, records in self._read_until(end_offsets):
            yield shard, records

    async def _read_until(
        self, end_offsets: Mapping[TopicPartition, int]
    ) -> AsyncIterator[tuple[int, list[Record]]]:
        consumer, offsets = self._consumer, self._next_offsets
        consumer.seek({p: offsets[p] for p, end in end_offsets.items() if offsets[p] < end})
        try:
            while consumer.positions:
                for result in await consumer.fetch_records():
                    partition = result.partition
                    if result.end_offset >= end_offsets[partition]:
                        # A long poll of a finished partition would delay the next request by 1 s.
                        consumer.unassign([partition])
                    for records, next_offset in result.iter_slices(_RECORDS_PER_SLICE):
                        offsets[partition] = next_offset
                        yield partition.partition, records
        finally:
            consumer.unassign(end_offsets)

    def _list_partitions(self, topic: str) -> list[TopicPartition]:
        return [TopicPartition(topic, shard) for shard in range(len(self.logs))]


def _find_complete_since(log: _CheckpointLog, rows: RowSpool, shard: int) -> int:
    snapshot = ShardSnapshot.decode_records(log.latest)
    if not snapshot.expired_blocks:
        return snapshot.origin.complete_since_ms if snapshot.origin else 0
    all_rows = chain.from_iterable(rows.iter_shard_rows(shard))
    change_times = (time for _, value, time in all_rows if is_row_finished(value))
    # Rows with the same timestamp as the oldest retained row may have expired too.
    return next(change_times, log.checkpoint.written_at) + 1


async def _read_metadata_records(settings: Settings) -> list[tuple[bytes, int]]:
    async with open_topic_reader(settings, [ApplicationTopics(settings.name).metadata]) as reader:
        return [
            (record.value or b"", record.timestamp or 0)
            async for records in reader.iter_record_slices()
            for record in records
        ]
