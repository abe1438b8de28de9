"""Measures query latency on a large table with a long history."""

import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import batched, count, islice

import httpx
import msgspec
import psutil
from msgspec.structs import replace

from benchmarks.harness import (
    create_temporary_application,
    get_cpu_seconds,
    get_peak_rss_mb,
    measure_seconds,
    print_report,
)
from streamproc.common.clock import get_current_time_ms
from streamproc.local.broker import HOST, find_free_port
from streamproc.model.enums import CapacityConfigType
from streamproc.model.queue import QueueUsage
from streamproc.model.row import ContainerRow
from streamproc.settings.schema import Settings
from streamproc.topics.names import ApplicationTopics
from tests.support.daemon import CLI_COMMAND, build_kafka_flags
from tests.support.librdkafka import create_producer
from tests.support.outputs import OutputTopics, encode_row_key, make_row, make_runtime_records

RUNTIMES = ("yarn", "yarn-ml", "kubernetes")
EXTRA_RUNTIME_COUNT = 5000
DAY_MS = 86_400_000
PUBLISH_BATCH_SIZE = 20_000
REQUEST_ROUND_COUNT = 20
CONCURRENT_SEARCH_COUNT = 6
FOLLOW_RATE = 10_000
FOLLOW_SECONDS = 15
COMMITS_PER_SECOND = 10
CAUSE_WEIGHTS = {"succeeded": 70, "stopped": 15, None: 5, "error": 6, "out_of_memory": 4}

# {} is a number that differs in each round.
QUERIES = (
    "runtimes?order=size",
    "status",
    "queues",
    "alerts",
    "labels",
    "containers",
    "containers?host=node{}.example",
    "containers?runtime=yarn&state=RUNNING&queue=root.team3",
    "containers?cause=failure&since=1h",
    "containers?search=_01_0001{}",
    "containers?search=Task.java:1{}",
    "container?runtime=yarn&identifier=container_e17_1700000000000_0000_01_000000",
    "failures?by=host",
    "failures?by=application",
    "failures?by=pattern",
    "groups?by=host,queue",
    "containers?sort=host",
    "containers?host=node{}.example&format=csv",
    "activity?since=24h",
    "usage?since=24h&by=queue",
    "usage-series?since=24h&by=queue",
)
COMMANDS = (
    "status",
    "containers",
    "containers --host node7.example",
    "containers --search OutOfMemoryError",
)


