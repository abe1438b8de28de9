"""A shard's task: fence the previous owner, restore, then process and commit concurrently.

This module does not recover from failures. `run_shard` raises, which discards the producer and
the state store, and the worker calls it again.
"""

import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

import anyio
import anyio.lowlevel
import structlog

from streamproc.common.clock import get_current_time_ms
from streamproc.common.errors import InvalidStateError
from streamproc.common.retry import Backoff, call_with_retries
from streamproc.daemon.commit_budget import CommitBudget
from streamproc.daemon.committer import ShardCommitter
from streamproc.daemon.completions import seed_completions, suspend_completions, watch_topic_id
from streamproc.daemon.context import WorkerContext
from streamproc.daemon.forgetting import forget_shard_runtimes, release_runtime_names
from streamproc.daemon.health import TaskHealth
from streamproc.daemon.offset_tracker import OffsetTracker
from streamproc.daemon.processor import ShardProcessor, compute_shard_retention
from streamproc.daemon.restore import read_snapshot, restore_store
from streamproc.fold.causes import CauseClassifier
from streamproc.ingest.input_records import SchemasByKey
from streamproc.kafka.consumer import OffsetOutOfRangeError, PartitionConsumer, open_consumer
from streamproc.kafka.errors import KafkaOperationError
from streamproc.kafka.fetch_result import CorruptBatchError, FetchResult
from streamproc.kafka.producer import BatchProducer, open_producer
from streamproc.kafka.records import TopicPartition
from streamproc.serde.confluent import SchemaKey
from streamproc.state.checkpoint import ShardCheckpoint, ShardSnapshot
from streamproc.state.restore import CheckpointMismatchError
from streamproc.state.store import ShardStateStore
from streamproc.topics.metadata import RESET_HINT, require_current_shard_count
from streamproc.topics.names import TOMBSTONE_RETENTION_MS
lazy from streamproc.ingest.schema_registry.client import RegistryUnavailableError

_IDLE_COMMIT_INTERVAL_SECONDS = 3
_BACKLOG_COMMIT_INTERVAL_SECONDS = 0.6
"""Longer than the default interval, as a row that changes twice between commits is written once."""
_BACKLOG_CHECK_INTERVAL_SECONDS = 0.05
_MAX_FETCH_DELAY_SECONDS = 0.1
_INPUT_RECORDS_PER_STEP = 300
"""Few enough that one step's records, events and rows fit in the CPU cache."""
_REPARTITIONED_RECORDS_PER_STEP = 4
_FULL_STEP_BUDGET_BYTES = 2 * 1024 * 1024
"""Below this commit budget, steps shrink in proportion, so that one step does not exceed it."""
_SCHEDULING_PERIOD_SECONDS = 0.48
"""Divided into time slices. Long ones keep a store in the CPU cache, but every shard needs one
between two commits."""
_MAX_TIME_SLICES_PER_PERIOD = 12
_REGISTRY_BACKOFF = Backoff(initial_seconds=0.5, max_seconds=5, jitter=0.5)
_UNKNOWN_SCHEMA_STALL_COUNT = 50
log = structlog.get_logger(__name__)

type _Steps = Iterator[bool | Callable[[], Awaitable[None]]]
"""Yields True after each step, or an I/O operation that must complete before the next."""


