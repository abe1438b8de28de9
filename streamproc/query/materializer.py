"""Maintains an in-memory view of compacted topics across broker outages and resets."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any, NoReturn, Protocol

import anyio
from anyio.lowlevel import checkpoint

from streamproc.common.clock import get_current_time_ms
from streamproc.common.errors import StreamprocError, unwrap_exception_group
from streamproc.common.retry import Backoff, call_with_retries
from streamproc.kafka.fetch_result import FetchResult
from streamproc.kafka.records import Record, TopicPartition
from streamproc.kafka.topic_reader import TopicReader, open_topic_reader
from streamproc.settings.schema import Settings
from streamproc.topics.decoding import TopicsNotFoundError

_RETRY_BACKOFF = Backoff(initial_seconds=1)
_TOPIC_ID_CHECK_INTERVAL_MS = 1_000
# Applying a few rows costs almost as much as applying thousands.
_FLUSH_INTERVAL_MS = 400
# Tombstones are retained for ten minutes, so a reader that lags for too long may miss deletions.
_MAX_READ_LAG_MS = 5 * 60_000


class MaterializedView(Protocol):
    @property
    def is_batch_full(self) -> bool: ...

    async def start_loading(self, reader: TopicReader) -> None:
        """Called before `apply_records`. May seek `reader` past records that are not needed."""

    def apply_records(self, partition: TopicPartition, records: list[Record]) -> None:
        """May buffer `records` until `flush_records`."""

    async def flush_records(self, *, is_loading: bool = False) -> None:
        """Take the buffered records before the first `await`. With `is_loading`, more follow."""


async def load_view(view: MaterializedView, fetch_results: AsyncIterable[FetchResult]) -> None:
    """Apply and flush all `fetch_results`. One batch is flushed while the next is buffered."""
    flush_semaphore = anyio.Semaphore(1)

    async def flush_batch() -> None:
        await view.flush_records(is_loading=True)
        flush_semaphore.release()

    async def start_flush() -> None:
        await flush_semaphore.acquire()
        tasks.start_soon(flush_batch)

    try:
        async with anyio.create_task_group() as tasks:
            async for fetch_result in fetch_results:
                await _apply_fetch_result(view, fetch_result, start_flush)
    except ExceptionGroup as group:
        raise unwrap_exception_group(group) from None
    await view.flush_records()


async def _apply_fetch_result(
    view: MaterializedView, fetch_result: FetchResult, flush_batch: Callable[[], Awaitable[None]]
) -> None:
    for records, _ in fetch_result.iter_slices():
        if records:
            view.apply_records(fetch_result.partition, records)
        if view.is_batch_full:
            await flush_batch()
        await checkpoint()


class TopicMaterializer[View: MaterializedView]:
    """Materializes `topics` in memory, and reloads them after a read error or a topic ID change."""

    def __init__(
        self,
        settings: Settings,
        topics: Sequence[str],
        create_view: Callable[[], View],
        background_task: Callable[[], Coroutine[Any, Any, None]] | None = None,
    ) -> None:
        """`background_task` runs while a loaded view is being updated."""
        self.view: View | None = None
        """None until the load reaches the end offsets. Retained while Kafka is unavailable;
        released when the topics are deleted, and before a reload to free its memory."""
        self.error_message: str | None = None
        """Why the topics cannot be read, or None if they can."""
        self.watermark_ms = 0
        """`view` contains every record that was committed before this time."""
        self._settings = settings
        self._topics = topics
        self._create_view = create_view
        self._background_task = background_task
        self._caught_up_at_ms: dict[TopicPartition, int] = {}
        self._flushed_at_ms = 0

    async def run(self) -> NoReturn:
        while True:
            await call_with_retries(self._materialize_topics, self._record_error, _RETRY_BACKOFF)

    def _record_error(self, error: Exception) -> None:
        if not isinstance(cause := unwrap_exception_group(error), StreamprocError):
            raise error
        self.error_message = str(cause)

    async def _materialize_topics(self) -> None:
        async with open_topic_reader(self._settings, self._topics) as reader:
            await self._consume_until_invalid(reader)

    async def _consume_until_invalid(self, reader: TopicReader) -> None:
        """Load a new view and update it, until a topic changes or tombstones may be missed."""
        self.view = None
        if reader.missing_topics:
            raise TopicsNotFoundError(self._settings)
        self.error_message = None
        initial_metadata = await reader.consumer.admin.describe_topics(self._topics)
        self._caught_up_at_ms = dict.fromkeys(reader.end_offsets, get_current_time_ms())
        view = self._create_view()
        await view.start_loading(reader)
        await load_view(view, self._read_to_end(reader))
        await self._flush_view(view)
        async with anyio.create_task_group() as tasks:
            if self._background_task:
                tasks.start_soon(self._background_task)
            # A recreated topic has a new topic ID, and the reader's offsets do not apply to it.
            while await reader.consumer.admin.describe_topics(self._topics) == initial_metadata:
                self.view, previous_watermark_ms = view, self.watermark_ms
                await self._follow_topics(reader, view)
                if get_current_time_ms() - previous_watermark_ms > _MAX_READ_LAG_MS:
                    break
            self.view = None
            tasks.cancel_scope.cancel()

    async def _read_to_end(self, reader: TopicReader) -> AsyncIterator[FetchResult]:
        async for fetch_result in reader.read_to_end():
            yield fetch_result
            self._record_progress(fetch_result)

    async def _follow_topics(self, reader: TopicReader, view: View) -> None:
        """Update `view` until the next check of the topic IDs is due."""
        started_at_ms = get_current_time_ms()
        while 0 <= get_current_time_ms() - started_at_ms < _TOPIC_ID_CHECK_INTERVAL_MS:
            for fetch_result in await reader.fetch_records():
                await _apply_fetch_result(view, fetch_result, partial(self._flush_view, view))
                self._record_progress(fetch_result)
            if not 0 <= get_current_time_ms() - self._flushed_at_ms < _FLUSH_INTERVAL_MS:
                await self._flush_view(view)

    async def _flush_view(self, view: View) -> None:
        await view.flush_records()
        self._flushed_at_ms = get_current_time_ms()
        self.watermark_ms = min(self._caught_up_at_ms.values(), default=0)

    def _record_progress(self, fetch_result: FetchResult) -> None:
        if fetch_result.end_offset >= fetch_result.last_stable_offset:
            self._caught_up_at_ms[fetch_result.partition] = fetch_result.requested_at_ms
