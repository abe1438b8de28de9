"""Loads the rows for one query of the command line."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from streamproc.common.errors import StreamprocError
from streamproc.history.completions import open_completions
from streamproc.history.manifest import MANIFEST_NAME
from streamproc.history.row_history import RowHistory
from streamproc.query.database import Session
from streamproc.query.row_filter import RowFilter
from streamproc.query.row_table import RowTable
from streamproc.query.rows import load_row_table
from streamproc.query.selection import Selection, collect_queue_paths
from streamproc.query.summary_view import SummaryView, read_summary_view
from streamproc.settings.schema import Settings

# A producer with a fast clock dates a row after its record.
_MAX_CLOCK_SKEW_MS = 3_600_000


class LoadedRows(NamedTuple):
    history: RowHistory
    includes_expired: bool
    summary: SummaryView | None = None
    """None if the rows do not come from Kafka."""
    archived_through_ms: int | None = None
    """Set if the rows come only from the archive."""

    async def run_query[T](
        self, row_filter: RowFilter, query: Callable[[Selection], T], timeout_seconds: float | None
    ) -> tuple[T, int | None]:
        """Return the result, and `completeSince` if the period begins before that time."""
        history = self.history
        queue_paths = collect_queue_paths(self.summary.queues.values() if self.summary else ())

        def run_in_session(session: Session) -> tuple[T, int | None]:
            with history.select_rows(
                session, row_filter, queue_paths, include_expired=self.includes_expired
            ) as selection:
                result = query(selection)
            if not self.includes_expired:
                return result, None
            completed_count = self.summary.completed_count if self.summary else None
            return result, history.find_complete_since(
                session, completed_count, row_filter.earliest_ms
            )

        database = history.table.database
        return await database.run_session(run_in_session, timeout_seconds=timeout_seconds)


async def load_from_kafka(
    settings: Settings, row_filter: RowFilter, memory_limit_mb: int
) -> LoadedRows:
    """Load the container table and, if `row_filter` has a period, the expired rows."""
    summary = await read_summary_view(
        settings, include_queues=bool(row_filter.queue or row_filter.subtree)
    )
    if not row_filter.has_period:
        table = await load_row_table(settings, row_filter.build_prefilter(), memory_limit_mb)
        return LoadedRows(RowHistory(table), False, summary)
    # No prefilter: a row that does not match may supersede an archived version that does.
    table = await load_row_table(settings, None, memory_limit_mb)
    history = RowHistory(table, settings.history.directory)
    manifest = history.read_manifest(settings.name)
    async with open_completions(settings) as log:
        if log:
            coverage = await history.compute_coverage(log, manifest, summary.completions_since_ms)
            offsets = coverage.unarchived_offsets
            if (since_ms := row_filter.earliest_ms) is not None:
                recent_offsets = await log.find_offsets(since_ms - _MAX_CLOCK_SKEW_MS)
                offsets = {index: max(recent_offsets[index], offsets[index]) for index in offsets}
            await history.load_completions(log, offsets)
            history.complete_since_ms = coverage.complete_since_ms
    return LoadedRows(history, True, summary)


async def load_from_archive(directory: Path, memory_limit_mb: int) -> LoadedRows:
    history = RowHistory(RowTable(memory_limit_mb), directory)
    if not (history.archive and (manifest := history.read_manifest(None))):
        raise StreamprocError(f"{directory} is not an archive: it has no {MANIFEST_NAME}")
    await history.table.flush_records()
    history.complete_since_ms = history.archive.compute_complete_since(manifest)
    return LoadedRows(history, True, archived_through_ms=manifest.archived_through)


async def load_from_records(
    records: Iterable[tuple[bytes, bytes]], now_ms: int, memory_limit_mb: int
) -> LoadedRows:
    """`records` has the key and JSON of each row."""
    table = RowTable(memory_limit_mb)
    await table.load_rows(records, now_ms)
    return LoadedRows(RowHistory(table), False)
