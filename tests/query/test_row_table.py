import random
from types import SimpleNamespace

import anyio.from_thread
import msgspec
import pytest

from streamproc.kafka.records import TopicPartition
from streamproc.query import bulk_insert, row_table
from streamproc.query.prefiltered_view import PrefilteredView
from tests.support.outputs import encode_row_key, make_row


async def test_reader_keeps_its_snapshot_while_table_is_updated_and_compacted(monkeypatch):
    monkeypatch.setattr(row_table, "_CHANGES_PER_CHECKPOINT", 1)
    table = row_table.RowTable(200, is_long_lived=True)

    async def write_rows(host):
        rows = [make_row(f"c{index}", host=host) for index in range(100)]
        records = [
            SimpleNamespace(key=encode_row_key(row), value=msgspec.json.encode(row), timestamp=1)
            for row in rows
        ]
        table.apply_records(TopicPartition("containers", 0), records)
        await table.flush_records()

    def count_hosts(session):
        return session.fetch_all("SELECT host, count(*) FROM current_rows GROUP BY host")

    def read_around_write(session):
        session.execute_sql("BEGIN")
        count_hosts(session)
        anyio.from_thread.run(write_rows, "new")
        return count_hosts(session)

    await write_rows("old")
    assert await table.database.run_session(read_around_write, timeout_seconds=30) == [("old", 100)]
    assert await table.database.run_session(count_hosts) == [("new", 100)]
    assert table.row_count == 100


@pytest.mark.parametrize("is_long_lived", [False, True])
@pytest.mark.parametrize(("seed", "host_prefix"), [(0, "node"), (1, "node"), (2, "node0.1")])
async def test_table_has_the_last_record_of_each_key_after_loading_and_following(
    monkeypatch, seed, host_prefix, is_long_lived
):
    monkeypatch.setattr(row_table, "_CHANGES_PER_CHECKPOINT", 1)
    monkeypatch.setattr(bulk_insert, "_TRANSACTION_ROW_COUNT", 70)
    rng, table, expected_hosts = (
        random.Random(seed),
        row_table.RowTable(200, is_long_lived=is_long_lived),
        {},
    )
    view = table
    if host_prefix != "node":
        view = PrefilteredView(table, lambda value: host_prefix.encode() in value)
    for is_loading in [True] * 12 + [False] * 3:
        records = []
        for _ in range(rng.choice([0, 1, 40, 40, 150])):
            row = make_row(f"c{rng.randrange(60)}", host=f"node{rng.random()}")
            value = None if rng.random() < 0.2 else msgspec.json.encode(row)
            records.append(SimpleNamespace(key=encode_row_key(row), value=value, timestamp=1))
            expected_hosts[row.identifier] = value and row.host.startswith(host_prefix) and row.host
        view.apply_records(TopicPartition("containers", 0), records)
        await view.flush_records(is_loading=is_loading)
        if not is_loading:
            rows = await table.database.run_session(
                lambda session: session.fetch_all("SELECT identifier, host FROM current_rows")
            )
            assert sorted(rows) == sorted(item for item in expected_hosts.items() if item[1])
            assert table.row_count == len(rows)
