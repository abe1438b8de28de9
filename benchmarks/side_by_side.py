"""Compares streamproc with its peers on the same input: python -m benchmarks.side_by_side --help"""

import dataclasses
import json
import statistics
import time
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import click
import msgspec
from confluent_kafka import TopicPartition
from msgspec.structs import astuple

from benchmarks import peers
from benchmarks.draining import (
    NO_COMPLETIONS_FLAGS,
    POLL_INTERVAL_SECONDS,
    DrainResult,
    check_totals,
    open_drained_application,
    sample_progress,
)
from benchmarks.harness import create_temporary_application, open_broker, print_report, run_process
from benchmarks.workloads import (
    SHARED_DATA_DIRECTORY,
    SyntheticWorkload,
    TraceWorkload,
    Workload,
    iter_batches,
    load_input_topic,
)
from streamproc import ContainerRow, ContainerTable
from streamproc.common.event_loop import run_async
from streamproc.kafka.topic_reader import read_latest_values
from streamproc.query.public_row import hide_internal_fields
from streamproc.settings.schema import Settings
from tests.support import librdkafka

COMMIT_INTERVAL_MS = 600
"""The commit interval that streamproc uses while it has a backlog."""
PARTITION_COUNT = 4
_decode_row = msgspec.json.Decoder(ContainerRow).decode


def _hash_row(row: ContainerRow) -> int:
    return hash(astuple(hide_internal_fields(row)))


class ExpectedRows:
    """The rows that `replay` produces. A system must retain all but the expired ones."""

    def __init__(self, workload: Iterable) -> None:
        self._table = ContainerTable()
        self._workload = workload
        self._row_hashes: set[int] = set()
        self._retained_count = 0

    def __iter__(self):
        """Yield the workload's events, and fold them to compute the expected rows."""
        for batch in iter_batches(self._workload):
            yield from batch
            self._table.apply_validated_events(list(batch))
        self._row_hashes = set(map(_hash_row, self._table.rows()))
        finished_count = sum(summary.containers["COMPLETE"] for summary in self._table.summaries())
        self._retained_count = len(self._row_hashes) - max(
            0, finished_count - Settings().max_finished
        )
        self._table = ContainerTable()

    def check_rows(self, system: str, settings: Settings) -> None:
        topics = f"{settings.name}-containers-changelog", f"{settings.name}.containers"
        rows = run_async(read_latest_values, settings, topics[0]) or run_async(
            read_latest_values, settings, topics[1]
        )
        mismatch_count = sum(
            _hash_row(_decode_row(row)) not in self._row_hashes for row in rows.values()
        )
        if mismatch_count or len(rows) != self._retained_count:
            raise RuntimeError(
                f"{system} has {len(rows):,} rows, expected {self._retained_count:,}; "
                f"{mismatch_count:,} rows have unexpected values"
            )


def run_peer(
    peer: str,
    input_settings: Settings,
    workload: Workload,
    heap_mb: int,
    expected_rows: ExpectedRows | None,
) -> DrainResult:
    bootstrap, (topic,) = ",".join(input_settings.bootstrap), input_settings.input
    partitions = [TopicPartition(topic, index) for index in range(PARTITION_COUNT)]
    with (
        create_temporary_application(input_settings) as settings,
        closing(librdkafka.create_consumer(settings, {"group.id": settings.name})) as group,
    ):

        def poll_committed_count() -> int:
            time.sleep(POLL_INTERVAL_SECONDS)
            return sum(max(0, partition.offset) for partition in group.committed(partitions, 60))

        command = peers.PEERS[peer].build_command(
            bootstrap, topic, settings.name, COMMIT_INTERVAL_MS, settings.max_finished, heap_mb
        )
        with run_process(command) as process:
            result = sample_progress(process, workload.event_count, poll_committed_count)
            # Not timed: some peers expire rows on a timer, and the DSL's totals lag its rows.
            previous_totals, totals = None, peers.read_totals(bootstrap, settings.name)
            while totals != previous_totals:
                time.sleep(3)
                previous_totals, totals = totals, peers.read_totals(bootstrap, settings.name)
        check_totals(peer, totals, workload)
        if expected_rows:
            expected_rows.check_rows(peer, settings)
    return result


