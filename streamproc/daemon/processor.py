"""Deserializes and folds a shard's records, and collects the next commit's output. No I/O."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from streamproc.common.clock import get_current_time_ms
from streamproc.common.errors import InvalidEventError
from streamproc.daemon.dead_letters import UNKNOWN_LOCATION, DeadLetterBuffer
from streamproc.daemon.health import WorkerCounters
from streamproc.daemon.row_output import RowOutput
from streamproc.ingest.input_records import SchemasByKey, deserialize_input, get_schema_header
from streamproc.kafka.batch_encoder import BatchEncoder, EncodedRecords
from streamproc.kafka.records import ProducerBatch, Record, TopicPartition
from streamproc.model.validated_event import Event
from streamproc.serde import EventDeserializer, RejectionReason
from streamproc.settings.schema import Settings
from streamproc.state.checkpoint import (
    ShardCheckpoint,
    decode_value,
    encode_changes,
    encode_repartitioned_events,
)
from streamproc.state.row_lookup import UnappliedEvents
from streamproc.state.store import RetentionPolicy, ShardStateStore
from streamproc.topics.names import ApplicationTopics
from streamproc.topics.record_time import get_record_time_ms


@dataclass(slots=True)
class CommitBatch:
    """The records of one transaction: a snapshot, which later processing does not modify."""

    rows: list[EncodedRecords]
    """For `containers`, and for `completions` unless that is disabled."""
    repartitioned_records: list[ProducerBatch]
    dead_letters: ProducerBatch
    totals: dict[bytes, bytes | None]
    checkpoint: ShardCheckpoint


def compute_shard_retention(settings: Settings, shard: int, shard_count: int) -> RetentionPolicy:
    """Return the part of the application's retention limits that applies to `shard`."""
    quotient, remainder = divmod(settings.max_finished, shard_count)
    return RetentionPolicy(
        max_age_ms=settings.retention.ms,
        max_finished=quotient + 1 if shard < remainder else quotient,
        max_expired=-(-settings.max_expired // shard_count),
        stuck_after_ms=settings.alerts.stuck_after.ms,
        window_ms=settings.alerts.window.ms,
    )


class ShardProcessor:
    def __init__(
        self,
        settings: Settings,
        shard: int,
        store: ShardStateStore,
        retention: RetentionPolicy,
        checkpoint: ShardCheckpoint,
        create_row_encoder: Callable[[], BatchEncoder],
        max_dead_letter_bytes: int,
        counters: WorkerCounters,
    ) -> None:
        self._topics = ApplicationTopics(settings.name)
        self._first_input_topic = settings.input[0]
        self._deserializer = EventDeserializer(settings.timezone)
        self._shard = shard
        self._store = store
        self._output = RowOutput(create_row_encoder)
        self._early_rows_ms = 0
        """The timestamp of the rows that are encoded ahead of the next commit, if there are any."""
        self._writes_completions = bool(settings.completions_retention)
        self._retention = retention
        self._checkpoint = checkpoint
        self._counters = counters
        self._dead_letters = DeadLetterBuffer(max_dead_letter_bytes)
        self._values_by_target_shard: dict[int, list[bytes]] = defaultdict(list)

    def process_input_records(
        self, source: TopicPartition, records: list[Record], schemas: SchemasByKey
    ) -> None:
        decoded = deserialize_input(
            self._deserializer, records, schemas, lambda index: get_record_time_ms(records[index])
        )
        unapplied = self._apply_events(decoded.events)
        for index, error in decoded.collect_errors(unapplied.rejected):
            self._reject_record(source, records[index], error)
        for shard, events in unapplied.events_by_target_shard.items():
            self._values_by_target_shard[shard] += encode_repartitioned_events(events)
            self._checkpoint.repartitioned_event_count += len(events)
            self._counters.repartitioned_event_count += len(events)
        self._counters.event_count += len(records)

    def process_repartitioned_records(self, records: list[Record]) -> None:
        events: list[Event] = []
        for record in records:
            events += decode_value("rerouted", record.value or b"")
        for event, error in self._apply_events(events).rejected:
            # Only the shard that repartitioned the event had the original record.
            self._count_dead_letter(error)
            self._dead_letters.add_record(
                error,
                TopicPartition(self._first_input_topic, UNKNOWN_LOCATION),
                UNKNOWN_LOCATION,
                get_current_time_ms(),
                event.identifier.encode(),
                msgspec.json.encode(event),
            )

    def flush_changes(self, now_ms: int) -> CommitBatch:
        """Return the output since the previous flush, and clear the buffers."""
        now_ms = max(now_ms, self._early_rows_ms)  # The clock may have stepped back.
        self._checkpoint.early_rows_written_at, self._early_rows_ms = self._early_rows_ms, 0
        changes = self._store.flush_changes(now_ms, self._retention, self._output)
        row_batches, completion_batches = self._output.finish_batches()
        rows = [EncodedRecords(TopicPartition(self._topics.containers, self._shard), row_batches)]
        if self._writes_completions:
            partition = TopicPartition(self._topics.completions, self._shard)
            rows.append(EncodedRecords(partition, completion_batches))
        self._checkpoint.written_at = now_ms
        self._checkpoint.row_count = len(self._store)
        self._checkpoint.min_row_timestamp = self._store.find_min_row_timestamp(now_ms)
        dead_letters, values_by_target_shard = self._dead_letters, self._values_by_target_shard
        self._dead_letters = DeadLetterBuffer(dead_letters.max_record_bytes)
        self._values_by_target_shard = defaultdict(list)
        sender_key = b"%d" % self._shard  # A backup selects the records by their sender.
        return CommitBatch(
            rows=rows,
            repartitioned_records=[
                ProducerBatch(
                    TopicPartition(self._topics.repartition, shard),
                    [sender_key] * len(values),
                    values,
                )
                for shard, values in values_by_target_shard.items()
            ],
            dead_letters=dead_letters.to_producer_batch(self._topics.dead_letters),
            totals=encode_changes(changes),
            checkpoint=msgspec.convert(msgspec.to_builtins(self._checkpoint), ShardCheckpoint),
        )

    def _apply_events(self, events: list[Event]) -> UnappliedEvents:
        unapplied = self._store.apply_events(events)
        # A commit's rows are dated after the previous commit, from where seeding would resume.
        timestamp_ms = self._early_rows_ms or get_current_time_ms()
        if timestamp_ms > self._checkpoint.written_at and self._store.flush_full_pages(
            timestamp_ms, self._output
        ):
            self._early_rows_ms = timestamp_ms
        return unapplied

    def _reject_record(
        self, source: TopicPartition, record: Record, error: InvalidEventError
    ) -> None:
        if error.reason == RejectionReason.NULL_VALUE:
            self._checkpoint.null_value_count += 1
            self._counters.null_value_count += 1
            return
        self._count_dead_letter(error)
        self._dead_letters.add_record(
            error,
            source,
            record.offset,
            get_record_time_ms(record),
            record.key,
            record.value or b"",
            get_schema_header(record),
        )

    def _count_dead_letter(self, error: InvalidEventError) -> None:
        for counts in (self._checkpoint.dead_letter_counts, self._counters.dead_letter_counts):
            counts[error.reason] = counts.get(error.reason, 0) + 1
