"""Measures the CLI commands and the Python API on a small and a large input."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from benchmarks.harness import create_temporary_application, measure_seconds, print_report
from benchmarks.workloads import SyntheticWorkload, write_event_file
from streamproc import ContainerTable, EventProducer, ResourceStatusEvent
from streamproc.common.event_loop import run_async
from streamproc.settings.schema import Settings
from tests.support import librdkafka
from tests.support.daemon import CLI_COMMAND, DaemonProcess, build_kafka_flags

_KAFKA_COMMANDS = (
    "status",
    "queues",
    "alerts",
    "containers",
    "containers --json",
    "report",
    "dead-letters",
    "dead-letters --resend",
    "check",
    "verify",
    "close --older-than 1s --yes",
    "forget --runtime yarn-0 --yes",
)


def _measure_command_seconds(*command: object, round_count: int = 1) -> float:
    def run_command() -> None:
        result = subprocess.run(
            list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        # `check` is expected to fail, because the input contains invalid records.
        if result.returncode and "check" not in command:
            raise RuntimeError(result.stderr.decode())

    return statistics.median(measure_seconds(run_command) for _ in range(round_count))


def _write_scheduler_file(output_directory: Path, queue_count: int) -> Path:
    names = [f"q{index}" for index in range(queue_count)]
    lines = [f"queues={','.join(names)}", *(f"{name}.capacity=1w" for name in names)]
    path = output_directory / "scheduler.properties"
    path.write_text("".join(f"yarn.scheduler.capacity.root.{line}\n" for line in lines))
    return path


def _write_docker_events(output_directory: Path, container_count: int) -> Path:
    path = output_directory / "docker-events.jsonl"
    with path.open("wb") as file:
        for index in range(container_count):
            actor = {"ID": f"{index:064x}", "Attributes": {"name": f"job{index}", "exitCode": "0"}}
            for step, action in enumerate(("create", "start", "die", "destroy")):
                time_ns = (1_800_000_000 + index + step) * 10**9
                event = {"Type": "container", "Action": action, "Actor": actor, "timeNano": time_ns}
                file.write(msgspec.json.encode(event) + b"\n")
    return path


def _measure_seconds_until_output(*arguments: str) -> float:
    """Return the time until a server prints its address, and then stop it."""
    start_time = time.perf_counter()
    with subprocess.Popen(
        [*CLI_COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        has_address = any(b"127.0.0.1" in line for line in process.stdout)
        seconds = time.perf_counter() - start_time
        process.terminate()
        process.communicate()
    if not has_address:
        raise RuntimeError(f"{arguments[0]} exited with {process.returncode}")
    return seconds


async def _send_events(settings: Settings, events: list[ResourceStatusEvent]) -> None:
    async with EventProducer.from_settings(settings) as producer:
        for event in events:
            await producer.send(event)


def measure_startup() -> dict[str, float]:
    commands_by_label = {
        "python alone": [sys.executable, "-c", "pass"],
        "import streamproc": [sys.executable, "-c", "import streamproc"],
        "streamproc --help": [*CLI_COMMAND, "--help"],
        "explain": [*CLI_COMMAND, "explain", "--exit-code", 137],
    }
    return {
        "local-kafka, until ready, s": _measure_seconds_until_output("local-kafka", "--port", "0"),
        "demo, until ready, s": _measure_seconds_until_output("demo", "--free-ports"),
    } | {
        f"{label}, ms": 1000 * _measure_command_seconds(*command, round_count=9)
        for label, command in commands_by_label.items()
    }


def measure_offline_commands(
    event_file: Path, events: list[ResourceStatusEvent]
) -> dict[str, float]:
    queue_count = max(10, len(events) // 400)
    cluster_flags = "--memory-mb", 10**7, "--vcores", 10**4
    docker_file = _write_docker_events(event_file.parent, len(events) // 12)
    return {
        f"collect docker --file, {len(events) // 12:,} containers, s": _measure_command_seconds(
            *CLI_COMMAND, "collect", "docker", "--file", docker_file, "--stdout"
        ),
        "replay, events/s": len(events)
        / _measure_command_seconds(*CLI_COMMAND, "replay", event_file, round_count=3),
        "replay --rows --json, s": _measure_command_seconds(
            *CLI_COMMAND, "replay", event_file, "--rows", "--json"
        ),
        "ContainerTable.apply_all, events/s": len(events)
        / measure_seconds(lambda: ContainerTable().apply_all(events)),
        f"capacity of {queue_count:,} queues, s": _measure_command_seconds(
            *CLI_COMMAND,
            "capacity",
            _write_scheduler_file(event_file.parent, queue_count),
            *cluster_flags,
        ),
    }


def measure_kafka_commands(
    bootstrap: str, event_file: Path, events: list[ResourceStatusEvent]
) -> dict[str, float]:
    with create_temporary_application(bootstrap) as settings:
        send_seconds = measure_seconds(lambda: run_async(_send_events, settings, events))
    measurements = {"EventProducer.send, events/s": len(events) / send_seconds}
    with create_temporary_application(bootstrap) as settings:
        flags = build_kafka_flags(settings)
        measurements["emit, events/s"] = len(events) / _measure_command_seconds(
            *CLI_COMMAND, "emit", event_file, *flags
        )
        live_events = [
            {"identifier": f"live-{index}", "state": "NEW"} for index in range(len(events) // 100)
        ]
        librdkafka.produce_events(settings, [*live_events, *[b"not an event"] * len(live_events)])
        with DaemonProcess(settings) as daemon:
            librdkafka.wait_until_folded(settings)
            for path in ("/healthz", "/readyz", "/metrics"):
                median_seconds = statistics.median(
                    measure_seconds(lambda path=path: daemon.http_get(path)) for _ in range(9)
                )
                measurements[f"run: GET {path}, ms"] = 1000 * median_seconds
            for command in _KAFKA_COMMANDS:
                measurements[f"{command}, s"] = _measure_command_seconds(
                    *CLI_COMMAND, *command.split(), *flags
                )
        measurements["reset --yes, s"] = _measure_command_seconds(
            *CLI_COMMAND, "reset", "--yes", *flags
        )
    return measurements


def main(bootstrap: str, *event_counts: int) -> None:
    print_report("Start-up", measure_startup())
    for event_count in event_counts or (3000, 2_100_000):
        with tempfile.TemporaryDirectory() as output_directory:
            workload = SyntheticWorkload(
                event_count, live_container_count=event_count // 40, seed=3
            )
            event_file = write_event_file(Path(output_directory, "events.jsonl"), workload)
            events = msgspec.json.Decoder(ResourceStatusEvent).decode_lines(event_file.read_bytes())
            measurements = measure_offline_commands(event_file, events) | measure_kafka_commands(
                bootstrap, event_file, events
            )
        print_report(
            f"{event_count:,} events; a command's time is from start to exit", measurements
        )
