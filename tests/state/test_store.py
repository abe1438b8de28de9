from collections import Counter

import pytest

from streamproc.fold.buckets import ACTIVITY_RETENTION_MS, MAX_BACKLOG_AGE_MS, FailureSample
from streamproc.fold.limits import CardinalityLimits
from streamproc.fold.row_page import PAGE_ROW_COUNT
from streamproc.fold.totals import NewContainer
from streamproc.state.checkpoint import encode_records
from streamproc.state.restore import CheckpointMismatchError
from streamproc.state.store import RetentionPolicy
from tests.support.store_driver import StoreTestDriver, build_event
from tests.support.streams import START_MS


def test_container_lifecycle_gives_the_documented_row():
    driver = StoreTestDriver()
    attributes = {"queue": "root.etl", "host": "node7", "memoryMb": 2048, "vcores": 1.0}
    driver.commit([build_event("INIT", 1000, runtimeName="Yarn", **attributes)])
    driver.commit([build_event("RUNNING", 2000, runtimeName="yarn", exitCode=0, diagnostics="x")])
    output = driver.commit([build_event("COMPLETE", 60_000, runtimeName="YARN", exitCode=-104)])
    assert output.keys == [b"yarn/c1"]
    assert output.values == [
        b'{"identifier":"c1","runtimeName":"yarn","containerState":"COMPLETE","state":"FAILED",'
        b'"createdAt":1700000001000,"updatedAt":1700000060000,"describedAt":1700000001000,'
        b'"queue":"root.etl","host":"node7","memoryMb":2048,"vcores":1,"startedAt":1700000002000,'
        b'"finishedAt":1700000060000,"cause":"out_of_memory","exitCode":-104}'
    ]


def test_flush_writes_one_record_per_row():
    events = [build_event("INIT"), build_event("RUNNING", 1), build_event("SUSPEND", 2)]
    assert StoreTestDriver().commit(events).keys == [b"default/c1"]


def test_row_key_percent_encodes_the_runtime():
    event = build_event("INIT", identifier="x/y z", runtimeName="a/b é;1")
    assert StoreTestDriver().commit([event]).keys == [b"a%2Fb%20%C3%A9%3B1/x/y z"]


def test_duplicate_event_for_a_finished_row_writes_no_record():
    driver = StoreTestDriver()
    driver.commit([build_event("RUNNING"), build_event("DONE", 5)])
    assert driver.commit([build_event("DONE", 5), build_event("RUNNING")]).keys == []


def test_completions_hold_each_finish_and_each_correction_once():
    driver = StoreTestDriver()
    events = [build_event("RUNNING"), build_event("COMPLETE", 5), build_event("FAILED", 6)]
    counts = [len(driver.commit([event]).completions) for event in events * 2]
    assert counts == [0, 1, 1, 0, 0, 0]


def test_correction_moves_the_total_and_no_counter_decreases():
    driver = StoreTestDriver()
    driver.commit([build_event("COMPLETE", host="node1")])
    driver.commit([build_event("FAILED", 9, exitCode=-104)])
    snapshot = driver.read_snapshot()
    assert snapshot.totals["default"].termination_counts == {"unknown": 1, "out_of_memory": 1}
    assert snapshot.totals["default"].correction_counts == {"unknown": 1}
    bucket = snapshot.termination_buckets["default", START_MS]
    assert bucket.causes == {"unknown": 0, "out_of_memory": 1}
    assert bucket.terminations_by_host == {"node1": 1}
    assert bucket.samples == [FailureSample("c1", "out_of_memory", "node1")]


def test_totals_count_durations_and_late_starts():
    driver = StoreTestDriver()
    driver.commit([build_event("INIT"), build_event("RUNNING", 500), build_event("DONE", 20_500)])
    driver.commit([build_event("RUNNING", 30_000)])
    totals = driver.read_snapshot().totals["default"]
    assert (totals.start_delay.counts.index(1), totals.start_delay.sum_ms) == (1, 500)
    assert (totals.run_time.counts.index(1), totals.run_time.sum_ms) == (2, 20_000)
    assert totals.late_start_count == 1


def test_buckets_skip_old_terminations_date_future_ones_now_and_expire():
    driver = StoreTestDriver()
    offsets = {"old": -2 * MAX_BACKLOG_AGE_MS, "now": 0, "future": 10**9}
    driver.commit([build_event("FAILED", offset, name) for name, offset in offsets.items()])
    buckets = driver.read_snapshot().termination_buckets
    assert {key: bucket.causes for key, bucket in buckets.items()} == {
        ("default", START_MS): {"error": 2}
    }
    driver.restore_store()
    driver.now_ms += 2 * ACTIVITY_RETENTION_MS
    driver.commit()
    assert driver.read_snapshot().termination_buckets == {}


