"""Lists a collection, and then watches it, as client-go's informers do."""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from typing import NamedTuple, Protocol

import anyio
import msgspec
import structlog

from streamproc.aggregation.watermarks import WatermarkTracker
from streamproc.collectors.kubernetes.client import (
    ApiClient,
    Collection,
    ResourceVersionExpiredError,
    WatchEvent,
)
from streamproc.collectors.kubernetes.objects import ApiObject
from streamproc.common.clock import get_current_time_ms

_MIN_CYCLE_SECONDS = 1
_MIN_BACKLOG_EVENT_COUNT = 100
"""A watch that ends after fewer events has no backlog, even if its version does not advance."""

log = structlog.get_logger(__name__)


class Change[T](NamedTuple):
    object: T
    is_deleted: bool


class ChangeHandler[T](Protocol):
    async def replace_objects(self, pages: AsyncIterator[list[T]]) -> None:
        """Apply a complete list. An object that it lacks has been deleted."""

    async def apply_changes(self, changes: Sequence[Change[T]]) -> None: ...


class Informer[T: ApiObject]:
    """Keeps its resource version across connections, so that a reconnect loses no change."""

    def __init__(self, collection: Collection, object_type: type[T]) -> None:
        self.collection = collection
        self._decoder = msgspec.json.Decoder(object_type)
        self._resource_version: str | None = None
        self._watermarks = WatermarkTracker[str]()

    @property
    def watermark_ms(self) -> int | None:
        """Every change before this time has been applied. None before the first complete watch."""
        return self._watermarks.watermark_ms

    @property
    def needs_list(self) -> bool:
        return self._resource_version is None

    async def list_objects(self, client: ApiClient, handler: ChangeHandler[T]) -> None:
        resource_version = None

        async def iter_objects() -> AsyncIterator[list[T]]:
            nonlocal resource_version
            async for page in client.iter_pages(self.collection):
                resource_version = page.metadata.resource_version
                yield [entry for raw in page.items or () if (entry := self._decode_object(raw))]

        await handler.replace_objects(iter_objects())
        self._resource_version = resource_version

    async def watch_changes(
        self, client: ApiClient, handler: ChangeHandler[T], timeout_seconds: int
    ) -> None:
        """Run one watch request. Afterwards, `needs_list` is set if changes were lost."""
        assert self._resource_version is not None
        start_time, requested_at_ms, event_count = anyio.current_time(), get_current_time_ms(), 0
        try:
            current_version = await client.read_resource_version(self.collection)
            # After etcd is restored from a backup, a watch from a later version would stay silent.
            if _is_older(current_version, self._resource_version):
                raise ResourceVersionExpiredError(
                    f"the resource version decreased from {self._resource_version} "
                    f"to {current_version}"
                )
            watch = client.watch_collection(
                self.collection, self._resource_version, timeout_seconds
            )
            async with aclosing(watch):
                async for events in watch:
                    await self.apply_watch_events(events, handler)
                    event_count += len(events)
            # The server ends a watch at its timeout, whether or not it has sent every change.
            self._watermarks.add_pending_watermark(requested_at_ms, current_version)
            self._watermarks.advance_watermark(
                lambda version: (
                    event_count < _MIN_BACKLOG_EVENT_COUNT
                    or not _is_older(self._resource_version or "", version)
                )
            )
        except ResourceVersionExpiredError as error:
            log.info("listing again", resource=self.collection.resource, reason=str(error))
            self._resource_version = None
        # A proxy may end each watch at once.
        await anyio.sleep_until(start_time + _MIN_CYCLE_SECONDS)

    async def apply_watch_events(
        self, events: Sequence[WatchEvent], handler: ChangeHandler[T]
    ) -> None:
        changes = []
        resource_version = self._resource_version
        for event in events:
            if event.type == "BOOKMARK":
                bookmark = msgspec.json.decode(event.object, type=ApiObject)
                resource_version = bookmark.metadata.resource_version
            elif entry := self._decode_object(event.object):
                resource_version = entry.metadata.resource_version
                changes.append(Change(entry, event.type == "DELETED"))
        if changes:
            await handler.apply_changes(changes)
        self._resource_version = resource_version

    def _decode_object(self, raw: msgspec.Raw) -> T | None:
        try:
            return self._decoder.decode(raw)
        except msgspec.ValidationError as error:
            log.error("skipped an object", resource=self.collection.resource, error=str(error))
            return None


def _is_older(resource_version: str, other_version: str) -> bool:
    """Return False if the versions are not numeric, and so have no order."""
    is_numeric = resource_version.isdecimal() and other_version.isdecimal()
    return is_numeric and int(resource_version) < int(other_version)
