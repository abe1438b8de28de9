import random

import numpy as np
import pytest

from streamproc.state.finished_rows import (
    EXPIRED_BLOCK_SIZE,
    FinishedRowStore,
    hash_keys,
)
from streamproc.state.hash_index import HashIndex
from streamproc.state.store import RetentionPolicy
from tests.support.store_driver import StoreTestDriver
from tests.support.streams import START_MS

HOUR_MS = 3_600_000


def build_terminal_events(numbers, timestamp=START_MS, **fields):
    return [
        {"identifier": f"c{n}", "state": "DONE", "timestamp": timestamp, **fields} for n in numbers
    ]


def list_retained_numbers(driver):
    return sorted(int(identifier[1:]) for _, identifier in driver.read_rows())


def count_completed(driver):
    return driver.read_summaries()["default"]["containers"]["COMPLETE"]


def test_finished_rows_expire_by_their_last_change_across_a_restore():
    driver = StoreTestDriver(RetentionPolicy(HOUR_MS, 1000, 1000))
    driver.commit([*build_terminal_events([1, 2]), {"identifier": "c3", "state": "RUNNING"}])
    driver.now_ms += HOUR_MS // 2
    driver.commit(build_terminal_events([1], host="node1") + build_terminal_events([2]))
    driver.restore_store()
    driver.now_ms += HOUR_MS // 2 - 1
    driver.commit()
    assert list_retained_numbers(driver) == [1, 2, 3]
    driver.now_ms += 1
    assert driver.commit().values == [None]
    assert list_retained_numbers(driver) == [1, 3]
    driver.now_ms += 1000 * HOUR_MS
    driver.commit()
    assert list_retained_numbers(driver) == [3]
    assert count_completed(driver) == 2


@pytest.mark.parametrize("is_restored", [False, True])
def test_events_for_expired_containers_are_ignored(is_restored):
    driver = StoreTestDriver(RetentionPolicy(HOUR_MS, 100, 10_000))
    for start in range(0, 5000, 333):
        driver.commit(build_terminal_events(range(start, min(start + 333, 5000))))
        if is_restored:
            driver.restore_store()
    assert list_retained_numbers(driver) == list(range(4900, 5000))
    driver.commit([{**event, "state": "RUNNING"} for event in build_terminal_events(range(4900))])
    driver.commit(build_terminal_events(range(5000)))
    assert driver.read_summaries()["default"]["containers"] == {
        "NEW": 0,
        "RUNNING": 0,
        "COMPLETE": 5000,
    }
    assert driver.read_snapshot().totals["default"].ignored_event_count == 9800


def test_unknown_container_is_new_regardless_of_its_timestamp():
    driver = StoreTestDriver(RetentionPolicy(HOUR_MS, 10, 1000))
    driver.commit(
        build_terminal_events([0], timestamp=4_070_908_800_000)
        + build_terminal_events(range(1, 100))
    )
    driver.commit(build_terminal_events(range(100, 200), timestamp=1_000_000_000_000))
    assert count_completed(driver) == 200


@pytest.mark.parametrize("is_restored", [False, True])
def test_oldest_expired_keys_are_evicted(is_restored):
    driver = StoreTestDriver(RetentionPolicy(HOUR_MS, 0, 1000))
    for start in range(0, 10_000, 500):
        driver.commit(build_terminal_events(range(start, start + 500)))
    if is_restored:
        driver.restore_store()
    assert len(driver.read_snapshot().expired_blocks) <= 1000 // EXPIRED_BLOCK_SIZE + 3
    driver.commit(build_terminal_events(range(9000, 10_000)))
    assert count_completed(driver) == 10_000
    driver.commit(build_terminal_events(range(8000)))
    assert count_completed(driver) == 18_000


def test_expiry_backlog_is_spread_over_several_commits():
    driver = StoreTestDriver(RetentionPolicy(HOUR_MS, 10**6, 10**6))
    driver.commit(build_terminal_events(range(45_000)))
    driver.now_ms += HOUR_MS
    assert [len(driver.commit().keys) for _ in range(4)] == [20_000, 20_000, 5000, 0]


