"""Measures how fast a system consumes a preloaded topic, from its committed input offsets."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import psutil
from confluent_kafka import OFFSET_BEGINNING, TopicPartition

from benchmarks.harness import (
    compute_percentile,
    create_temporary_application,
    get_cpu_seconds,
    get_peak_rss_mb,
    get_process_tree,
    run_process,
)
from benchmarks.workloads import Workload
from streamproc.settings.schema import Settings
from streamproc.state.checkpoint import CHECKPOINT_KEY, ShardCheckpoint, decode_value
from tests.support import librdkafka
from tests.support.daemon import CLI_COMMAND, build_kafka_flags, wait_until

WARM_UP_FRACTION = 0.25
"""The fraction of the input that is excluded from every system's rates, to let a JVM warm up."""
POLL_INTERVAL_SECONDS = 0.05
NO_COMPLETIONS_FLAGS = "--completions-retention", "0s"
"""The peers write no topic of completions."""
_STALL_TIMEOUT_SECONDS = 120


class Sample(NamedTuple):
    event_count: int
    wall_seconds: float
    cpu_seconds: float


@dataclass
class DrainResult:
    samples: list[Sample]
    """One sample for each advance of the committed offsets."""
    peak_rss_mb: float
    commit_interval_p99_seconds: float = 0.0
    total_cpu_seconds: float = 0.0
    """From startup until every event was folded, including the repartitioned events."""

    @property
    def events_per_second(self) -> float:
        first, *_, last = self.steady_samples
        return (last.event_count - first.event_count) / (last.wall_seconds - first.wall_seconds)

    @property
    def events_per_cpu_second(self) -> float:
        first, *_, last = self.steady_samples
        return (last.event_count - first.event_count) / (last.cpu_seconds - first.cpu_seconds)

    @property
    def steady_samples(self) -> list[Sample]:
        """The samples after the warm-up, excluding the final commit. A rate needs two of them.

        Only the final commit leaves no uncommitted work, so including it would inflate the rates.
        """
        total_count = self.samples[-1].event_count
        return [
            sample
            for sample in self.samples
            if WARM_UP_FRACTION * total_count <= sample.event_count < total_count
        ]


def sample_progress(
    process: psutil.Popen, event_count: int, poll_committed_count: Callable[[], int]
) -> DrainResult:
    """Sample until `event_count` events are committed.

    `poll_committed_count` may block for POLL_INTERVAL_SECONDS.
    """
    samples = [Sample(0, time.perf_counter(), 0)]
    while samples[-1].event_count < event_count:
        if (committed_count := poll_committed_count()) > samples[-1].event_count:
            samples.append(
                Sample(
                    committed_count, time.perf_counter(), get_cpu_seconds(get_process_tree(process))
                )
            )
        if (
            process.poll() is not None
            or time.perf_counter() - samples[-1].wall_seconds > _STALL_TIMEOUT_SECONDS
        ):
            raise RuntimeError(
                f"the process exited or stalled after {samples[-1].event_count:,} events"
            )
    return DrainResult(samples[1:], get_peak_rss_mb(get_process_tree(process)))


def build_daemon_command(settings: Settings, *flags: str) -> list[str]:
    default_flags = "--listen", "127.0.0.1:0", "--log-level", "warning"
    return [*CLI_COMMAND, "run", *build_kafka_flags(settings), *default_flags, *flags]


class _CheckpointReader:
    def __init__(self, settings: Settings) -> None:
        topic, admin = f"{settings.name}.checkpoints", librdkafka.create_admin_client(settings)
        shards = wait_until(lambda: admin.list_topics(timeout=60).topics.get(topic)).partitions
        self._consumer = librdkafka.create_consumer(settings, {"enable.partition.eof": False})
        self._consumer.assign([TopicPartition(topic, shard, OFFSET_BEGINNING) for shard in shards])
        self.history: dict[int, list[ShardCheckpoint]] = defaultdict(list)

    def poll_committed_count(self) -> int:
        for record in self._consumer.consume(100_000, POLL_INTERVAL_SECONDS):
            if record.key() == CHECKPOINT_KEY:
                self.history[record.partition()].append(decode_value("position", record.value()))
        inputs = [
            input_offsets
            for checkpoints in self.history.values()
            for input_offsets in checkpoints[-1].inputs.values()
        ]
        return sum(sum(input_offsets.offsets.values()) for input_offsets in inputs)

    def is_repartitioning_complete(self) -> bool:
        return all(
            self.history[target][-1].repartition_offset >= offset
            for checkpoints in self.history.values()
            for target, offset in checkpoints[-1].repartition_end_offsets.items()
        )

    def compute_commit_intervals(self) -> list[float]:
        """Return the seconds between each shard's commits, while the shard had a backlog."""
        pairs = (pair for checkpoints in self.history.values() for pair in pairwise(checkpoints))
        return [
            (current.written_at - previous.written_at) / 1000
            for previous, current in pairs
            if previous.lag
        ]

    def close(self) -> None:
        self._consumer.close()


@contextmanager
def open_drained_application(
    input_settings: Settings, workload: Workload, *flags: str
) -> Iterator[tuple[DrainResult, Settings]]:
    """Run the daemon with `flags` until it has folded the input of `input_settings`.

    Yields after the daemon has stopped, and before its topics are deleted.
    """
    with create_temporary_application(input_settings) as settings:
        with (
            run_process(build_daemon_command(settings, *flags)) as process,
            closing(_CheckpointReader(settings)) as checkpoints,
        ):
            result = sample_progress(
                process, workload.event_count, checkpoints.poll_committed_count
            )
            while not checkpoints.is_repartitioning_complete():
                checkpoints.poll_committed_count()
            result.total_cpu_seconds = get_cpu_seconds(get_process_tree(process))
            result.commit_interval_p99_seconds = compute_percentile(
                checkpoints.compute_commit_intervals(), 99
            )
            result.peak_rss_mb = get_peak_rss_mb(get_process_tree(process))
        check_totals("streamproc", librdkafka.read_latest_values(settings, "runtimes"), workload)
        yield result, settings


def measure_drain(input_settings: Settings, workload: Workload, *flags: str) -> DrainResult:
    with open_drained_application(input_settings, workload, *flags) as (result, _):
        return result


def check_totals(system: str, totals: dict[str, dict], workload: Workload) -> None:
    causes = {runtime: +Counter(total["causes"]) for runtime, total in totals.items()}
    if causes != workload.expected_causes:
        raise RuntimeError(f"{system} counted {causes}, expected {dict(workload.expected_causes)}")