def run_round(
    bootstrap: str, workload: Workload, systems: list[str], heap_mb: int, check_rows: bool
) -> dict[str, DrainResult]:
    expected_rows = ExpectedRows(workload) if check_rows else None
    results_by_system = {}
    with create_temporary_application(bootstrap) as input_settings:
        load_input_topic(input_settings, expected_rows or workload, partition_count=PARTITION_COUNT)
        with open_drained_application(input_settings, workload, *NO_COMPLETIONS_FLAGS) as (
            results_by_system["streamproc"],
            settings,
        ):
            if expected_rows:
                expected_rows.check_rows("streamproc", settings)
        for system in systems:
            peer, _, heap = system.partition("@")
            result = run_peer(peer, input_settings, workload, int(heap or heap_mb), expected_rows)
            if len(result.steady_samples) >= 2:
                results_by_system[system] = result
            else:
                print(f"{system} made too few commits for a rate; raise --events or --repeats")
    return results_by_system


def compute_medians(rounds: list[dict[str, DrainResult]]) -> dict[str, dict[str, float]]:
    """Return each system's median measurements. Ratios are computed within each round."""
    metrics = {
        "events/s": lambda result, _: result.events_per_second,
        "events per CPU-second": lambda result, _: result.events_per_cpu_second,
        "peak memory, MB": lambda result, _: result.peak_rss_mb,
        "streamproc's ratio, wall time": lambda result, streamproc_result: (
            streamproc_result.events_per_second / result.events_per_second
        ),
        "streamproc's ratio, CPU": lambda result, streamproc_result: (
            streamproc_result.events_per_cpu_second / result.events_per_cpu_second
        ),
    }
    return {
        system: {
            name: statistics.median(
                get_value(results_by_system[system], results_by_system["streamproc"])
                for results_by_system in rounds
            )
            for name, get_value in metrics.items()
        }
        for system in rounds[0]
        if all(system in results_by_system for results_by_system in rounds)
    }


@click.command()
@click.argument("systems", nargs=-1)
@click.option("--rounds", "round_count", default=3, show_default=True)
@click.option(
    "--events",
    "event_count",
    default=6_000_000,
    show_default=True,
    help="Number of generated events; 0 skips that workload.",
)
@click.option(
    "--repeats",
    "repeat_count",
    default=10,
    show_default=True,
    help="Repetitions of the Google trace; 0 skips that workload.",
)
@click.option(
    "--seed",
    default=101,
    show_default=True,
    help="Seed of the first round. Each later round adds 1.",
)
@click.option(
    "--heap-mb",
    default=3072,
    show_default=True,
    help="JVM heap size. PEER@MB overrides it for one peer.",
)
@click.option(
    "--save", "output_path", type=click.Path(path_type=Path), help="Write the medians as JSON."
)
def main(systems, round_count, event_count, repeat_count, seed, heap_mb, output_path) -> None:
    """Compare streamproc with SYSTEMS, by default all peers.

    Rows are verified in the first round, and totals in every round.
    """
    workloads_by_name = {}
    if event_count:
        generated = SyntheticWorkload(event_count)
        workloads_by_name["Generated"] = [
            dataclasses.replace(generated, seed=seed + index) for index in range(round_count)
        ]
    if repeat_count and SHARED_DATA_DIRECTORY.is_dir():
        workloads_by_name["Google trace"] = [TraceWorkload(repeat_count)] * round_count
    elif repeat_count:
        print("Skipping the Google trace: ../shared/data does not exist.")
    results = {}
    with open_broker() as bootstrap:
        for name, workloads in workloads_by_name.items():
            round_results = [
                run_round(bootstrap, workload, list(systems or peers.PEERS), heap_mb, index == 0)
                for index, workload in enumerate(workloads)
            ]
            title = f"{name}, {workloads[0].event_count:,} events"
            results[title] = compute_medians(round_results)
            commit_interval_seconds = max(
                results_by_system["streamproc"].commit_interval_p99_seconds
                for results_by_system in round_results
            )
            results[title]["streamproc"]["commit interval, highest p99, s"] = (
                commit_interval_seconds
            )
            for system, measurements in results[title].items():
                print_report(f"{title}: {system}", measurements)
    if output_path:
        output_path.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