async def run_shard(
    context: WorkerContext, shard: int, health: TaskHealth, stop: anyio.Event
) -> None:
    """Run `shard` until `stop` is set, then commit. Cancellation discards uncommitted work."""
    settings, topics = context.settings, context.topics
    budget = context.commit_budgets.setdefault(shard, CommitBudget(context.shard_count))
    async with (
        open_producer(
            settings,
            topics.get_shard_transactional_id(shard),
            transaction_timeout_seconds=budget.transaction_timeout_seconds,
        ) as producer,
        open_consumer(settings) as consumer,
    ):
        await require_current_shard_count(settings, context.shard_count)
        committer = ShardCommitter(producer, topics, shard, budget)
        store, snapshot = await _restore_shard(
            context, shard, consumer, producer, committer, health
        )
        checkpoint = snapshot.checkpoint or ShardCheckpoint()
        row_topics = [topics.containers]
        if settings.completions_retention:
            row_topics.append(topics.completions)
            partition = TopicPartition(topics.completions, shard)
            await seed_completions(
                consumer, committer, partition, store.finished_rows, snapshot, checkpoint
            )
        else:
            suspend_completions(checkpoint)
        del snapshot  # It holds every block of expired keys.
        max_row_bytes = [await producer.get_max_record_bytes(topic) for topic in row_topics]
        processor = ShardProcessor(
            settings,
            shard,
            store,
            compute_shard_retention(settings, shard, context.shard_count),
            checkpoint,
            partial(producer.create_encoder, min(max_row_bytes)),
            await producer.get_max_record_bytes(topics.dead_letters),
            context.counters,
        )
        offsets = OffsetTracker(settings, shard, context.shard_count, consumer, checkpoint)
        await offsets.refresh_input_metadata()
        await offsets.refresh_high_watermarks()
        await _ShardTask(context, consumer, processor, offsets, committer, health).run(stop)


async def _restore_shard(
    context: WorkerContext,
    shard: int,
    consumer: PartitionConsumer,
    producer: BatchProducer,
    committer: ShardCommitter,
    health: TaskHealth,
) -> tuple[ShardStateStore, ShardSnapshot]:
    store = ShardStateStore(
        context.settings.default_runtime,
        context.limits,
        CauseClassifier(context.settings.cause_rules),
        shard=shard,
        shard_count=context.shard_count,
    )
    async with context.restore_semaphore:
        start_time = time.monotonic()
        snapshot = await read_snapshot(consumer, context.topics, shard)
        if request := snapshot.forget_request:
            release_runtime_names(context.limits.runtime_names, request)
            await forget_shard_runtimes(context.settings, consumer, producer, shard, snapshot)
            snapshot = await read_snapshot(consumer, context.topics, shard)
        try:
            await restore_store(consumer, context.topics, shard, store, snapshot)
        except CheckpointMismatchError as mismatch:
            if time.monotonic() - start_time > TOMBSTONE_RETENTION_MS / 1000:
                raise KafkaOperationError(
                    f"the restore of shard {shard} took longer than the tombstone retention "
                    f"of {TOMBSTONE_RETENTION_MS} ms"
                ) from None
            # A newer owner that committed during the restore would explain the mismatch.
            await committer.verify_ownership()
            raise InvalidStateError(
                f"the state of shard {shard} is corrupted: {mismatch}; {RESET_HINT}"
            ) from None
    health.restore_seconds = round(time.monotonic() - start_time, 3)
    context.counters.restore_count += 1
    log.info("restored", shard=shard, rows=len(store), seconds=health.restore_seconds)
    return store, snapshot


