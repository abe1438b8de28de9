"""Fuzzes the YARN log readers."""

from zoneinfo import ZoneInfo

import msgspec

from streamproc.collectors.log_files import LogLineBuffer
from streamproc.collectors.yarn_logs.log_state import LogState
from streamproc.collectors.yarn_logs.scanner import LogScanner
from streamproc.collectors.yarn_logs.timestamps import TimestampParser
from streamproc.model.attributes import MAX_TEXT_BYTES, TEXT_ATTRIBUTE_NAMES
from tests.support import yarn_log_text as log

TIMEZONE = ZoneInfo("Europe/Berlin")
CONTAINER_ID = log.format_container_id()
MOVE_MESSAGE = (
    f"App: {log.get_application_id(CONTAINER_ID)} successfully moved from root.a to: root.b"
)
SEEDS = [
    log.format_rm_accepted(CONTAINER_ID, "root.etl")
    + log.format_rm_lifecycle(CONTAINER_ID, "RELEASED", label="gpu"),
    log.format_rm_transition(CONTAINER_ID, "ACQUIRED", "RUNNING")
    + log.format_rm_scheduler_line(MOVE_MESSAGE),
    log.format_nm_start(CONTAINER_ID)
    + log.format_nm_memory_limit(CONTAINER_ID)
    + log.format_nm_kill(CONTAINER_ID),
    log.format_rm_lifecycle(CONTAINER_ID)
    + log.format_rm_master_failure(CONTAINER_ID, "Error: no main class")
    + log.format_rm_summary(CONTAINER_ID, "nightly", tags="a"),
    log.format_nm_failure(CONTAINER_ID, 1, time="26/10/25 02:30:00"),
    log.format_nm_success(CONTAINER_ID, time="2026-05-04T10:00:00.123456+05:30"),
    log.format_nm_exit(CONTAINER_ID, 137, time="04 May 2026 10:00:00,250")
    + log.format_nm_start(CONTAINER_ID),
]


def scan_events(content, chunk_size):
    scanner, line_buffer = LogScanner("yarn"), LogLineBuffer()
    log_state = LogState(TimestampParser(TIMEZONE))
    for start in range(0, len(content), chunk_size):
        scanner.scan_block(line_buffer.feed_chunk(content[start : start + chunk_size]), log_state)
    scanner.scan_block(line_buffer.flush_partial_line(), log_state)
    scanner.flush_diagnostics(log_state)
    scanner.flush_all_terminations()
    return scanner.drain_events()


def check_input(content):
    """Assert that the events of `content` are valid, and do not depend on the chunk size."""
    events = scan_events(content, len(content) + 1)
    assert events == scan_events(content, 97)
    msgspec.json.encode(events)
    for event in events:
        assert 10**11 <= event.timestamp < 10**14
        assert -(2**31) <= (event.exit_code or 0) < 2**31
        for name in ("identifier", *TEXT_ATTRIBUTE_NAMES):
            text = getattr(event, name)
            assert text is None or 0 < len(text.encode()) <= MAX_TEXT_BYTES


def generate_seeds():
    return map(str.encode, SEEDS)
