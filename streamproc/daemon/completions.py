"""Seeds a shard's partition of `<name>.completions` with the retained rows that it lacks.

Seeding runs before the shard processes input, so the rows do not change meanwhile. Each of its
transactions also stores the cursor, so every row is written exactly once across crashes.
"""

from collections.abc import Iterable, Iterator
from contextlib import aclosing
from itertools import groupby
from math import inf
from operator import itemgetter

import anyio
import structlog

from streamproc.daemon.committer import ShardCommitter
from streamproc.daemon.restore import read_partition
from streamproc.kafka.admin import Admin
from streamproc.kafka.consumer import PartitionConsumer
from streamproc.kafka.errors import KafkaOperationError
from streamproc.kafka.records import ProducerBatch, TopicPartition
from streamproc.state.checkpoint import CompletionsState, ShardCheckpoint, ShardSnapshot
from streamproc.state.finished_rows import FinishedRowStore

_TOPIC_POLL_INTERVAL_SECONDS = 3
log = structlog.get_logger(__name__)

type _Row = tuple[int, bytes, bytes]
"""The change time, key and value."""


def suspend_completions(checkpoint: ShardCheckpoint) -> None:
    """Record that no more rows are written, so that a later seeding resumes from here."""
    state = checkpoint.completions
    state.seed_until_ms = None
    if state.is_current:
        state.is_current, state.cursor_ms, state.cursor_key = False, checkpoint.written_at, None


async def seed_completions(
    consumer: PartitionConsumer,
    committer: ShardCommitter,
    partition: TopicPartition,
    rows: FinishedRowStore,
    snapshot: ShardSnapshot,
    checkpoint: ShardCheckpoint,
) -> None:
    """Write the missing `rows`. The caller's next commit stores that seeding is complete."""
    topic_id = await _fetch_topic_id(consumer.admin, partition.topic)
    state = checkpoint.completions
    if topic_id and state.topic_id not in (None, topic_id):
        state = checkpoint.completions = CompletionsState()
    state.topic_id = topic_id or state.topic_id
    if state.is_current:
        return
    if not state.cursor_ms and snapshot.checkpoint:
        # The shard may have written to a recreated topic before it saw the new ID.
        state.seed_until_ms = await _read_first_timestamp(consumer, partition)
    oldest_ms = next((row[2] for row in rows.iter_rows()), checkpoint.written_at)
    has_expired_rows = snapshot.expired_blocks or (
        snapshot.origin and snapshot.origin.inherited_keys_id
    )
    if has_expired_rows and oldest_ms > state.cursor_ms:
        # Rows with the same timestamp as the oldest retained row may have expired too.
        state.complete_since_ms = oldest_ms + 1
    pending_rows = _iter_missing_rows(rows, state)
    row_count = 0
    while batch := _read_row_batch(pending_rows, committer.budget.max_bytes):
        change_times, keys, values = zip(*batch, strict=True)
        state.cursor_ms, state.cursor_key = change_times[-1], keys[-1]
        records = ProducerBatch(partition, keys, values, change_times)
        await committer.commit_seeded_rows(records, checkpoint)
        row_count += len(batch)
    checkpoint.completions = CompletionsState(
        state.topic_id, is_current=True, complete_since_ms=state.complete_since_ms
    )
    if row_count:
        log.info("seeded completions", shard=partition.partition, rows=row_count)


async def watch_topic_id(admin: Admin, topic: str, topic_id: str | None) -> None:
    """Raise once `topic` has been recreated, so that the shard restarts and seeds it."""
    while True:
        await anyio.sleep(_TOPIC_POLL_INTERVAL_SECONDS)
        try:
            current_id = await _fetch_topic_id(admin, topic)
        except KafkaOperationError:
            continue
        if current_id != topic_id:
            raise KafkaOperationError(f"the topic {topic} was recreated")


async def _fetch_topic_id(admin: Admin, topic: str) -> str | None:
    if description := (await admin.describe_topics([topic])).get(topic):
        return description.topic_id
    raise KafkaOperationError(f"the topic {topic} does not exist")


async def _read_first_timestamp(
    consumer: PartitionConsumer, partition: TopicPartition
) -> int | None:
    async with aclosing(read_partition(consumer, partition)) as slices:
        async for records in slices:
            for record in records:
                if record.value is not None:
                    return record.timestamp
    return None


def _iter_missing_rows(rows: FinishedRowStore, state: CompletionsState) -> Iterator[_Row]:
    """Yield the rows after the cursor, ordered by change time and key."""
    cursor_ms, cursor_key, until_ms = state.cursor_ms, state.cursor_key, state.seed_until_ms or inf
    for change_ms, group in groupby(_iter_monotonic_rows(rows), itemgetter(0)):
        if change_ms >= until_ms:
            return
        if change_ms > cursor_ms:
            yield from sorted(group)
        elif change_ms == cursor_ms and cursor_key is not None:
            yield from sorted(row for row in group if row[1] > cursor_key)


def _iter_monotonic_rows(rows: FinishedRowStore) -> Iterator[_Row]:
    latest_ms = 0
    for key, value, change_ms in rows.iter_rows():
        latest_ms = max(latest_ms, change_ms)  # A new owner's clock may be behind.
        yield latest_ms, key, value


def _read_row_batch(rows: Iterable[_Row], max_bytes: int) -> list[_Row]:
    batch = []
    for row in rows:
        batch.append(row)
        if (max_bytes := max_bytes - len(row[2])) <= 0:
            break
    return batch
