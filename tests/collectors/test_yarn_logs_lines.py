import json
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamproc import ContainerTable
from streamproc.collectors.log_files import BLOCK_BYTES, LogLineBuffer
from streamproc.collectors.yarn_logs.log_state import LogState
from streamproc.collectors.yarn_logs.scanner import LogScanner
from streamproc.collectors.yarn_logs.timestamps import TimestampParser
from tests.support import yarn_log_text as log

FIRST_ID, SECOND_ID = log.format_container_id(1), log.format_container_id(2)
LATER_TIME = "2026-05-04 10:00:09,000"


def scan_events(*texts, timezone="UTC"):
    scanner, log_state, line_buffer = (
        LogScanner("yarn"),
        LogState(TimestampParser(ZoneInfo(timezone))),
        LogLineBuffer(),
    )
    for text in texts:
        scanner.scan_block(
            line_buffer.feed_chunk(text if isinstance(text, bytes) else text.encode()), log_state
        )
    scanner.scan_block(line_buffer.flush_partial_line(), log_state)
    scanner.flush_diagnostics(log_state)
    scanner.flush_all_terminations()
    return scanner.drain_events()


def fold_rows(events):
    table = ContainerTable()
    table.apply_all(events)
    return {row.identifier: row for row in table.rows()}


def fold_single_row(*texts):
    (row,) = fold_rows(scan_events(*texts)).values()
    return row


def test_resource_manager_log_sets_container_attributes():
    row = fold_single_row(log.format_rm_lifecycle(FIRST_ID, label="gpu"))
    assert (row.runtime_name, row.application) == ("yarn", "application_1777000000000_0007")
    assert (row.queue, row.host, row.node_label) == ("root.etl", "node7", "gpu")
    assert (row.memory_mb, row.vcores, row.started_at) == (2048, 2, log.TIME_MS)


@pytest.mark.parametrize(
    ("terminal_state", "cause"),
    [
        ("RELEASED", "stopped"),
        ("EXPIRED", "stopped"),
        ("KILLED", "stopped"),
        ("COMPLETED", "unknown"),
    ],
)
def test_resource_manager_terminal_state_yields_one_event_with_cause(terminal_state, cause):
    events = scan_events(log.format_rm_lifecycle(FIRST_ID, terminal_state))
    assert fold_rows(events)[FIRST_ID].cause == cause
    assert sum(event.state not in ("INIT", "RUNNING") for event in events) == 1


def test_audit_log_alone_yields_row_with_attributes():
    row = fold_single_row(
        log.format_rm_audit(FIRST_ID, "Allocated"),
        log.format_rm_audit(FIRST_ID, "Released", time=LATER_TIME),
    )
    assert (row.cause, row.queue, row.memory_mb) == ("unknown", "root.etl", 2048)


def test_reservation_yields_no_event_until_allocated():
    reserved = log.format_rm_transition(FIRST_ID, "NEW", "RESERVED")
    assert scan_events(reserved, log.format_rm_transition(FIRST_ID, "RESERVED", "KILLED")) == []
    assert (
        fold_single_row(reserved, log.format_rm_transition(FIRST_ID, "RESERVED", "ALLOCATED")).state
        == "INIT"
    )


def test_full_queue_path_takes_precedence_over_short_name():
    accepted = log.format_rm_accepted(FIRST_ID, "root.a.etl")
    assert (
        fold_single_row(accepted, log.format_rm_audit(FIRST_ID, "Allocated", queue="etl")).queue
        == "root.a.etl"
    )


def test_separate_audit_log_preserves_full_queue_path():
    audit = log.format_rm_audit(FIRST_ID, "Allocated", "etl") + log.format_rm_audit(
        FIRST_ID, "Released", "etl", time=LATER_TIME
    )
    main = log.format_rm_accepted(FIRST_ID, "root.a.etl") + log.format_rm_transition(
        FIRST_ID, "ACQUIRED", "RUNNING"
    )
    assert fold_single_row(audit, main).queue == "root.a.etl"


