"""Combines the container table, `<name>.completions` and the archive, with each row once."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

import anyio.to_thread

from streamproc.common.clock import get_current_time_ms
from streamproc.history.archive_files import ArchiveFiles, build_scan
from streamproc.history.completions import (
    CompletionsLog,
    Offsets,
    delete_superseded_versions,
    format_supersedes,
    merge_latest_times,
)
from streamproc.history.manifest import Manifest, read_manifest
from streamproc.query.bulk_insert import BulkInserter
from streamproc.query.columns import ROW_COLUMNS, TABLE_DEFINITION, encode_versions
from streamproc.query.database import Session
from streamproc.query.row_filter import RowFilter
from streamproc.query.row_table import RowTable
from streamproc.query.selection import QueuePaths, Selection, select_rows


@dataclass(frozen=True)
class Coverage:
    """What the archive and the topic contain."""

    complete_since_ms: int | None
    """None if unknown, because the daemon is not writing every finished row to the topic."""
    unarchived_offsets: Offsets


class RowHistory:
    """The rows of `table`, and those that have expired from it."""

    def __init__(self, table: RowTable, archive_directory: Path | None = None) -> None:
        self.table = table
        self.archive = ArchiveFiles(archive_directory) if archive_directory else None
        self.complete_since_ms: int | None = None
        """From when `expired_rows` and the archive are complete. None if that is unknown."""
        self.forgotten_at_ms: dict[str, int] = {}

    def read_manifest(self, application_name: str | None) -> Manifest | None:
        """Read the manifest, and apply its forgotten runtimes."""
        manifest = read_manifest(self.archive.directory) if self.archive else None
        if manifest and self.archive:
            manifest.require_application(application_name or manifest.name, self.archive.directory)
            merge_latest_times(self.forgotten_at_ms, manifest.forgotten_at)
        return manifest

    async def compute_coverage(
        self, log: CompletionsLog, manifest: Manifest | None, seeded_since_ms: int | None
    ) -> Coverage:
        """Read `manifest` before opening `log`, so that its offsets are not past the log's."""
        manifest = manifest or Manifest(name="")
        await manifest.align_with_log(log, seeded_since_ms)
        complete_since_ms = (
            self.archive.compute_complete_since(manifest)
            if self.archive
            else manifest.complete_since
        )
        return Coverage(None if seeded_since_ms is None else complete_since_ms, manifest.offsets)

    async def load_completions(
        self,
        log: CompletionsLog,
        offsets: Offsets,
        wait_for_table: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Add the rows from `offsets` to `expired_rows`, except those that the table has.

        If the table keeps changing, `wait_for_table` must wait until it is newer than `log`.
        """
        table = self.table
        await table.write_tables(
            lambda session: session.execute_sql(
                f"CREATE OR REPLACE TABLE completions ({TABLE_DEFINITION})"
            )
        )
        inserter = BulkInserter(table.database, "completions")
        async for batch in log.iter_batches(offsets):
            await inserter.insert_lines(await anyio.to_thread.run_sync(encode_versions, batch))
            table.count_changes(len(batch))
            if inserter.is_commit_due:
                await inserter.commit_rows()
                await table.compact_tables()
        await inserter.commit_rows()
        merge_latest_times(self.forgotten_at_ms, log.forgotten_at_ms)
        await table.database.run_session(partial(delete_superseded_versions, table="completions"))
        if wait_for_table:
            await wait_for_table()
        await table.write_tables(_merge_completions)

    @contextmanager
    def select_rows(
        self,
        session: Session,
        row_filter: RowFilter,
        queue_paths: QueuePaths,
        *,
        include_expired: bool,
    ) -> Iterator[Selection]:
        """Yield the matching rows of one consistent snapshot."""
        session.execute_sql("BEGIN")
        with ExitStack() as stack:
            source = "current_rows"
            if include_expired:
                if self.archive:
                    stack.enter_context(self.archive.lock_parts())
                source = self._build_source(session, row_filter.earliest_ms)
            yield select_rows(session, source, row_filter, queue_paths)

    def find_complete_since(
        self, session: Session, completed_count: int | None, since_ms: int | None
    ) -> int | None:
        """Return the time from which the rows are complete, if `since_ms` precedes it.

        `completed_count` is the number of containers that have ever finished, if it is known.
        """
        since_ms = max(since_ms or 0, 0)
        history_since_ms = self.complete_since_ms
        if history_since_ms is not None and history_since_ms <= since_ms:
            return None
        # The rows of each shard expire in the order in which they were written.
        ((finished_count, table_since_ms),) = session.fetch_all(
            "SELECT coalesce(sum(n), 0), max(oldest) FROM (SELECT count(*) AS n, min(written_at) "
            "AS oldest FROM current_rows WHERE finished_at IS NOT NULL GROUP BY log_partition)"
        )
        if completed_count is not None and finished_count >= completed_count and not self.archive:
            return None  # No row has expired.
        now_ms = get_current_time_ms()
        complete_since_ms: int = min(table_since_ms or now_ms, history_since_ms or now_ms)
        return complete_since_ms if complete_since_ms > since_ms else None

    def _build_source(self, session: Session, since_ms: int | None) -> str:
        is_visible = _build_visibility_condition(session, dict(self.forgotten_at_ms))
        parts = [
            f"SELECT {ROW_COLUMNS} FROM current_rows",
            f"SELECT {ROW_COLUMNS} FROM expired_rows WHERE {is_visible}",
        ]
        if self.archive and (paths := self.archive.list_parts(since_ms)):
            # No row can supersede one that finished before it was created.
            oldest_ms = session.fetch_value(f"SELECT min(created_at) FROM {_STORED_ROWS}")
            recent_paths = set() if oldest_ms is None else set(self.archive.list_parts(oldest_ms))
            anti_join = f"ANTI JOIN {_STORED_ROWS} ON {format_supersedes('stored', 'archived')}"
            for is_recent, group in groupby(paths, recent_paths.__contains__):
                parts.append(
                    f"SELECT {ROW_COLUMNS} FROM {build_scan(session, group)} AS archived "
                    f"{anti_join if is_recent else ''} WHERE {is_visible}"
                )
        return f"({' UNION ALL '.join(parts)})"


_STORED_ROWS = (
    "(SELECT key_hash, created_at FROM current_rows "
    "UNION ALL SELECT key_hash, created_at FROM expired_rows) AS stored"
)


def _merge_completions(session: Session) -> None:
    session.execute_sql(
        f"DELETE FROM completions WHERE rowid IN (SELECT completions.rowid FROM completions "
        f"SEMI JOIN {_STORED_ROWS} ON {format_supersedes('stored', 'completions')})"
    )
    # `expired_rows` is the smaller table, so it is the one that is copied.
    session.execute_sql("INSERT INTO completions SELECT * FROM expired_rows")
    session.execute_sql("DROP TABLE expired_rows")
    session.execute_sql("ALTER TABLE completions RENAME TO expired_rows")


def _build_visibility_condition(session: Session, forgotten_at_ms: Mapping[str, int]) -> str:
    if not forgotten_at_ms:
        return "true"
    names = session.bind_value(list(forgotten_at_ms))
    times = f"{session.bind_value(list(forgotten_at_ms.values()))}::BIGINT[]"
    return f"written_at > coalesce(({times})[list_position({names}, runtime_name)], -1)"