class _ShardTask:
    def __init__(
        self,
        context: WorkerContext,
        consumer: PartitionConsumer,
        processor: ShardProcessor,
        offsets: OffsetTracker,
        committer: ShardCommitter,
        health: TaskHealth,
    ) -> None:
        self._context = context
        self._consumer = consumer
        self._processor = processor
        self._offsets = offsets
        self._committer = committer
        self._budget = committer.budget
        self._health = health
        self._interval_seconds = context.settings.commit_interval
        self._max_interval_seconds = max(self._interval_seconds, _BACKLOG_COMMIT_INTERVAL_SECONDS)
        time_slice_count = min(context.shard_count, _MAX_TIME_SLICES_PER_PERIOD)
        self._time_slice_seconds = _SCHEDULING_PERIOD_SECONDS / time_slice_count
        self._last_flush_time = anyio.current_time()
        self._commit_requested = anyio.Event()
        self._commit_requested.set()  # The shard is ready only after its first commit.
        self._commit_done = anyio.Event()
        self._commit_done.set()
        self._input_bytes = 0
        self._registry_stall_cause: str | None = None
        self._logged_stall_causes: set[str] = set()
        self._commit_forced = anyio.Event()
        self._flush_done = anyio.Event()

    async def run(self, stop: anyio.Event) -> None:
        async def request_commit_on_stop() -> None:
            await stop.wait()
            self._commit_requested.set()
            self._commit_forced.set()

        async with anyio.create_task_group() as task_group:
            task_group.start_soon(self._run_processing_loop)
            task_group.start_soon(request_commit_on_stop)
            if (completions := self._offsets.checkpoint.completions).is_current:
                topic = self._context.topics.completions
                task_group.start_soon(
                    watch_topic_id, self._consumer.admin, topic, completions.topic_id
                )
            while not stop.is_set():
                await self._wait_until_commit_is_due()
                await self._commit_changes(is_final=False)
            task_group.cancel_scope.cancel()
        await self._commit_changes(is_final=True)

    async def _run_processing_loop(self) -> None:
        while True:
            await self._offsets.apply_input_metadata(self._context.topic_monitor.inputs)
            self._offsets.resume_paused_partitions()
            try:
                results = await self._consumer.fetch_records()
            except OffsetOutOfRangeError as error:
                await self._offsets.reset_offset(error)
                continue
            for result in results:
                self._offsets.record_fetch(result)
            if not self._offsets.checkpoint.input_watermark_ms:
                self._commit_requested.set()
            if nonempty := [
                result
                for result in results
                if result.end_offset > result.start_offset or result.error
            ]:
                had_backlog = self._offsets.has_backlog
                await self._run_in_time_slices(self._process_in_steps(nonempty))
                if not had_backlog and all(
                    result.end_offset >= result.last_stable_offset for result in nonempty
                ):
                    await self._wait_until_fetch_is_due()

    async def _wait_until_fetch_is_due(self) -> None:
        """With no backlog, fetch once for each commit, at the time when that commit is due."""
        delay_seconds = min(self._interval_seconds, _MAX_FETCH_DELAY_SECONDS)
        await anyio.sleep(delay_seconds)
        await anyio.sleep_until(self._last_flush_time + delay_seconds)

    def _process_in_steps(self, results: list[FetchResult]) -> _Steps:
        """Process `results`. At each yield the store matches the offsets, so a flush is safe."""
        for result in results:
            try:
                yield from self._process_result(result)
            except CorruptBatchError as error:
                self._offsets.handle_corrupt_batch(error)

    def _process_result(self, result: FetchResult) -> _Steps:
        is_repartitioned = result.partition == self._offsets.repartition
        step_size = _REPARTITIONED_RECORDS_PER_STEP if is_repartitioned else _INPUT_RECORDS_PER_STEP
        budget_step_size = 1 + step_size * self._budget.max_bytes // _FULL_STEP_BUDGET_BYTES
        for records, next_offset in result.iter_slices(min(step_size, budget_step_size)):
            if records and is_repartitioned:
                self._processor.process_repartitioned_records(records)
            elif records:
                schemas, missing_keys = self._context.schema_cache.get_cached_schemas(records)
                if missing_keys:
                    yield partial(self._fetch_schemas, missing_keys, schemas)
                self._processor.process_input_records(result.partition, records, schemas)
            self._offsets.advance_offset(result.partition, next_offset)
            self._input_bytes += result.slice_bytes
            yield True

    async def _fetch_schemas(self, keys: list[SchemaKey], schemas: SchemasByKey) -> None:
        """Add `keys` to `schemas`. Retries for as long as the registry is unavailable."""

        def report_outage(error: Exception) -> None:
            if not isinstance(error, RegistryUnavailableError):
                raise error
            self._registry_stall_cause = str(error)

        for index, key in enumerate(keys):
            schemas[key] = await call_with_retries(
                partial(self._context.schema_cache.fetch_schema, key),
                report_outage,
                _REGISTRY_BACKOFF,
                before_retry=self._offsets.refresh_high_watermarks,
            )
            self._registry_stall_cause = None
            if len(keys) >= _UNKNOWN_SCHEMA_STALL_COUNT and index < len(keys) - 1:
                self._registry_stall_cause = "the input has many distinct schema ids to look up"

    async def _run_in_time_slices(self, steps: _Steps) -> None:
        while True:
            # Backpressure: processing waits for an overdue commit, which bounds memory.
            if anyio.current_time() - self._last_flush_time > self._max_interval_seconds:
                await self._commit_done.wait()
            if self._input_bytes >= self._budget.max_bytes:
                self._commit_forced.set()
                await self._flush_done.wait()
            step: bool | Callable[[], Awaitable[None]] = True
            async with self._context.processing_lock:
                deadline = anyio.current_time() + self._time_slice_seconds
                while (
                    anyio.current_time() < deadline and self._input_bytes < self._budget.max_bytes
                ):
                    if (step := next(steps, False)) is not True:
                        break
                    await anyio.lowlevel.checkpoint()
            self._commit_requested.set()  # Only now, so that a small fetch is committed whole.
            if not step:
                return
            if callable(step):
                await step()  # Without the lock, so that the other shards continue.

    async def _wait_until_commit_is_due(self) -> None:
        with anyio.CancelScope(deadline=self._last_flush_time + _IDLE_COMMIT_INTERVAL_SECONDS):
            await self._commit_requested.wait()
        with anyio.CancelScope(deadline=self._last_flush_time + self._interval_seconds):
            await self._commit_forced.wait()
        deadline = self._last_flush_time + _BACKLOG_COMMIT_INTERVAL_SECONDS
        with anyio.CancelScope(deadline=deadline):
            while self._offsets.has_backlog and not self._commit_forced.is_set():
                with anyio.move_on_after(_BACKLOG_CHECK_INTERVAL_SECONDS):
                    await self._commit_forced.wait()

    async def _commit_changes(self, *, is_final: bool) -> None:
        self._last_flush_time = anyio.current_time()
        self._commit_requested, self._commit_done = anyio.Event(), anyio.Event()
        self._offsets.update_checkpoint()
        self._report_stalls()
        batch = self._processor.flush_changes(get_current_time_ms())
        input_bytes, self._input_bytes = self._input_bytes, 0
        self._flush_done.set()
        self._commit_forced, self._flush_done = anyio.Event(), anyio.Event()
        await self._committer.commit_batch(
            batch, self._offsets.input_offsets, input_bytes=input_bytes, is_final=is_final
        )
        self._commit_done.set()
        self._context.counters.observe_commit_duration(anyio.current_time() - self._last_flush_time)
        self._health.record_commit(get_current_time_ms())
        self._health.row_count = batch.checkpoint.row_count

    def _report_stalls(self) -> None:
        checkpoint = self._offsets.checkpoint
        is_fetch_throttled = (
            self._consumer.throttled_until > time.monotonic() - _IDLE_COMMIT_INTERVAL_SECONDS
        )
        if checkpoint.lag and (self._budget.is_throttled or is_fetch_throttled):
            checkpoint.stall_causes.append(
                "Kafka is throttling the daemon because of a client quota"
            )
        if self._registry_stall_cause:
            checkpoint.stall_causes.append(self._registry_stall_cause)
        for cause in set(checkpoint.stall_causes) - self._logged_stall_causes:
            log.warning("input is delayed", cause=cause)
        self._logged_stall_causes = set(checkpoint.stall_causes)
        self._health.lag = checkpoint.lag
        self._health.corrupt_batches = self._offsets.list_corrupt_batches()