def test_application_move_updates_only_live_containers():
    move = (
        f"App: {log.get_application_id(FIRST_ID)} successfully moved from root.etl to: root.urgent"
    )
    running = log.format_rm_transition(SECOND_ID, "ACQUIRED", "RUNNING")
    rows = fold_rows(
        scan_events(
            log.format_rm_lifecycle(FIRST_ID),
            running,
            log.format_rm_scheduler_line(move, LATER_TIME),
        )
    )
    assert (rows[FIRST_ID].queue, rows[SECOND_ID].queue) == ("root.etl", "root.urgent")
    assert (rows[SECOND_ID].state, rows[SECOND_ID].started_at) == ("RUNNING", log.TIME_MS)


PREEMPTION_MESSAGE = (
    f"Container {FIRST_ID} will be killed to start the execution "
    f"of guaranteed container {SECOND_ID}."
)
LOG_LIMIT_MESSAGE = (
    f"Container [pid=7,containerID={FIRST_ID}] is logging beyond the container single log "
    "directory limit."
)
NODE_MANAGER_TERMINATIONS = {
    "success": (log.format_nm_success(FIRST_ID), "DONE", "succeeded", 0),
    "failure": (log.format_nm_failure(FIRST_ID, 1), "FAILED", "error", 1),
    "external-kill": (log.format_nm_failure(FIRST_ID, 137), "KILLED", "killed", 137),
    "stop": (log.format_nm_kill(FIRST_ID), "KILLED", "stopped", 143),
    "forced-stop": (log.format_nm_kill(FIRST_ID, 137), "KILLED", "stopped", 137),
    "memory": (
        log.format_nm_memory_limit(FIRST_ID) + log.format_nm_kill(FIRST_ID),
        "FAILED",
        "out_of_memory",
        143,
    ),
    "memory-2.x": (
        log.format_nm_memory_limit(FIRST_ID, "beyond virtual memory limits")
        + log.format_nm_kill(FIRST_ID),
        *("FAILED", "out_of_memory", 143),
    ),
    "memory-truncated-log": (
        log.format_nm_memory_limit(FIRST_ID) + log.format_nm_exit(FIRST_ID, 143),
        *("FAILED", "out_of_memory", 143),
    ),
    "preempted": (
        log.format_line("Scheduler", PREEMPTION_MESSAGE) + log.format_nm_kill(FIRST_ID),
        "KILLED",
        "preempted",
        143,
    ),
    "external-sigterm": (log.format_nm_failure(FIRST_ID, 143), "FAILED", "killed", 143),
    "log-limit": (
        log.format_line("Monitor", LOG_LIMIT_MESSAGE, level="WARN") + log.format_nm_kill(FIRST_ID),
        *("FAILED", "error", 143),
    ),
    "cgroups-oom": (
        log.format_line("Handler", f"container {FIRST_ID} killed by elastic cgroups OOM handler.")
        + log.format_nm_failure(FIRST_ID, 137),
        *("FAILED", "out_of_memory", 137),
    ),
    "queuing-limit": (
        log.format_line(
            "Scheduler", f"container {FIRST_ID} will be killed to meet NM queuing limits."
        )
        + log.format_nm_transitions(FIRST_ID, "SCHEDULED", "KILLING", "DONE"),
        *("KILLED", "preempted", None),
    ),
    "stop-after-restart": (
        log.format_nm_transitions(FIRST_ID, "RUNNING", "KILLING", "EXITED_WITH_FAILURE", "DONE"),
        *("KILLED", "stopped", None),
    ),
    "relaunched": (
        log.format_nm_exit(FIRST_ID, 1)
        + log.format_nm_transitions(FIRST_ID, "RUNNING", "RELAUNCHING", "RUNNING")
        + log.format_nm_success(FIRST_ID),
        *("DONE", "succeeded", 0),
    ),
    "never-launched": (
        log.format_nm_transitions(FIRST_ID, "LOCALIZING", "KILLING", "DONE"),
        *("KILLED", "stopped", None),
    ),
    "localization-failed": (
        log.format_nm_transitions(FIRST_ID, "LOCALIZING", "LOCALIZATION_FAILED", "DONE"),
        *("FAILED", "error", None),
    ),
    "last-line-only": (
        log.format_nm_transitions(FIRST_ID, "EXITED_WITH_SUCCESS", "DONE"),
        *("DONE", "succeeded", 0),
    ),
}