@pytest.mark.parametrize("seed", range(4))
def test_finished_row_store_behaves_as_an_ordered_dictionary(seed):
    rng = random.Random(seed)
    store, model, expired = FinishedRowStore(), {}, set()
    for now_ms in range(1, 60):
        keys = [
            b"k%d" % n for n in rng.sample(range(300 * now_ms + 5000), rng.choice([1, 50, 4000]))
        ]
        matches = store.find_sequence_numbers(hash_keys(keys).tolist())
        assert {keys[index] for index in matches} == set(keys) & (model.keys() | expired)
        for index, sequence_number in matches.items():
            assert store.get_value(sequence_number) == model.pop(keys[index], [None])[0]
            if keys[index] not in expired:
                store.remove_row(sequence_number)
        keys = [key for key in keys if key not in expired]
        values = [b"%s@%d" % (key, now_ms) for key in keys]
        store.add_rows(keys, values, [now_ms] * len(keys), hash_keys(keys).tolist())
        model |= {key: (value, now_ms) for key, value in zip(keys, values, strict=True)}

        max_retained, cutoff_ms = (
            rng.choice([3000, 10**6, 10**6]),
            now_ms - rng.choice([0, 9, 99, 99, 99]),
        )
        expected_keys = [
            key
            for index, (key, (_, changed_at)) in enumerate(model.items())
            if changed_at <= cutoff_ms or len(model) - index > max_retained
        ][:500]
        assert (
            store.expire_rows(cutoff_ms=cutoff_ms, max_retained=max_retained, max_count=500)[0]
            == expected_keys
        )
        expired.update(expected_keys)
        model = {key: entry for key, entry in model.items() if key not in expired}
        assert len(store) == len(model)
    assert list(store) == [(key, value) for key, (value, _) in model.items()]


def test_hash_index_keeps_the_latest_sequence_number_and_evicts_below_the_minimum():
    index = HashIndex()
    hashes = hash_keys([b"%d" % n for n in range(30_000)])
    for start in range(0, 20_000, 100):
        index.add_hashes(hashes[start : start + 100], start)
    index.add_hashes(hashes[:1], 20_000)
    index.min_sequence_number = 10_000
    assert index.find_hashes(hashes.tolist()) == {0: 20_000} | {n: n for n in range(10_000, 20_000)}
    assert index.find_hashes([]) == {}


@pytest.mark.parametrize("batch_size", [1, 50, 5000])
def test_hash_index_holds_hashes_that_all_start_at_its_first_or_last_slot(batch_size):
    values = [0, *range(2, 400), *range(2**64 - 400, 2**64)]
    index = HashIndex()
    for start in range(0, len(values), batch_size):
        index.add_hashes(np.array(values[start : start + batch_size], np.uint64), start)
    absent_values = [400, 2**63, 2**64 - 401]
    assert index.find_hashes(values + absent_values) == {n: n for n in range(len(values))}


@pytest.mark.parametrize("seed", range(5))
def test_restore_from_the_min_row_timestamp_finds_every_row_even_if_the_clock_steps_back(seed):
    rng = random.Random(seed)
    driver = StoreTestDriver(RetentionPolicy(HOUR_MS, 300, 10**6))
    for step in range(60):
        driver.now_ms += rng.choice([-5000, 500, 3000, 3000])
        events = build_terminal_events(range(200 * step, 200 * step + 200))
        events += [{"identifier": f"c-{step // 4}", "state": "RUNNING", "host": f"node{step}"}]
        driver.commit([*events, {"identifier": f"c-{step // 4 - 2}", "state": "DONE"}])
        # Compaction keeps only the latest record of each key.
        latest_indexes = {key: index for index, (key, _, _) in enumerate(driver.row_log)}
        driver.row_log = [driver.row_log[index] for index in sorted(latest_indexes.values())]
        if rng.random() < 0.3:
            expected_records = dict(driver.store.iter_records())
            driver.restore_store()
            assert dict(driver.store.iter_records()) == expected_records
    assert driver.read_snapshot().checkpoint.min_row_timestamp > START_MS
