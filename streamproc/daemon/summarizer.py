"""The summarizer: aggregates the shards' checkpoints, and publishes summaries, queues and alerts.

Like a shard, it fences the previous owner, restores its state, and is restarted after any failure.
"""

import time
from collections.abc import Collection
from functools import partial

import anyio
import msgspec
import structlog

from streamproc.aggregation.checkpoints import AggregateChanges, CheckpointAggregator
from streamproc.aggregation.queue_usage import QueueUsageAggregator
from streamproc.aggregation.sources import SourceTracker
from streamproc.aggregation.summaries import SummaryBuilder
from streamproc.alerting import AlertEngine, ClusterView
from streamproc.common.clock import get_current_time_ms
from streamproc.daemon.context import WorkerContext
from streamproc.daemon.forgetting import complete_forget_request
from streamproc.daemon.health import TaskHealth
from streamproc.kafka.admin import Admin
from streamproc.kafka.consumer import PartitionConsumer, open_consumer
from streamproc.kafka.errors import KafkaOperationError
from streamproc.kafka.producer import BatchProducer, open_producer
from streamproc.kafka.records import Headers, ProducerBatch, TopicPartition
from streamproc.model.statistics import (
    ALL_WRITTEN_SINCE_HEADER,
    PIPELINE_KEY,
    RUNTIME_KEY_PREFIX,
    PipelineStatistics,
)
from streamproc.topics.metadata import require_current_shard_count
from streamproc.topics.names import ApplicationTopics
from streamproc.topics.published import PublishedState, read_published_state

_EVALUATION_INTERVAL_SECONDS = 1
_TOPIC_CHECK_INTERVAL_SECONDS = 3
_MIN_PUBLISH_INTERVAL_SECONDS = 0.06
_MAX_INTERVAL_SECONDS = 3
_INTERVAL_TO_CPU_TIME_RATIO = 20
"""With thousands of runtimes or queues, a longer interval leaves the CPU to the shards."""
_encode = msgspec.json.Encoder().encode
log = structlog.get_logger(__name__)

type _Record = tuple[bytes, bytes | None]


async def run_summarizer(context: WorkerContext, health: TaskHealth, stop: anyio.Event) -> None:
    """Run until `stop` is set, then publish what the shards have committed."""
    settings = context.settings
    async with (
        open_producer(settings, context.topics.summarizer_transactional_id) as producer,
        open_consumer(settings) as consumer,
    ):
        await require_current_shard_count(settings, context.shard_count)
        await complete_forget_request(settings, producer, context.shard_count)
        topic_ids = await _fetch_topic_ids(producer.admin, context.topics)
        published = await read_published_state(settings)
        summarizer = _Summarizer(context, consumer, producer, published, topic_ids)
        await summarizer.read_to_end()
        log.info("summarizer started")
        previous_cpu_seconds = 0.0
        while not stop.is_set():
            cpu_seconds = await summarizer.publish_changes()
            health.record_commit(get_current_time_ms())
            # One slow round, with an alert evaluation or a garbage collection, delays no summary.
            interval_seconds = _compute_interval_seconds(
                min(cpu_seconds, previous_cpu_seconds), _MIN_PUBLISH_INTERVAL_SECONDS
            )
            previous_cpu_seconds = cpu_seconds
            with anyio.move_on_after(interval_seconds):
                await stop.wait()
            await summarizer.read_transactions()
            await summarizer.require_same_topics()
        await summarizer.read_to_end(committed=True)
        await summarizer.publish_changes(is_final=True)


def _compute_interval_seconds(cpu_seconds: float, min_seconds: float) -> float:
    return min(max(min_seconds, cpu_seconds * _INTERVAL_TO_CPU_TIME_RATIO), _MAX_INTERVAL_SECONDS)