def test_checkpoint_records_stay_below_the_record_size_limit():
    driver = StoreTestDriver()
    prefix = "é" * 250
    driver.commit(
        [build_event("FAILED", 0, f"{prefix}{n}", host=f"{prefix}{n}") for n in range(5000)]
        + [build_event("INIT", 0, f"new{prefix}{n}") for n in range(5000)]
    )
    assert max(len(value or b"") for value in driver.checkpoints.values()) < 900_000


def test_oldest_new_rows_are_found_without_further_events():
    driver = StoreTestDriver()
    driver.commit([build_event("INIT", -5, "first")])
    driver.commit([build_event("INIT", -9, "older"), build_event("RUNNING", 6, "first")])
    driver.now_ms += 5000
    driver.commit()
    oldest_new = driver.read_snapshot().totals["default"].oldest_new
    assert oldest_new == [NewContainer(START_MS - 9, "older")]


def test_new_row_from_a_fast_clock_is_dated_at_its_arrival():
    driver = StoreTestDriver()
    driver.commit([build_event("INIT", 70_000, attempt=3)])
    assert driver.read_snapshot().totals["default"].oldest_new == [NewContainer(START_MS, "c1", 3)]


def test_event_with_an_invalid_or_excess_runtime_is_rejected_and_changes_nothing():
    driver = StoreTestDriver(limits=CardinalityLimits(max_runtimes=2))
    driver.commit([build_event("INIT"), build_event("INIT", runtimeName="second")])
    before = driver.read_rows(), driver.read_summaries()
    events = [build_event("INIT", runtimeName=name) for name in ("third", "x" * 129)]
    rejected = driver.apply_events(events).rejected
    driver.commit()
    assert [(error.reason, error.detail.split(":")[0]) for _, error in rejected] == [
        ("too_many_runtimes", "runtimeName"),
        ("invalid_field", "runtimeName"),
    ]
    assert (driver.read_rows(), driver.read_summaries()) == before


def test_queue_limit_drops_the_queue_but_applies_the_rest_of_the_event():
    driver = StoreTestDriver(limits=CardinalityLimits(max_queues=1))
    driver.commit([build_event("INIT", 0, name, queue="root.a") for name in ("c0", "c1")])
    events = [
        build_event("INIT", identifier="c2", queue="root.b", memoryMb=2),
        build_event("RUNNING", 1, queue="root.b", host="node1", memoryMb=1),
    ]
    rejected = driver.apply_events(events).rejected
    driver.commit()
    assert [(error.reason, error.detail.split(":")[0]) for _, error in rejected] == [
        ("too_many_queues", "queue")
    ] * 2
    rows = [(row["state"], row.get("queue")) for row in driver.read_rows().values()]
    assert rows == [("INIT", "root.a"), ("RUNNING", "root.a"), ("INIT", None)]
    assert driver.read_summaries()["default"]["memoryMb"] == 3


def test_only_container_of_a_queue_can_move_at_the_queue_limit():
    driver = StoreTestDriver(limits=CardinalityLimits(max_queues=1))
    driver.commit([build_event("INIT", queue="root.a")])
    driver.commit([build_event("RUNNING", 1, queue="root.b")])
    assert list(driver.read_snapshot().usage) == [("default", ("root.b", None))]


def test_terminal_event_keeps_its_queue_at_the_queue_limit():
    driver = StoreTestDriver(limits=CardinalityLimits(max_queues=1))
    events = [
        {"identifier": "finished", "state": "DONE", "queue": "uncounted"},
        {"identifier": "c", "state": "RUNNING", "queue": "a", "memoryMb": 1},
        {"identifier": "c", "state": "DONE", "queue": "b", "memoryMb": 2},
        {"identifier": "d", "state": "DONE", "queue": "c"},
    ]
    assert not driver.apply_events(events).rejected
    driver.commit()
    assert [row["queue"] for row in driver.read_rows().values()] == ["uncounted", "b", "c"]
    summary = driver.read_summaries()["default"]
    assert (summary["containers"]["COMPLETE"], summary["memoryMb"]) == (3, 0)


def test_queues_without_live_containers_do_not_count_towards_the_limit():
    driver = StoreTestDriver()
    for state in ("RUNNING", "DONE"):
        driver.commit([build_event(state, 0, f"c{n}", queue=f"job{n}") for n in range(50_000)])
    assert driver.read_snapshot().usage == {}
    assert not driver.apply_events([build_event("RUNNING", 0, "new", queue="new")]).rejected


def test_queue_stops_counting_towards_the_limit_before_the_next_flush():
    driver = StoreTestDriver(limits=CardinalityLimits(max_queues=1))
    driver.commit([build_event("RUNNING", 0, name, queue="a") for name in ("a1", "a2")])
    driver.restore_store()
    steps = [
        ("DONE", "a1", "a"),
        ("RUNNING", "rejected-b", "b"),
        ("DONE", "a2", "a"),
        ("RUNNING", "b1", "b"),
        ("RUNNING", "rejected-a", "a"),
        ("DONE", "b1", "b"),
        ("RUNNING", "a3", "a"),
    ]
    events = [build_event(state, 1, name, queue=queue) for state, name, queue in steps]
    rejected = driver.apply_events(events).rejected
    assert [event.identifier for event, _ in rejected] == ["rejected-b", "rejected-a"]


