"""Writes test records to the output topics of a real broker, and runs the server on them."""

import contextlib
import os
import queue
import shutil

import anyio.from_thread
import httpx
import msgspec
import pytest

from streamproc.common.clock import get_current_time_ms
from streamproc.kafka.admin import open_admin
from streamproc.kafka.producer import open_producer
from streamproc.kafka.records import ProducerBatch, TopicPartition
from streamproc.model.enums import Cause, ContainerState, State
from streamproc.model.queue import build_queue_key
from streamproc.model.row import ContainerRow, build_row_key
from streamproc.model.statistics import (
    FORMAT_VERSION,
    PIPELINE_KEY,
    RUN_TIME_BOUNDS_MS,
    RUNTIME_KEY_PREFIX,
    START_DELAY_BOUNDS_MS,
    Histogram,
    PipelineStatistics,
    RuntimeStatistics,
    ShardStatus,
)
from streamproc.model.summary import RuntimeSummary
from streamproc.operations.topic_deletion import delete_existing_topics
from streamproc.server.app import run_server
from streamproc.settings.serve import ServeSettings
from streamproc.topics.names import ApplicationTopics
from tests.support.daemon import DEFAULT_TIMEOUT_SECONDS, wait_until


def require_executable(*names):
    """Return the path of the first of `names` on PATH. If there is none, skip (in CI, fail)."""
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not on PATH")


def make_row(identifier, cause=None, timestamp_ms=None, runtime_name="yarn", **fields):
    """Return a COMPLETE row with `cause`, or a RUNNING row if `cause` is None."""
    timestamp_ms = timestamp_ms or get_current_time_ms()
    states = (ContainerState.RUNNING, State.RUNNING)
    if cause:
        states = ContainerState.COMPLETE, State.DONE if cause == "succeeded" else State.FAILED
        fields |= {"cause": Cause(cause), "finished_at": timestamp_ms}
    return ContainerRow(
        identifier,
        runtime_name,
        *states,
        timestamp_ms - 2000,
        timestamp_ms,
        started_at=timestamp_ms - 1000,
        **fields,
    )


def encode_row_key(row):
    return build_row_key(row.runtime_name, row.identifier, row.attempt)


def make_runtime_records(
    name, running_count=0, sequence=1, first_seen_at=0, corrected=None, **termination_counts
):
    """Return a summary and its statistics for the runtime `name`.

    `termination_counts` and `corrected` map a cause to a count.
    """
    corrected = corrected or {}
    causes = {
        cause.value: termination_counts.get(cause, 0) - corrected.get(cause, 0) for cause in Cause
    }
    complete_count = sum(causes.values())
    summary = RuntimeSummary(
        runtime_name=name,
        sequence=sequence,
        containers={"NEW": 0, "RUNNING": running_count, "COMPLETE": complete_count},
        suspended=0,
        memory_mb=1024 * running_count,
        vcores=running_count,
        causes=causes,
    )
    statistics = RuntimeStatistics(
        version=FORMAT_VERSION,
        runtime_name=name,
        sequence=sequence,
        termination_counts=termination_counts,
        correction_counts=corrected,
        start_delay=Histogram(
            [complete_count] + [0] * len(START_DELAY_BOUNDS_MS), 50.0 * complete_count
        ),
        run_time=Histogram([0] * len(RUN_TIME_BOUNDS_MS) + [complete_count], 1e8 * complete_count),
        ignored_event_count=0,
        late_start_count=0,
        last_event_at=get_current_time_ms(),
        first_seen_at=first_seen_at,
    )
    return summary, statistics


def make_pipeline_statistics(timestamp_ms, **changes):
    shards = [ShardStatus(0, timestamp_ms, timestamp_ms, 0, 0)]
    record = PipelineStatistics(
        FORMAT_VERSION, timestamp_ms, timestamp_ms, 0, shards, {}, 0, 0, 0, 0
    )
    return msgspec.structs.replace(record, **changes)


