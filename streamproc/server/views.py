"""The materialized views from which the server builds its responses."""

from math import inf

import anyio
import structlog

from streamproc.common.clock import get_current_time_ms
from streamproc.history.archiver import follow_completions
from streamproc.history.completions import merge_latest_times
from streamproc.history.history_tailer import HistoryTailer
from streamproc.history.row_history import RowHistory
from streamproc.query.freshness import Freshness, compute_freshness, find_stale_runtimes
from streamproc.query.materializer import TopicMaterializer
from streamproc.query.row_table import RowTable
from streamproc.query.summary_view import create_summary_materializer
from streamproc.settings.schema import Settings
from streamproc.topics.names import ApplicationTopics

_STATE_POLL_INTERVAL_SECONDS = 0.5
_HISTORY_WAIT_SECONDS = 10
_log = structlog.get_logger(__name__)


class ServerViews:
    """`summary` and `rows` load independently, so summaries need not wait for a large table."""

    _history: RowHistory
    _tailer: HistoryTailer

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.summary = create_summary_materializer(settings)
        containers_topic = ApplicationTopics(settings.name).containers
        self.rows = TopicMaterializer(
            settings, [containers_topic], self._create_table, self._follow_history
        )
        self._history_deadline = -inf

    @property
    def error_message(self) -> str | None:
        return self.summary.error_message or self.rows.error_message

    @property
    def is_ready(self) -> bool:
        is_loaded = self.summary.view is not None and self.rows.view is not None
        return is_loaded and not self.error_message

    @property
    def history(self) -> RowHistory:
        """The history of `rows.view`, which must be loaded."""
        if summary := self.summary.view:
            merge_latest_times(self._history.forgotten_at_ms, summary.forgotten_at_ms)
        return self._history

    async def wait_for_history(self) -> None:
        """Wait briefly after a load. If that is not enough, responses give `completeSince`."""
        with anyio.CancelScope(deadline=self._history_deadline):
            await self._tailer.is_loaded.wait()

    def get_freshness(self) -> Freshness:
        if self.summary.view is None:
            return Freshness(True, self.error_message or "still loading")
        read_at_ms = None if self.rows.view is None else self.rows.watermark_ms
        view, now_ms = self.summary.view, get_current_time_ms()
        freshness = compute_freshness(view.pipeline, now_ms, read_at_ms)
        freshness.stale_runtimes = find_stale_runtimes(view.summaries.values(), now_ms)
        if self.error_message:
            freshness.stale, freshness.message = True, self.error_message
        return freshness

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.summary.run)
            tasks.start_soon(self.rows.run)
            if directory := self.settings.history.directory:
                tasks.start_soon(follow_completions, self.settings, directory)
            await self._log_state_changes()

    def _create_table(self) -> RowTable:
        table = RowTable(self.settings.serve.memory_limit_mb, is_long_lived=True)
        self._history = RowHistory(table, self.settings.history.directory)
        self._tailer = HistoryTailer(
            self.settings, self._history, self.summary, lambda: self.rows.watermark_ms
        )
        return table

    async def _follow_history(self) -> None:
        self._history_deadline = anyio.current_time() + _HISTORY_WAIT_SECONDS
        await self._tailer.run()

    async def _log_state_changes(self) -> None:
        logged_state: tuple[bool, str | None] = False, None
        while True:
            await anyio.sleep(_STATE_POLL_INTERVAL_SECONDS)
            if (self.is_ready, self.error_message) != logged_state:
                logged_state = self.is_ready, self.error_message
                if self.error_message:
                    _log.warning("cannot read the topics; retrying", cause=self.error_message)
                else:
                    _log.info("loaded the topics" if self.is_ready else "loading the topics")
