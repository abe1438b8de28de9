"""Inserts many batches of rows into a DuckDB table, in few transactions."""

from collections.abc import Collection

from streamproc.query.columns import insert_encoded_versions
from streamproc.query.database import Database, Session

# DuckDB copies the rows of a transaction at its commit, unless they fill whole row groups.
_TRANSACTION_ROW_COUNT = 250_000
_MAX_TRANSACTION_BYTES = 160 * 2**20


class BulkInserter:
    """Rows become visible at `commit_rows`. After an error, the inserter must be discarded."""

    def __init__(self, database: Database, table: str) -> None:
        self._database = database
        self._table = table
        self._session: Session | None = None
        self._row_count = self._byte_count = 0

    @property
    def is_commit_due(self) -> bool:
        return (
            self._row_count >= _TRANSACTION_ROW_COUNT or self._byte_count >= _MAX_TRANSACTION_BYTES
        )

    async def insert_lines(self, lines: Collection[bytes]) -> None:
        """Each of `lines` is a result of `encode_version`."""
        if self._session is None:
            self._session = self._database.open_session()
            self._session.execute_sql("BEGIN")
        self._row_count += len(lines)
        self._byte_count += sum(map(len, lines))
        await self._database.run_session(
            lambda session: insert_encoded_versions(session, self._table, lines),
            existing_session=self._session,
        )

    async def commit_rows(self) -> None:
        session, self._session, self._row_count, self._byte_count = self._session, None, 0, 0
        if session:
            await self._database.run_session(
                lambda session: session.execute_sql("COMMIT"), existing_session=session
            )
            session.close()