def test_empty_queues_that_format_1_stored_do_not_count_towards_the_limit():
    driver = StoreTestDriver(limits=CardinalityLimits(max_queues=1))
    driver.commit([build_event("DONE")])
    driver.checkpoints |= encode_records({("usage", "default", "finished", None): [0, 0, 0]})
    driver.restore_store()
    assert not driver.apply_events([build_event("RUNNING", 0, "c2", queue="new")]).rejected
    driver.commit()
    assert list(driver.read_snapshot().usage) == [("default", ("new", None))]


def test_max_live_may_exceed_64_bits():
    driver = StoreTestDriver(limits=CardinalityLimits(max_live=10**20))
    assert driver.commit([build_event("INIT")]).keys == [b"default/c1"]


def test_max_live_rejects_only_events_that_would_add_a_live_row():
    driver = StoreTestDriver(limits=CardinalityLimits(max_live=2))
    driver.commit([build_event("INIT", 0, "a"), build_event("INIT", 0, "b")])
    driver.restore_store()
    steps = [("INIT", "c"), ("RUNNING", "a"), ("DONE", "d"), ("DONE", "b"), ("INIT", "e")]
    events = [build_event(state, 1, identifier) for state, identifier in steps]
    ((event, error),) = driver.apply_events(events).rejected
    assert (event.identifier, error.reason) == ("c", "too_many_live")
    assert "max_live (2)" in error.detail
    driver.commit()
    assert sorted(identifier for _, identifier in driver.read_rows()) == ["a", "b", "d", "e"]


def test_restore_reads_container_state_from_its_field_and_not_from_labels():
    driver = StoreTestDriver()
    labels = {"a": "b", "containerState": "COMPLETE", "c": "d"}
    driver.commit(
        [build_event("RUNNING", identifier=',"containerState":"COMPLETE",', labels=labels)]
    )
    driver.restore_store()
    assert len(driver.store.runtimes["default"].rows) == 1


def test_restore_detects_a_lost_row():
    driver = StoreTestDriver()
    driver.commit([build_event("INIT"), build_event("DONE", identifier="c2")])
    del driver.row_log[0]
    with pytest.raises(CheckpointMismatchError, match="1 rows, but its checkpoint counts 2"):
        driver.restore_store()


def test_restore_detects_an_outdated_row():
    driver = StoreTestDriver()
    driver.commit([build_event("INIT")])
    driver.commit([build_event("RUNNING", 1)])
    del driver.row_log[-1]
    with pytest.raises(CheckpointMismatchError, match="live rows of 'default'"):
        driver.restore_store()


def test_counts_by_host_are_dropped_soon_after_the_alert_window():
    driver = StoreTestDriver(RetentionPolicy(10**9, 10, 10, window_ms=60_000))
    driver.commit([build_event("FAILED", host="node1")])
    for minutes, hosts in ((2, {"node1": 1}), (1, {})):
        driver.now_ms += minutes * 60_000
        driver.commit()
        (bucket,) = driver.read_snapshot().termination_buckets.values()
        assert (bucket.causes, bucket.terminations_by_host) == ({"error": 1}, hosts)


def test_rows_that_are_written_before_their_commit_can_still_be_corrected_and_restored():
    driver, identifiers = StoreTestDriver(), [f"c{n}" for n in range(3 * PAGE_ROW_COUNT + 7)]
    for state, offset_ms, fields in [
        ("INIT", 0, {"queue": "q", "memoryMb": 1}),
        ("KILLED", 20, {}),
        ("FAILED", 30, {"exitCode": -104}),
        ("RUNNING", 10, {"host": "node1"}),
    ]:
        driver.now_ms += 1
        driver.apply_events([build_event(state, offset_ms, name, **fields) for name in identifiers])
    assert len(driver.store.finished_rows) == 3 * PAGE_ROW_COUNT
    driver.commit()
    rows = driver.read_rows()
    assert len(rows) == len(driver.store) == len(identifiers)
    assert {(row["cause"], row["host"]) for row in rows.values()} == {("out_of_memory", "node1")}
    summary = driver.read_summaries()["default"]
    assert summary["memoryMb"] == 0
    totals = driver.read_snapshot().totals["default"]
    assert sum(totals.run_time.counts) == sum(totals.start_delay.counts) == len(identifiers)
    assert +Counter(summary["causes"]) == {"out_of_memory": len(identifiers)}
    expected_records = dict(driver.store.iter_records())
    driver.restore_store()
    assert dict(driver.store.iter_records()) == expected_records
