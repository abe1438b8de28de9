"""State commands, with a stale instance, another application's topic or a compacted checkpoint."""

from types import SimpleNamespace

import anyio
import anyio.to_thread
import pytest
from msgspec.structs import replace

from streamproc.common.errors import InvalidStateError, StreamprocError
from streamproc.common.event_loop import run_async
from streamproc.daemon.health import TaskHealth
from streamproc.daemon.shard import run_shard
from streamproc.daemon.summarizer import run_summarizer
from streamproc.daemon.worker import Worker
from streamproc.fold.row_page import PAGE_ROW_COUNT
from streamproc.kafka.admin import Admin
from streamproc.kafka.topic_spec import TopicSpec
from streamproc.operations.reshard import reshard_application
from streamproc.operations.snapshot import writer
from streamproc.operations.snapshot.capture import _CheckpointLog, _StateReader, capture_snapshot
from streamproc.operations.snapshot.contents import ignore_progress
from streamproc.operations.verify import verify_table
from streamproc.state.checkpoint import CHECKPOINT_KEY, ShardCheckpoint, encode_value
from streamproc.topics.metadata import read_metadata
from streamproc.topics.names import ApplicationTopics
from streamproc.topics.validation import find_spec_violations
from tests.support import librdkafka
from tests.support.daemon import DaemonProcess
from tests.support.operations import call_admin, produce_records, run_daemon
from tests.support.snapshots import run_command, run_until_killed
from tests.support.streams import generate_out_of_order_events

ROW_COUNT = 100


def fold_events(settings, *flags):
    produce_records(settings, generate_out_of_order_events(1, ROW_COUNT))
    with run_daemon(settings, *flags):
        pass


def assert_table_matches_input(settings):
    report = run_async(verify_table, settings)
    assert (report.differences, report.equal_count) == ([], ROW_COUNT)


def assert_tasks_are_rejected(settings, metadata, message):
    """Run the tasks of an instance that read `metadata`, and whose monitors have not yet polled."""

    async def run_task(function, *arguments):
        context = Worker(settings, metadata)._context
        stop = anyio.Event()
        stop.set()
        await function(context, *arguments, TaskHealth(), stop)

    for arguments in ((run_summarizer,), (run_shard, 1)):
        with pytest.raises(InvalidStateError, match=message):
            run_async(run_task, *arguments)


def test_stale_instance_cannot_write_during_or_after_a_reshard(settings, monkeypatch):
    fold_events(settings)
    metadata = run_async(read_metadata, settings)
    ensure_topics, containers = Admin.ensure_topics, f"{settings.name}.containers"

    async def auto_create_then_ensure_topics(admin, specs):
        specs = list(specs)
        if any(spec.name == containers for spec in specs):
            await ensure_topics(admin, [TopicSpec(containers, 3, {})])
        return await ensure_topics(admin, specs)

    with monkeypatch.context() as patch:
        patch.setattr(Admin, "ensure_topics", auto_create_then_ensure_topics)
        with pytest.raises(StreamprocError, match="may have auto-created it"):
            run_async(reshard_application, settings, 3, ignore_progress)
    assert_tasks_are_rejected(settings, metadata, "`streamproc reshard` is in progress")
    monkeypatch.setattr(writer, "_ROW_BYTES_PER_SEND", 1)
    run_command(settings, "reshard", 3)
    assert_tasks_are_rejected(settings, metadata, "now has 3 shards")
    assert_table_matches_input(settings)


@pytest.mark.slow
def test_state_commands_leave_an_unmanaged_completions_topic_unchanged(settings, tmp_path):
    path, restored = tmp_path / "state.backup", replace(settings, name=f"{settings.name}-restored")
    topics = [f"{name}.completions" for name in (settings.name, restored.name)]
    for topic in topics:
        librdkafka.create_topic(settings, topic, 2)
        produce_records(settings, [b"order"], topic)
    fold_events(settings, "--completions-retention", "0s")
    run_command(settings, "backup", path)
    run_command(settings, "forget", "--runtime-pattern", "*", "--yes")
    run_command(settings, "reshard", 3)
    assert run_until_killed(restored, 3, "restore", path)
    run_command(restored, "restore", path)
    assert_table_matches_input(restored)
    for topic in topics:
        assert call_admin(settings, "describe_topics", [topic])[topic].partition_count == 2
        assert [record.value() for record in librdkafka.read_topic(settings, topic)] == [b"order"]


def test_cut_includes_the_rows_of_a_commit_whose_checkpoint_was_compacted():
    log = _CheckpointLog()
    log.add_records(
        [
            SimpleNamespace(key=CHECKPOINT_KEY, value=encode_value(checkpoint))
            for checkpoint in (
                ShardCheckpoint(time, early_rows_written_at=time - 7) for time in (20, 30, 40)
            )
        ]
    )
    log.apply_commits(max_time_ms=35)
    rows = [
        SimpleNamespace(timestamp=time, timestamp_type=0)
        for time in (3, 10, 13, 20, 23, 30, 33, 40)
    ]
    assert list(map(log.is_row_committed, rows)) == [True] * 6 + [False] * 2
    with pytest.raises(InvalidStateError, match="LogAppendTime"):
        log.is_row_committed(SimpleNamespace(timestamp=20, timestamp_type=1))


def test_cut_includes_the_rows_that_were_encoded_ahead_of_their_commit(settings, monkeypatch):
    events = [{"identifier": f"c{n}", "state": "DONE"} for n in range(8 * PAGE_ROW_COUNT)]
    read_cut = _StateReader.read_cut

    async def fold_events_and_read_cut(reader):
        await anyio.to_thread.run_sync(produce_records, settings, events)
        await anyio.to_thread.run_sync(librdkafka.wait_until_folded, settings)
        return await read_cut(reader)

    async def count_captured_rows():
        async with capture_snapshot(settings, 1) as snapshot:
            return snapshot.header.row_count, snapshot.row_count_errors

    monkeypatch.setattr(_StateReader, "read_cut", fold_events_and_read_cut)
    with DaemonProcess(settings, "--shards", "1", "--commit-interval", "1s"):
        assert run_async(count_captured_rows) == (len(events), [])


def test_row_topic_with_broker_timestamps_is_rejected(settings):
    topics = ApplicationTopics(settings.name)
    (spec,) = [spec for spec in topics.build_specs(1) if spec.name == topics.containers]
    librdkafka.create_topic(
        settings, spec.name, 1, spec.config | {"message.timestamp.type": "LogAppendTime"}
    )
    topic = call_admin(settings, "describe_topics", [spec.name])[spec.name]
    config = call_admin(settings, "describe_configs", [spec.name])[spec.name]
    (message,) = find_spec_violations(topics, spec, topic, config)
    assert "message.timestamp.type=LogAppendTime" in message