def generate_rows(row_count: int) -> Iterator[ContainerRow]:
    """Yield rows of which 10% failed, each with unique diagnostics of nearly the maximum length."""
    rng, start_time_ms = random.Random(1), get_current_time_ms() - DAY_MS
    for index in range(row_count):
        application = f"1700000000000_{index // 200:04}"
        identifier = f"container_e17_{application}_01_{index % 200:06}"
        (cause,) = rng.choices(list(CAUSE_WEIGHTS), list(CAUSE_WEIGHTS.values()))
        row_fields = {
            "timestamp_ms": start_time_ms + index * DAY_MS // row_count,
            "runtime_name": RUNTIMES[index // 200 % len(RUNTIMES)],
            "application": f"application_{application}",
            "queue": f"root.team{index // 200 % 10}.jobs",
            "host": f"node{rng.randrange(500)}.example",
            "memory_mb": 2048,
            "vcores": 1,
        }
        # Compaction has not yet removed the earlier version of the latest rows.
        if cause and index > row_count * 0.7:
            yield make_row(identifier, **row_fields)
        yield make_row(
            identifier,
            cause,
            diagnostics=generate_diagnostics(identifier, cause, rng),
            **row_fields,
        )


def generate_diagnostics(identifier: str, cause: str | None, rng: random.Random) -> str | None:
    if cause == "stopped":
        return f"Container {identifier} killed by the ApplicationMaster. Exit code is 143"
    if cause in ("error", "out_of_memory"):
        exception_name = "IllegalStateException" if cause == "error" else "OutOfMemoryError"
        lines = (
            f"\tat org.example.stage{index}.Task.run(Task.java:{rng.randrange(999)})"
            for index in range(38)
        )
        return "\n".join([f"{identifier} exited with java.lang.{exception_name}", *lines])
    return None


def populate_topics(outputs: OutputTopics, row_count: int, summary_count: int) -> None:
    for batch in batched(generate_rows(row_count), PUBLISH_BATCH_SIZE, strict=False):
        outputs.publish_records(rows=batch, timestamp_ms=get_current_time_ms() - DAY_MS)
    for indexes in batched(range(summary_count), PUBLISH_BATCH_SIZE, strict=False):
        history = [
            make_runtime_records(RUNTIMES[index % 3], index % 500, index // 3 + 1, succeeded=index)
            for index in indexes
        ]
        outputs.publish_records(
            runtimes=history,
            timestamp_ms=get_current_time_ms() - DAY_MS + indexes[0] * DAY_MS // summary_count,
        )
    outputs.publish_records(
        runtimes=[
            make_runtime_records(name, 500, summary_count, succeeded=summary_count)
            for name in RUNTIMES
        ]
    )


def add_extra_runtimes(outputs: OutputTopics) -> None:
    """Publish enough runtimes for /metrics to reach its series limit."""
    runtime_names = [f"extra-{index}" for index in range(EXTRA_RUNTIME_COUNT)]
    usage_fields = {
        "capacity_config_type": CapacityConfigType.NONE,
        "containers": 1,
        "memory_mb": 1,
        "vcores": 1,
    }
    outputs.publish_records(
        runtimes=[
            make_runtime_records(name, 1, first_seen_at=1, error=1) for name in runtime_names
        ],
        queues=[
            QueueUsage(runtime_name=name, queue="default", **usage_fields) for name in runtime_names
        ],
    )


def measure_server(settings: Settings, outputs: OutputTopics, row_count: int) -> dict[str, float]:
    address = f"{HOST}:{find_free_port()}"
    command = [*CLI_COMMAND, "serve", "--listen", address, *build_kafka_flags(settings)]
    with (
        subprocess.Popen(command, env=os.environ | {"STREAMPROC_LOG_LEVEL": "warning"}) as server,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as client,
    ):
        try:
            process, start_time = psutil.Process(server.pid), time.perf_counter()
            while not is_ready(client):
                if server.poll() is not None:
                    raise RuntimeError(f"serve exited with {server.returncode}")
                time.sleep(0.1)
            measurements = {"serve: loading, s": time.perf_counter() - start_time}
            for path in ("/", "/static/main.js", "/healthz", "/readyz", "/metrics"):
                measurements[f"{path}: p95, ms"] = measure_p95_ms(client, path)
            measurements |= measure_api_queries(client, QUERIES)
            measurements[f"{CONCURRENT_SEARCH_COUNT} different searches at once: ms per search"] = (
                measure_concurrent_searches_ms(client)
            )
            with publish_continuously(settings, row_count):
                cpu_seconds = get_cpu_seconds([process])
                time.sleep(FOLLOW_SECONDS)
                measurements[f"serve: following {FOLLOW_RATE:,} changes/s, cores (target 0.33)"] = (
                    get_cpu_seconds([process]) - cpu_seconds
                ) / FOLLOW_SECONDS
                queries = ("containers", "failures?by=host", "containers?search=_01_0001{}")
                measurements |= measure_api_queries(client, queries, ", while following")
            add_extra_runtimes(outputs)
            time.sleep(2)
            measurements["/metrics, with 5,000 runtimes: p95, ms"] = measure_p95_ms(
                client, "/metrics"
            )
            return measurements | {"serve: peak memory, MB": get_peak_rss_mb([process])}
        finally:
            server.terminate()


def measure_api_queries(
    client: httpx.Client, queries: Iterable[str], note: str = ""
) -> dict[str, float]:
    measurements = {}
    for query in queries:
        target_ms = 400 if "search=" in query else 100
        label = f"/api/{query.format('N')[:60]}{note}: p95, ms (target {target_ms})"
        measurements[label] = measure_p95_ms(client, f"/api/{query}")
    return measurements


def measure_concurrent_searches_ms(client: httpx.Client) -> float:
    def request_search(index: int) -> None:
        client.get(f"/api/containers?search=Task.java:2{index}").raise_for_status()

    with ThreadPoolExecutor(CONCURRENT_SEARCH_COUNT) as pool:
        seconds = measure_seconds(
            lambda: list(pool.map(request_search, range(CONCURRENT_SEARCH_COUNT)))
        )
    return 1000 * seconds / CONCURRENT_SEARCH_COUNT


def measure_p95_ms(client: httpx.Client, path: str) -> float:
    def measure_request(index: int) -> float:
        return measure_seconds(lambda: client.get(path.format(index + 10)).raise_for_status())

    durations = list(map(measure_request, range(REQUEST_ROUND_COUNT)))
    return 1000 * statistics.quantiles(durations, n=20, method="inclusive")[-1]


def is_ready(client: httpx.Client) -> bool:
    try:
        return client.get("/readyz").is_success
    except httpx.ConnectError:
        return False


def measure_command(
    command: str, arguments: list[str], round_count: int = 1, note: str = ""
) -> dict[str, float]:
    """Return the median time and the peak memory of `streamproc COMMAND ARGUMENTS`."""
    durations, peak_mb = [], 0.0
    for _ in range(round_count):
        start_time = time.perf_counter()
        with psutil.Popen(
            [*CLI_COMMAND, *command.split(), *arguments], stdout=subprocess.DEVNULL
        ) as process:
            # A child's ru_maxrss would include the memory of this process before the exec.
            while process.poll() is None:
                with suppress(OSError, IndexError):
                    peak_mb = max(peak_mb, get_peak_rss_mb([process]))
                time.sleep(0.01)
        if process.returncode:
            raise RuntimeError(f"{command} exited with {process.returncode}")
        durations.append(time.perf_counter() - start_time)
    return {
        f"{command}{note}: median, s": statistics.median(durations),
        f"{command}{note}: peak memory, MB": peak_mb,
    }


def measure_commands(settings: Settings) -> dict[str, float]:
    label = "commands of --help and status that import DuckDB (target 0)"
    measurements: dict[str, float] = {label: count_duckdb_imports(settings)}
    for command in COMMANDS:
        measurements |= measure_command(command, build_kafka_flags(settings))
    return measurements


def count_duckdb_imports(settings: Settings) -> int:
    """Return how many of `--help` and `status` import DuckDB."""
    import_logs = (
        subprocess.run(
            [*CLI_COMMAND, *arguments],
            env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
            capture_output=True,
            check=True,
        ).stderr
        for arguments in (["--help"], ["status", *build_kafka_flags(settings)])
    )
    return sum(b"duckdb" in import_log for import_log in import_logs)


def measure_large_diagnostics(bootstrap: str, row_count: int) -> dict[str, float]:
    """Measure `containers` on rows that all have 2 KiB of distinct diagnostics."""
    template = generate_diagnostics("{}", "error", random.Random(1)) or ""
    rows = (
        make_row(f"c{index}", "error", diagnostics=template.replace("{}", str(index)))
        for index in range(row_count)
    )
    with create_temporary_application(bootstrap) as settings, OutputTopics(settings) as outputs:
        for batch in batched(rows, PUBLISH_BATCH_SIZE // 4, strict=False):
            outputs.publish_records(rows=batch)
        note = f" on {row_count:,} rows with 2 KiB of diagnostics (target 500 MB)"
        return measure_command("containers", build_kafka_flags(settings), note=note)


@contextmanager
def publish_continuously(settings: Settings, row_count: int) -> Iterator[None]:
    """Change FOLLOW_RATE rows a second, from a process that does not delay this one's requests."""
    process = multiprocessing.get_context("spawn").Process(
        target=publish_changes, args=(settings, row_count)
    )
    process.start()
    try:
        time.sleep(3)
        yield
        if not process.is_alive():
            raise RuntimeError("the publishing process failed")
    finally:
        process.terminate()
        process.join()


def publish_changes(settings: Settings, row_count: int) -> None:
    """Start and finish new containers, and expire as many of the oldest rows."""
    container_count = FOLLOW_RATE // 2 // COMMITS_PER_SECOND
    rows = generate_rows(100 * row_count)
    old_rows = (row for row in generate_rows(row_count) if row.cause)
    running_rows: list[ContainerRow] = []
    producer, topic = create_producer(settings), ApplicationTopics(settings.name).containers
    start_time = time.perf_counter()
    for commit_index in count(1):
        now_ms = get_current_time_ms()
        finished_rows = [
            replace(
                row,
                identifier=running.identifier,
                runtime_name=running.runtime_name,
                updated_at=now_ms,
            )
            for running, row in zip(running_rows, (row for row in rows if row.cause), strict=False)
        ]
        running_rows = [
            make_row(f"container_e18_{commit_index}_{index}") for index in range(container_count)
        ]
        for row in (*running_rows, *finished_rows):
            producer.produce(topic, msgspec.json.encode(row), encode_row_key(row), 0)
        for row in islice(old_rows, container_count):
            producer.produce(topic, None, encode_row_key(row), 0)
        producer.flush()
        time.sleep(max(0, start_time + commit_index / COMMITS_PER_SECOND - time.perf_counter()))


def measure_queries(bootstrap: str, row_count: int, summary_count: int) -> dict[str, float]:
    with create_temporary_application(bootstrap) as settings, OutputTopics(settings) as outputs:
        populate_topics(outputs, row_count, summary_count)
        measurements = measure_commands(settings) | measure_server(settings, outputs, row_count)
    return measurements | measure_large_diagnostics(bootstrap, row_count // 2)


def main(bootstrap: str, *row_counts: int) -> None:
    for row_count in row_counts or (1_000_000,):
        print_report(
            f"Queries on {row_count:,} rows", measure_queries(bootstrap, row_count, row_count // 10)
        )


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
