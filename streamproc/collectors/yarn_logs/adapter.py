"""The runner's adapter that follows log files."""

import socket
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import anyio

from streamproc.collectors.adapter import CollectorContext, SourceIdentity
from streamproc.collectors.log_files import (
    FollowedFile,
    is_followable,
    is_rotated_from,
    list_rotated_paths,
)
from streamproc.collectors.sinks import EventBatches, send_batches
from streamproc.collectors.yarn_logs.collector import LogCollector
from streamproc.collectors.yarn_logs.resume_points import ResumePoint, ResumePointStore
from streamproc.common.clock import get_current_time_ms
from streamproc.common.errors import StreamprocError
from streamproc.model.row import ContainerRow

_POLL_INTERVAL_SECONDS = 0.25
# Threads log slightly out of order, so the lines of this period are sent again after a restart.
_RESUME_OVERLAP_MS = 2000


class LogTailer:
    """Follows `paths`. Rotated files, gzip files and pipes are read once."""

    def __init__(
        self,
        collector: LogCollector,
        paths: Sequence[Path],
        store: ResumePointStore | None,
        *,
        source_id: str | None = None,
        from_start: bool = False,
    ) -> None:
        self.has_finished = False
        """True if there was no file to follow, and all input has been read."""
        self._collector = collector
        self._paths = list(dict.fromkeys(paths))
        self._store = store
        self._source_id = source_id
        self._from_start = from_start
        self._files: dict[Path, FollowedFile] = {}
        self._saved_timestamps: dict[Path, int] = {}
        self._read_errors: dict[Path, str] = {}

    async def collect_events(self, context: CollectorContext) -> None:
        active_paths = list(filter(self._is_active, self._paths))
        if not active_paths:
            await self._collector.collect_files(self._paths, context)
            self.has_finished = True
            return
        source_id = self._source_id or f"yarn-logs/{socket.gethostname()}/{min(active_paths).name}"
        await context.register_source(SourceIdentity(source_id, has_container_list=False))
        with ExitStack() as stack:
            # Opened first, so that a rotation during the read of older files loses no line.
            for path in active_paths:
                self._open_file(path, stack)
            inactive_paths = [path for path in self._paths if path not in active_paths]
            saved_paths = [path for path in inactive_paths if self._is_unrotated_file(path)]
            saved_paths += active_paths
            for path in saved_paths:
                inactive_paths += self._load_resume_point(path)
            await send_batches(self._collector.scan_files(inactive_paths), context)
            while True:
                poll_started_at_ms = get_current_time_ms()
                await send_batches(self._poll_files(active_paths, stack), context)
                if self._read_errors:
                    context.report_source_error(next(iter(self._read_errors.values())))
                else:
                    context.confirm_source(poll_started_at_ms)
                await context.flush_events()
                self._save_resume_points(saved_paths, poll_started_at_ms)
                await anyio.sleep(_POLL_INTERVAL_SECONDS)

    async def reconcile_rows(self, context: CollectorContext, rows: Sequence[ContainerRow]) -> None:
        """Not called: a log cannot show that a container is gone."""

    def _is_unrotated_file(self, path: Path) -> bool:
        return path.is_file() and not any(is_rotated_from(path, other) for other in self._paths)

    def _is_active(self, path: Path) -> bool:
        try:
            return self._is_unrotated_file(path) and is_followable(path)
        except StreamprocError:
            # Each poll tries to open the file again.
            return True

    def _open_file(self, path: Path, stack: ExitStack) -> None:
        try:
            if not is_followable(path):
                raise StreamprocError(f"cannot follow {path}: it is not an uncompressed file")
            self._files[path] = stack.enter_context(closing(FollowedFile(path)))
        except StreamprocError as error:
            self._read_errors[path] = str(error)

    def _poll_files(self, paths: Sequence[Path], stack: ExitStack) -> EventBatches:
        collector = self._collector
        for path in paths:
            is_first_read = path not in self._saved_timestamps
            if path not in self._files:
                self._open_file(path, stack)
                if path not in self._files:
                    continue
            log = collector.get_log_state(path)
            try:
                blocks = self._files[path].read_new_blocks()
                if (yield from collector.scan_blocks(path, blocks)) and not is_first_read:
                    collector.report_skew(path, log.last_timestamp_ms - get_current_time_ms())
                if not path.exists():
                    raise StreamprocError(f"cannot read {path}: the file no longer exists")
            except StreamprocError as error:
                self._read_errors[path] = str(error)
            else:
                self._read_errors.pop(path, None)
                # New lines are never skipped, even if the host's clock was set back.
                log.resume_at_ms = 0
                self._saved_timestamps.setdefault(path, 0)
        collector.scanner.flush_overdue_terminations()
        yield collector.scanner.drain_events()

    def _load_resume_point(self, path: Path) -> list[Path]:
        """Return the files that were rotated from `path` while the collector was stopped."""
        try:
            point = self._store.load_point(path) if self._store and not self._from_start else None
            if point is None:
                return []
            log = self._collector.get_log_state(path)
            log.resume_at_ms = point.line_timestamp_ms - _RESUME_OVERLAP_MS
            return list_rotated_paths(path, (point.read_at_ms - _RESUME_OVERLAP_MS) * 1_000_000)
        except StreamprocError as error:
            self._collector.report_error(str(error))
            return []

    def _save_resume_points(self, paths: Sequence[Path], read_at_ms: int) -> None:
        for path in paths:
            timestamp_ms = self._collector.get_log_state(path).last_timestamp_ms
            if (
                self._store
                and path not in self._read_errors
                and timestamp_ms != self._saved_timestamps.get(path, 0)
            ):
                self._saved_timestamps[path] = timestamp_ms
                try:
                    self._store.save_point(path, ResumePoint(timestamp_ms, read_at_ms))
                except StreamprocError as error:
                    self._collector.report_error(str(error))