@pytest.mark.parametrize("case", NODE_MANAGER_TERMINATIONS)
def test_node_manager_termination_lines_merge_into_one_event(case):
    text, *expected = NODE_MANAGER_TERMINATIONS[case]
    (termination,) = [event for event in scan_events(text) if event.state != "RUNNING"]
    row = fold_rows([termination])[FIRST_ID]
    assert [row.state, row.cause, row.exit_code] == expected


@pytest.mark.parametrize("terminal_state", ["COMPLETED", "RELEASED"])
@pytest.mark.parametrize("case", ["success", "failure", "external-kill", "memory"])
def test_node_manager_outcome_takes_precedence_in_either_order(case, terminal_state):
    text, _, cause, _ = NODE_MANAGER_TERMINATIONS[case]
    logs = [
        log.format_rm_lifecycle(FIRST_ID, terminal_state),
        (log.format_nm_start(FIRST_ID) + text).replace(log.TIME, LATER_TIME),
    ]
    row = fold_single_row(*logs)
    assert row == fold_single_row(*reversed(logs))
    assert (row.cause, row.queue) == (cause, "root.etl")


def test_line_after_termination_corrects_cause():
    assert (
        fold_single_row(log.format_nm_kill(FIRST_ID), log.format_nm_memory_limit(FIRST_ID)).cause
        == "out_of_memory"
    )


def test_termination_without_done_line_is_emitted_on_second_flush():
    scanner = LogScanner("yarn")
    text = log.format_nm_transitions(
        FIRST_ID, "RUNNING", "EXITED_WITH_SUCCESS"
    ) + log.format_nm_memory_limit(SECOND_ID)
    scanner.scan_block(text.encode(), LogState(TimestampParser(None)))
    scanner.flush_overdue_terminations()
    assert scanner.drain_events() == []
    scanner.flush_overdue_terminations()
    assert [(event.identifier, event.state) for event in scanner.drain_events()] == [
        (FIRST_ID, "DONE")
    ]


def test_quoted_log_line_yields_no_event():
    warning = log.format_nm_memory_limit(FIRST_ID).partition(": ")[2]
    quoted = f"Failing this attempt.Diagnostics: [2026-05-04 10:00:00.250]{warning}"
    name = f"{FIRST_ID} Container Transitioned from RUNNING to KILLED"
    summary = log.format_line(
        "ApplicationSummary", f"appId={log.get_application_id(SECOND_ID)},name={name}"
    )
    assert scan_events(quoted, summary) == []


@pytest.mark.parametrize(
    ("layout", "offset_ms"),
    [
        ("2026-05-04 10:00:00,250 INFO  rmcontainer.RMContainerImpl (RM.java:handle(4)) - {}", 0),
        ("2026-05-04 10:00:00,250 INFO a.B (SchedulerEventDispatcher:Event Processor): {}\r", 0),
        ("26/05/04 10:00:00 INFO rmcontainer.RMContainerImpl: {}", -250),
        ("04 May 2026 10:00:00,250 [main] INFO {}", 0),
        ("[INFO ] 2026-05-04T10:00:00.25 {}", 0),
        ("\ufeff2026-05-04T12:00:00.250123+02:00 INFO {}", 0),
        ("2026-05-04 05:00:00,250 -0500 INFO {}", 0),
        ("May  4 10:00:01 rm1 yarn[77]: 2026-05-04 10:00:00,250 INFO {}", 0),
        ('{{"time":"2026-05-04T10:00:00.250Z","level":"INFO","message":"{}"}}', 0),
    ],
)
def test_timestamp_is_parsed_in_each_log_layout(layout, offset_ms):
    (event,) = scan_events(
        layout.format(f"{FIRST_ID} Container Transitioned from ACQUIRED to RUNNING")
    )
    assert (event.state, event.timestamp) == ("RUNNING", log.TIME_MS + offset_ms)


