"""The container table in DuckDB, updated in batches from the records of `<name>.containers`."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

import anyio
lazy import duckdb

from streamproc.kafka.records import Record, TopicPartition
from streamproc.kafka.topic_reader import TopicReader
from streamproc.query.bulk_insert import BulkInserter
from streamproc.query.columns import (
    TABLE_DEFINITION,
    encode_version,
    hash_row_key,
    insert_encoded_versions,
)
from streamproc.query.database import Database, Session

MAX_BATCH_BYTES = 8 * 2**20
_CHANGES_PER_CHECKPOINT = 250_000
_CHANGES_PER_CHECKPOINT_FOR_ONE_QUERY = 2_000_000
_MAX_PENDING_DELETIONS = 250_000


class RowTable:
    """`current_rows` mirrors the topic. `expired_rows` holds finished rows that have left it.

    Compaction compresses the rows and frees the deleted ones. A table that `is_long_lived` is
    compacted more often.
    """

    def __init__(self, memory_limit_mb: int, *, is_long_lived: bool = False) -> None:
        self.database = Database(memory_limit_mb)
        self.row_count = 0
        self.retains_expired_rows = False
        self._changes_per_checkpoint = (
            _CHANGES_PER_CHECKPOINT if is_long_lived else _CHANGES_PER_CHECKPOINT_FOR_ONE_QUERY
        )
        self._write_lock = anyio.Lock()
        self._has_tables = False
        self._inserter = BulkInserter(self.database, "current_rows")
        self._loaded_rowid: int | None = None
        """While `_inserter` has a transaction, a lower bound for the `rowid` of its rows."""
        self._pending_versions: dict[int, bytes] = {}
        """The result of `encode_version`, by key hash."""
        self._pending_deletions: set[int] = set()
        self._pending_bytes = 0
        self._change_count = 0

    @property
    def is_batch_full(self) -> bool:
        return self._pending_bytes >= MAX_BATCH_BYTES

    async def start_loading(self, reader: TopicReader) -> None:
        """Do nothing: the table needs every record."""

    def apply_records(self, partition: TopicPartition, records: Iterable[Record]) -> None:
        """Buffer `records` until `flush_records`."""
        shard = partition.partition
        for record in records:
            if key := record.key:
                self.apply_record(key, record.value, record.timestamp or 0, shard)

    def apply_record(self, key: bytes, value: bytes | None, timestamp_ms: int, shard: int) -> None:
        key_hash = hash_row_key(key)
        if value:
            self._pending_versions[key_hash] = encode_version(
                key_hash, value, timestamp_ms, shard, 0
            )
            self._pending_deletions.discard(key_hash)
        else:
            self._pending_deletions.add(key_hash)
        self._pending_bytes += len(value or key)

    async def flush_records(self, *, is_loading: bool = False) -> None:
        """Apply the buffered records in one transaction, unless the table is being loaded.

        Loading is faster. It lasts from a call with `is_loading` to the end of one without it.
        """
        if self._has_tables and not self._pending_bytes and self._loaded_rowid is None:
            return
        lines, self._pending_versions, self._pending_bytes = self._pending_versions.values(), {}, 0
        if not is_loading and self._loaded_rowid is None:
            deletions, self._pending_deletions = self._pending_deletions, set()
            await self.write_tables(lambda session: self._apply_batch(session, lines, deletions))
            return
        is_commit_due = (
            not is_loading
            or self._inserter.is_commit_due
            or len(self._pending_deletions) >= _MAX_PENDING_DELETIONS
        )
        if is_commit_due:
            deletions, self._pending_deletions = self._pending_deletions, set()
        if self._loaded_rowid is None:
            await self.compact_tables()  # First, because it renumbers the rows.
            self._loaded_rowid = await self.database.run_session(_get_next_rowid)
        await self._inserter.insert_lines(lines)
        if is_commit_due:
            first_rowid, self._loaded_rowid = self._loaded_rowid, None
            await self._inserter.commit_rows()
            await self.write_tables(
                lambda session: self._delete_rows(session, first_rowid, deletions)
            )

    async def load_rows(self, records: Iterable[tuple[bytes, bytes]], timestamp_ms: int) -> None:
        """Insert the key and JSON of each row."""
        for key, value in records:
            self.apply_record(key, value, timestamp_ms, 0)
            if self.is_batch_full:
                await self.flush_records(is_loading=True)
        await self.flush_records()

    async def write_tables(self, function: Callable[[Session], object]) -> None:
        """Call `function` in a transaction. Writers are serialized, and never block readers."""

        def run_transaction(session: Session) -> None:
            session.execute_sql("BEGIN")
            if not self._has_tables:
                for table in ("current_rows", "expired_rows"):
                    session.execute_sql(f"CREATE TABLE {table} ({TABLE_DEFINITION})")
            function(session)
            session.execute_sql("COMMIT")
            self._has_tables = True
            if self._change_count >= self._changes_per_checkpoint:
                with suppress(duckdb.TransactionException):  # Retried after the next write.
                    session.execute_sql("CHECKPOINT")
                    self._change_count = 0

        async with self._write_lock:
            await self.database.run_session(run_transaction)

    async def compact_tables(self) -> None:
        """Create the tables if they are absent, and compact them if that is due."""
        await self.write_tables(lambda _: None)

    def count_changes(self, change_count: int) -> None:
        """Count inserted or deleted rows towards the next compaction."""
        self._change_count += change_count

    def _apply_batch(self, session: Session, lines: Collection[bytes], deletions: set[int]) -> None:
        first_rowid = _get_next_rowid(session)
        insert_encoded_versions(session, "current_rows", lines)
        self._delete_rows(session, first_rowid, deletions)

    def _delete_rows(self, session: Session, first_rowid: int, deletions: set[int]) -> None:
        """Delete the rows that those from `first_rowid` on replace, and then `deletions`."""
        new_rows = f"current_rows WHERE rowid >= {first_rowid}"
        inserted_count = session.fetch_value(f"SELECT count(*) FROM {new_rows}")
        row_count = self.row_count + inserted_count
        if inserted_count:
            row_count -= session.fetch_value(
                f"""DELETE FROM current_rows USING (
                    SELECT key_hash, max(rowid) AS last_rowid FROM {new_rows} GROUP BY key_hash
                ) AS latest WHERE current_rows.key_hash = latest.key_hash
                    AND current_rows.rowid < last_rowid"""
            )
        if deletions:
            is_deleted = _match_keys(session, deletions)
            if self.retains_expired_rows:
                session.execute_sql(
                    "INSERT INTO expired_rows SELECT * FROM current_rows "
                    f"WHERE finished_at IS NOT NULL AND {is_deleted}"
                )
            row_count -= session.fetch_value(f"DELETE FROM current_rows WHERE {is_deleted}")
        self.row_count = row_count
        self.count_changes(inserted_count + len(deletions))


def _get_next_rowid(session: Session) -> int:
    """Return a `rowid` that separates the rows that are inserted next from all others."""
    return int(session.fetch_value("SELECT coalesce(max(rowid) + 1, 0) FROM current_rows"))


def _match_keys(session: Session, key_hashes: Iterable[int]) -> str:
    # One string binds much faster than a list of integers.
    hashes = session.bind_value(",".join(map(str, key_hashes)))
    return f"key_hash IN (SELECT unnest(string_split({hashes}, ','))::BIGINT)"