class _Summarizer:
    def __init__(
        self,
        context: WorkerContext,
        consumer: PartitionConsumer,
        producer: BatchProducer,
        published: PublishedState,
        topic_ids: dict[str, str | None],
    ) -> None:
        self._topics = context.topics
        self._context = context
        self._consumer = consumer
        self._producer = producer
        self._aggregator = CheckpointAggregator(context.shard_count)
        self._sources = SourceTracker()
        self._summary_builder = SummaryBuilder(
            published.summaries, published.first_seen_ms_by_runtime, published.sequences
        )
        self._queue_usage = QueueUsageAggregator(published.queue_keys)
        self._alert_engine = AlertEngine(
            context.settings.alerts, published.alerts, published.alerts_as_of_ms
        )
        self._partitions = [
            TopicPartition(self._topics.capacity, 0),
            TopicPartition(self._topics.sources, 0),
            *(
                TopicPartition(self._topics.checkpoints, shard)
                for shard in range(context.shard_count)
            ),
        ]
        self._lagging_partitions: set[TopicPartition] = set()
        self._topic_ids = topic_ids
        self._next_evaluation_time = self._next_topic_check_time = 0.0

    async def read_to_end(self, *, committed: bool = False) -> None:
        admin = self._producer.admin
        end_offsets = await admin.fetch_end_offsets(self._partitions, committed=committed)
        if not self._consumer.positions:
            self._consumer.seek(await admin.fetch_start_offsets(self._partitions))
        while any(
            self._consumer.positions[partition] < offset
            for partition, offset in end_offsets.items()
        ):
            await self.read_transactions()

    async def read_transactions(self) -> None:
        """Fetch until the records read from every partition end at a transaction boundary."""
        while True:
            for result in await self._consumer.fetch_records():
                records = [(record.key, record.value) for record in result.read_records()]
                if result.partition.topic == self._topics.capacity:
                    for key, value in dict(records).items():
                        self._queue_usage.apply_capacity_record(key, value)
                elif result.partition.topic == self._topics.sources:
                    for key, value in dict(records).items():
                        self._sources.apply_record(key or b"", value, get_current_time_ms())
                else:
                    self._aggregator.add_records(result.partition.partition, records)
                if result.end_offset < result.last_stable_offset:
                    self._lagging_partitions.add(result.partition)
                else:
                    self._lagging_partitions.discard(result.partition)
            if not self._lagging_partitions:
                return

    async def require_same_topics(self) -> None:
        """Raise if a topic was recreated, so that the restarted summarizer writes it in full."""
        if time.monotonic() < self._next_topic_check_time:
            return
        self._next_topic_check_time = time.monotonic() + _TOPIC_CHECK_INTERVAL_SECONDS
        topic_ids = await _fetch_topic_ids(self._producer.admin, self._topics)
        for topic, topic_id in topic_ids.items():
            if topic_id != self._topic_ids.get(topic):
                raise KafkaOperationError(f"the topic {topic} was recreated, and will be rebuilt")

    async def publish_changes(self, *, is_final: bool = False) -> float:
        """Write any changes in one transaction. Returns the CPU seconds spent building them."""
        start_time = time.thread_time()
        is_evaluation_due = is_final or time.monotonic() >= self._next_evaluation_time
        batches = self._build_batches(is_evaluation_due=is_evaluation_due)
        cpu_seconds = time.thread_time() - start_time
        if is_evaluation_due:
            self._next_evaluation_time = time.monotonic() + _compute_interval_seconds(
                cpu_seconds, _EVALUATION_INTERVAL_SECONDS
            )
        if batches:
            async with self._producer.open_transaction():
                await self._producer.send_batches(batches)
        return cpu_seconds

    def _build_batches(self, *, is_evaluation_due: bool) -> list[ProducerBatch]:
        """If `is_evaluation_due`, also poll the scheduler files and evaluate the alerts."""
        topics, aggregator, now_ms = self._topics, self._aggregator, get_current_time_ms()
        changes = aggregator.apply_pending_records()
        pipeline = aggregator.build_pipeline_statistics(now_ms)
        if is_evaluation_due:
            self._context.file_capacities |= self._context.capacity_files.poll_changes()
            self._queue_usage.apply_file_capacities(self._context.file_capacities)
        summaries, statistics = self._build_summary_records(changes, pipeline)
        self._queue_usage.rebuild_runtimes(changes.deleted_runtimes)
        queues = self._queue_usage.build_records(
            changes.usage, aggregator.usage, pipeline.as_of or 0, now_ms
        )
        alerts = self._evaluate_alerts(pipeline) if is_evaluation_due else []
        if is_evaluation_due or summaries or queues:
            pipeline.alerts_as_of = self._alert_engine.as_of_ms
            statistics.append((PIPELINE_KEY, _encode(pipeline)))
        since_ms = self._summary_builder.all_written_since_ms
        headers: Headers = [(ALL_WRITTEN_SINCE_HEADER, b"%d" % since_ms)] if since_ms else []
        batches = [
            _build_batch(topics.runtimes, summaries, headers),
            _build_batch(topics.statistics, statistics, headers),
            _build_batch(topics.queues, queues.items(), []),
            _build_batch(topics.alerts, alerts, []),
        ]
        return [batch for batch in batches if batch.keys]

    def _build_summary_records(
        self, changes: AggregateChanges, pipeline: PipelineStatistics
    ) -> tuple[list[_Record], list[_Record]]:
        """Return the records of `<name>.runtimes`, and the runtimes' of `<name>.statistics`."""
        self._summary_builder.allow_deletion(changes.deleted_runtimes)
        updated_runtimes = changes.runtimes | self._sources.drain_changed_runtimes()
        summary_changes = self._summary_builder.build_changes(
            self._aggregator.totals, self._sources, updated_runtimes, pipeline
        )
        summaries: list[_Record] = []
        statistics: list[_Record] = []
        for summary, runtime_statistics in summary_changes.records:
            key = summary.runtime_name.encode()
            summaries.append((key, _encode(summary)))
            statistics.append((RUNTIME_KEY_PREFIX + key, _encode(runtime_statistics)))
        for name in summary_changes.deleted_runtimes:
            summaries.append((name.encode(), None))
            statistics.append((RUNTIME_KEY_PREFIX + name.encode(), None))
        return summaries, statistics

    def _evaluate_alerts(self, pipeline: PipelineStatistics) -> list[_Record]:
        view = ClusterView(
            pipeline=pipeline,
            totals=self._aggregator.totals,
            get_activity=self._aggregator.get_activity,
            active_runtimes=self._aggregator.find_active_runtimes(pipeline.written_at),
            queues=self._queue_usage.queues,
            sources=self._sources,
            measure_limits=partial(self._aggregator.measure_limits, self._context.limits),
        )
        return self._alert_engine.evaluate(pipeline.written_at, view)


def _build_batch(topic: str, records: Collection[_Record], headers: Headers) -> ProducerBatch:
    return ProducerBatch(
        TopicPartition(topic, 0),
        [key for key, _ in records],
        [value for _, value in records],
        headers=[headers] * len(records) if headers else None,
    )


async def _fetch_topic_ids(admin: Admin, topics: ApplicationTopics) -> dict[str, str | None]:
    """Return the IDs of the existing topics that can be recreated with no loss of state."""
    outputs = topics.runtimes, topics.statistics, topics.queues, topics.alerts
    topics_by_name = await admin.describe_topics([*outputs, topics.capacity, topics.sources])
    return {name: topic.topic_id for name, topic in topics_by_name.items()}