def test_repeated_daylight_saving_hour_is_resolved_from_previous_line():
    times = [f"2026-10-25 {time}:00,000" for time in ("01:50", "02:30", "02:10", "02:40", "03:10")]
    log_lines = [log.format_rm_transition(FIRST_ID, "ACQUIRED", "RUNNING", time) for time in times]
    events = scan_events(*log_lines, timezone="Europe/Berlin")
    minutes = [(event.timestamp - events[0].timestamp) / 60_000 for event in events]
    assert minutes == [0, 40, 80, 110, 140]


@pytest.mark.parametrize("time", ["10:00:00,250", "2026-13-45 10:00:00", "0001-01-01 00:00:00"])
def test_line_without_valid_date_is_returned_as_undated(time):
    line = log.format_rm_transition(FIRST_ID, "ACQUIRED", "RUNNING", time).encode()
    result = LogScanner("yarn").scan_block(line, LogState(TimestampParser(None)))
    assert result.undated_lines == [line.rstrip()]


def test_oversized_line_and_invalid_utf8_are_skipped():
    line_buffer = LogLineBuffer()
    for _ in range(4):
        line_buffer.feed_chunk(b"x" * BLOCK_BYTES)
    assert len(line_buffer.flush_partial_line()) == BLOCK_BYTES
    assert (
        fold_single_row(b"\xff\xc0" * BLOCK_BYTES, "\n", log.format_nm_success(FIRST_ID)).cause
        == "succeeded"
    )


@pytest.mark.parametrize(("prefix_length", "event_count"), [(1023, 1), (1024, 1), (1025, 0)])
def test_prefix_limit_is_independent_of_offset_in_block(prefix_length, event_count):
    line = (
        f"{log.TIME:<{prefix_length}}{FIRST_ID} Container Transitioned from ACQUIRED to RUNNING\n"
    )
    assert len(scan_events(line)) == len(scan_events("\n" + line)) == event_count


COMPLETE_LOG = (
    log.format_rm_lifecycle(FIRST_ID)
    + log.format_nm_start(FIRST_ID)
    + log.format_nm_memory_limit(FIRST_ID)
    + log.format_nm_kill(FIRST_ID)
    + log.format_rm_master_failure(FIRST_ID, "first line\nsecond line")
    + log.format_rm_summary(FIRST_ID, "nightly")
)


@given(st.lists(st.integers(0, len(COMPLETE_LOG))))
def test_events_are_independent_of_chunk_boundaries(split_offsets):
    boundaries = [0, *sorted(split_offsets), len(COMPLETE_LOG)]
    chunks = [COMPLETE_LOG[start:end] for start, end in pairwise(boundaries)]
    assert scan_events(*chunks) == scan_events(COMPLETE_LOG)


def test_scheduler_preemption_takes_precedence_over_stop():
    message = f"AM container preempted, current appAttemptId=a, containerId={FIRST_ID}, resource=<>"
    row = fold_single_row(
        log.format_nm_kill(FIRST_ID),
        log.format_line("RMAppAttemptMetrics", message, LATER_TIME),
        log.format_rm_transition(FIRST_ID, "RUNNING", "KILLED", LATER_TIME),
    )
    assert (row.cause, row.reason) == ("preempted", "PreemptedByScheduler")


