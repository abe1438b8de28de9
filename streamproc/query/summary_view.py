"""The materialized view of the `runtimes`, `statistics`, `queues` and `alerts` topics."""

from collections.abc import Callable, Mapping
from functools import partial

from streamproc.kafka.records import Record, TopicPartition
from streamproc.kafka.topic_reader import TopicReader, open_topic_reader
from streamproc.model.alert import Alert, AlertState
from streamproc.model.queue import QueueUsage
from streamproc.model.statistics import PIPELINE_KEY, PipelineStatistics, RuntimeStatistics
from streamproc.model.summary import RuntimeSummary
from streamproc.query.materializer import TopicMaterializer
from streamproc.settings.schema import Settings
from streamproc.topics.decoding import (
    TopicsNotFoundError,
    decode_alert,
    decode_record,
    decode_statistics,
)
from streamproc.topics.names import ApplicationTopics
from streamproc.topics.recent import read_recent_values

LATE_START_ADVICE = (
    "these starts are dated after their container's end, and were ignored; "
    "send `attempt` when an identifier runs again"
)


class SummaryView:
    """The latest records. Each dictionary is keyed by the Kafka record key."""

    is_batch_full = False

    def __init__(self, topics: ApplicationTopics) -> None:
        self.pipeline: PipelineStatistics | None = None
        self.encoded_summaries: dict[bytes, bytes] = {}
        self.summaries: dict[bytes, RuntimeSummary] = {}
        self.statistics: dict[bytes, RuntimeStatistics] = {}
        self.queues: dict[bytes, QueueUsage] = {}
        self.alerts: dict[bytes, Alert] = {}
        self.forgotten_at_ms: dict[str, int] = {}
        """When the summary of each runtime that `forget` removed was deleted."""
        self._topics = topics

    @property
    def late_start_count(self) -> int:
        return sum(statistics.late_start_count for statistics in self.statistics.values())

    @property
    def completed_count(self) -> int:
        return sum(summary.containers.get("COMPLETE", 0) for summary in self.summaries.values())

    @property
    def completions_since_ms(self) -> int | None:
        """From when the daemon has written every finished row to `completions`, if it does."""
        return self.pipeline.completions_since if self.pipeline else None

    def list_firing_alerts(self) -> list[Alert]:
        """Return the firing alerts, newest first."""
        firing = (alert for alert in self.alerts.values() if alert.state == AlertState.FIRING)
        return sorted(firing, key=lambda alert: -alert.fired_at)

    async def start_loading(self, reader: TopicReader) -> None:
        for topic in (self._topics.statistics, self._topics.runtimes):
            self._apply_values(topic, {**await read_recent_values(reader, topic)})

    async def flush_records(self, *, is_loading: bool = False) -> None:
        """Do nothing: `apply_records` buffers no record."""

    def apply_records(self, partition: TopicPartition, records: list[Record]) -> None:
        topic = partition.topic
        if topic == self._topics.runtimes:
            for record in records:
                if record.key and record.value is None:
                    self.forgotten_at_ms[record.key.decode()] = record.timestamp or 0
        self._apply_values(topic, {record.key: record.value for record in records if record.key})

    def _apply_values(self, topic: str, latest_values: dict[bytes, bytes | None]) -> None:
        if topic == self._topics.runtimes:
            _update_entries(self.summaries, latest_values, RuntimeSummary)
            _update_entries(self.encoded_summaries, latest_values, bytes, lambda value, _: value)
        elif topic == self._topics.queues:
            _update_entries(self.queues, latest_values, QueueUsage)
        elif topic == self._topics.alerts:
            _update_entries(self.alerts, latest_values, Alert, lambda value, _: decode_alert(value))
        else:
            if pipeline := latest_values.pop(PIPELINE_KEY, None):
                self.pipeline = decode_statistics(pipeline, PipelineStatistics)
            _update_entries(self.statistics, latest_values, RuntimeStatistics, decode_statistics)


def _update_entries[T](
    entries: dict[bytes, T],
    latest_values: Mapping[bytes, bytes | None],
    record_type: type[T],
    decode_value: Callable[[bytes, type[T]], T | None] = decode_record,
) -> None:
    for key, value in latest_values.items():
        if value is None or (entry := decode_value(value, record_type)) is None:
            entries.pop(key, None)
        else:
            entries[key] = entry


async def read_summary_view(settings: Settings, *, include_queues: bool = False) -> SummaryView:
    """Read the topics once. To report the freshness of other data, call this before reading it."""
    topics = ApplicationTopics(settings.name)
    topic_names = [topics.runtimes, topics.statistics, topics.alerts]
    async with open_topic_reader(
        settings, topic_names + [topics.queues] * include_queues
    ) as reader:
        if reader.missing_topics:
            raise TopicsNotFoundError(settings)
        view = SummaryView(topics)
        await view.start_loading(reader)
        async for result in reader.read_to_end():
            view.apply_records(result.partition, result.read_records())
    return view


def create_summary_materializer(settings: Settings) -> TopicMaterializer[SummaryView]:
    topics = ApplicationTopics(settings.name)
    topic_names = [topics.runtimes, topics.statistics, topics.queues, topics.alerts]
    return TopicMaterializer(settings, topic_names, partial(SummaryView, topics))