class OutputTopics:
    """The topics of a single-shard application. Kafka I/O runs on a background event loop."""

    def __init__(self, settings):
        self.settings = settings
        self.topics = ApplicationTopics(settings.name)
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        self._portal = self._stack.enter_context(anyio.from_thread.start_blocking_portal())
        return self

    def __exit__(self, *_):
        self._stack.close()

    def call_async(self, function, *arguments):
        return self._portal.call(function, *arguments)

    def publish_records(
        self,
        rows=(),
        deleted_rows=(),
        runtimes=(),
        queues=(),
        alerts=(),
        timestamp_ms=None,
        completions=None,
        **pipeline_fields,
    ):
        """Write the records and pipeline statistics with `pipeline_fields`, at `timestamp_ms`.

        `completions` has rows, and the names of forgotten runtimes.
        """
        timestamp_ms = timestamp_ms or get_current_time_ms()
        records = {}
        if completions is not None:
            pipeline_fields.setdefault("completions_since", 0)
            records[self.topics.completions] = [
                (build_row_key(r, ""), None) if isinstance(r, str) else (encode_row_key(r), r)
                for r in completions
            ]
        records |= {
            self.topics.containers: [(encode_row_key(r), r) for r in rows]
            + [(encode_row_key(r), None) for r in deleted_rows],
            self.topics.runtimes: [(s.runtime_name.encode(), s) for s, _ in runtimes],
            self.topics.statistics: [
                *((RUNTIME_KEY_PREFIX + s.runtime_name.encode(), s) for _, s in runtimes),
                (PIPELINE_KEY, make_pipeline_statistics(timestamp_ms, **pipeline_fields)),
            ],
            self.topics.queues: [
                (build_queue_key(q.runtime_name, q.queue, q.node_label), q) for q in queues
            ],
            self.topics.alerts: [(alert.identity.encode(), alert) for alert in alerts],
        }
        self.call_async(self._write_records, records, timestamp_ms)

    def delete_completions(self):
        """Delete every record of `<name>.completions`, as its retention would."""

        async def delete_records():
            async with open_admin(self.settings) as admin:
                (topic,) = (await admin.describe_topics([self.topics.completions])).values()
                for partition, offset in (await admin.fetch_end_offsets(topic.partitions)).items():
                    await admin.delete_records(partition, offset)

        self.call_async(delete_records)

    def delete_topics(self):
        async def delete_all_topics():
            async with open_admin(self.settings) as admin:
                await delete_existing_topics(self.settings, admin, self.topics.names)

        self.call_async(delete_all_topics)

    @contextlib.contextmanager
    def run_server(self, wait_for_ready=True, **options):
        """Run the server with the ServeSettings `options`, and yield an HTTP client for it."""
        serve_settings = ServeSettings(**{"listen": "127.0.0.1:0", **options})
        settings = msgspec.structs.replace(self.settings, serve=serve_settings)
        urls = queue.SimpleQueue()
        server = self._portal.start_task_soon(run_server, settings, urls.put)
        try:
            url = urls.get(timeout=DEFAULT_TIMEOUT_SECONDS)
            with httpx.Client(
                base_url=url, trust_env=False, timeout=DEFAULT_TIMEOUT_SECONDS
            ) as client:
                wait_until(
                    lambda: not wait_for_ready or client.get("/readyz").is_success,
                    description="/readyz",
                )
                yield client
        finally:
            server.cancel()

    async def _write_records(self, records, timestamp_ms):
        async with open_producer(self.settings) as producer:
            await producer.admin.ensure_topics(
                s for s in self.topics.build_specs(1) if s.name in records
            )
            await producer.send_batches(
                ProducerBatch(
                    TopicPartition(topic, 0),
                    [key for key, _ in pairs],
                    [value and msgspec.json.encode(value) for _, value in pairs],
                    timestamp_ms,
                )
                for topic, pairs in records.items()
            )