@pytest.mark.parametrize(
    ("resource", "gpus"),
    [
        ("<memory:2048, max memory:12288, vCores:2, max vCores:4>", None),
        (r"\u003cmemory:2048, vCores:2\u003e", None),
        ("<memory:2048, vCores:2, yarn.io/fpga: 1, yarn.io/gpu: 4>", 4),
    ],
)
@pytest.mark.parametrize(
    "line", [log.format_rm_assigned(FIRST_ID), log.format_rm_audit(FIRST_ID, "Allocated")]
)
def test_each_resource_format_gives_sizes(line, resource, gpus):
    row = fold_single_row(line.replace("<memory:2048, vCores:2>", resource))
    assert (row.memory_mb, row.vcores, row.gpus) == (2048, 2, gpus)
    assert (row.host, row.queue) in (("node7", None), (None, "root.etl"))


def test_docker_json_lines_give_same_events_as_plain_lines():
    lines = [
        json.dumps({"log": line, "stream": "stderr"}, separators=(",", ":")).replace("<", r"\u003c")
        for line in COMPLETE_LOG.splitlines(keepends=True)
    ]
    assert scan_events("\n".join(lines)) == scan_events(COMPLETE_LOG)


def test_text_after_message_is_ignored():
    text = log.format_rm_lifecycle(FIRST_ID) + log.format_nm_failure(FIRST_ID, 3)
    assert scan_events(text.replace("\n", " | Impl.java:480\n")) == scan_events(text)


def test_master_failure_keeps_application_output_with_timestamps():
    output = "2026-05-04 10:00:00,100 ERROR Job: no input\n26/05/04 10:00:00 INFO Job: exiting"
    row = fold_single_row(
        log.format_rm_master_failure(FIRST_ID, output), log.format_nm_start(FIRST_ID)
    )
    assert (row.cause, row.exit_code) == ("error", 1)
    assert row.diagnostics.startswith("AM Container for appattempt_")
    assert row.diagnostics.endswith(output)


@pytest.mark.parametrize("is_summary_first", [False, True])
def test_summary_adds_labels_without_changing_outcome(is_summary_first):
    texts = [
        log.format_rm_lifecycle(FIRST_ID, "RELEASED"),
        log.format_rm_summary(FIRST_ID, r"etl\, daily", tags=r"a\,b", time=LATER_TIME),
    ]
    row = fold_single_row(*(reversed(texts) if is_summary_first else texts))
    assert (row.user, row.labels) == ("etl", {"name": "etl, daily", "tags": "a,b"})
    assert (row.cause, row.finished_at, row.updated_at) == ("stopped", log.TIME_MS, log.TIME_MS)


@pytest.mark.parametrize(
    "message",
    [
        f"Sending NMToken for nodeId : node3:8041 for container : {FIRST_ID}",
        f"Storing attempt: MasterContainer: Container: [ContainerId: {FIRST_ID}, Version: 0, "
        "NodeId: node3:8041, NodeHttpAddress: node3:8042]",
    ],
)
def test_host_is_found_without_assignment_line(message):
    allocation = log.format_rm_transition(FIRST_ID, "NEW", "ALLOCATED")
    assert fold_single_row(allocation, log.format_line("RM", message)).host == "node3"


def test_node_manager_host_applies_unless_resource_manager_names_one():
    node_log = log.format_line("Updater", "Node ID assigned is : node3:8041") + log.format_nm_start(
        FIRST_ID, "2026-05-04 10:00:01,000"
    )
    manager_log = log.format_rm_assigned(FIRST_ID) + log.format_rm_transition(
        FIRST_ID, "ACQUIRED", "RUNNING", "2026-05-04 10:00:02,000"
    )
    node_log += log.format_nm_success(FIRST_ID, LATER_TIME)
    assert fold_single_row(node_log).host == "node3"
    assert fold_single_row(manager_log, node_log).host == "node7"
