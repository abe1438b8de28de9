"""The source adapter of `collect kubernetes`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched, islice
from typing import Any

import anyio
import msgspec
import structlog

from streamproc.aggregation.watermarks import min_or_none
from streamproc.collectors.adapter import CollectorContext, SourceIdentity
from streamproc.collectors.kubernetes.capacity import ObjectCache, build_queue_capacities
from streamproc.collectors.kubernetes.client import (
    PAGE_SIZE,
    ApiClient,
    Collection,
    ForbiddenError,
    NotFoundError,
    open_api_client,
)
from streamproc.collectors.kubernetes.credentials import KubeconfigSelection
from streamproc.collectors.kubernetes.informer import Informer
from streamproc.collectors.kubernetes.objects import ApiObject, Node, Pod, ResourceQuota
from streamproc.collectors.kubernetes.pod_handler import PodHandler
from streamproc.collectors.kubernetes.tracker import PodTracker, parse_identifier
from streamproc.common.clock import get_current_time_ms
from streamproc.model.queue import QueueCapacity
from streamproc.model.row import ContainerRow

_SOURCE_ID_PREFIX = "kubernetes"
# An idle watch receives nothing, so only its regular end proves that the connection works.
_POD_WATCH_TIMEOUT_SECONDS = 5
_CAPACITY_WATCH_TIMEOUT_SECONDS = 60
_FORBIDDEN_RETRY_SECONDS = 60
_CAPACITY_UPDATE_INTERVAL_SECONDS = 1
_MAX_CACHED_JOBS = 50_000
_MAX_CONCURRENT_JOB_REQUESTS = 8

log = structlog.get_logger(__name__)


@dataclass(frozen=True, kw_only=True)
class KubernetesConfig:
    kubeconfig: KubeconfigSelection
    namespaces: tuple[str, ...] = ()
    """Empty selects all namespaces."""
    label_selector: str | None = None
    label_keys: tuple[str, ...] = ()

    def build_identity(self, cluster_id: str | None) -> SourceIdentity:
        parts = (_SOURCE_ID_PREFIX, ",".join(sorted(self.namespaces)), self.label_selector)
        source_id = ":".join(filter(None, parts))
        return SourceIdentity(source_id, cluster_id, cluster_source_prefix=_SOURCE_ID_PREFIX)

    @property
    def pod_collections(self) -> list[Collection]:
        namespaces = self.namespaces or (None,)
        return [Collection("pods", namespace, self.label_selector) for namespace in namespaces]


async def check_cluster_access(config: KubernetesConfig) -> None:
    """Raise `StreamprocError` unless the pods can be listed."""
    async with open_api_client(config.kubeconfig) as client:
        for collection in config.pod_collections:
            await client.read_resource_version(collection)


class KubernetesAdapter:
    """Requires `list` and `watch` on pods. Without another permission, it logs a warning."""

    def __init__(self, runtime_name: str, config: KubernetesConfig) -> None:
        self._config = config
        self._tracker = PodTracker(runtime_name, config.label_keys)
        namespaces = config.namespaces or (None,)
        self._pod_informers = [Informer(collection, Pod) for collection in config.pod_collections]
        self._node_cache = ObjectCache[Node](self._handle_node_change)
        self._quota_caches = [
            ObjectCache[ResourceQuota](self._invalidate_capacity) for _ in namespaces
        ]
        self._cached_informers: list[tuple[Informer[Any], ObjectCache[Any]]] = [
            (Informer(Collection("nodes"), Node), self._node_cache),
            *(
                (Informer(Collection("resourcequotas", namespace), ResourceQuota), cache)
                for namespace, cache in zip(namespaces, self._quota_caches, strict=True)
            ),
        ]
        self._is_capacity_outdated = False
        self._retry_times_by_resource: dict[str, float] = {}

    async def collect_events(self, context: CollectorContext) -> None:
        async with open_api_client(self._config.kubeconfig) as client:
            # Fails first if the required permission is missing.
            await client.read_resource_version(self._pod_informers[0].collection)
            identity = self._config.build_identity(await self._read_cluster_id(client))
            await context.register_source(identity)
            # Before the pods, because the state of a node decides the cause of an eviction.
            for informer, cache in self._cached_informers:
                with self._allow_forbidden(informer.collection):
                    await informer.list_objects(client, cache)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._update_capacity, context)
                for informer, cache in self._cached_informers:
                    tasks.start_soon(self._follow_cached_objects, client, informer, cache)
                for informer in self._pod_informers:
                    tasks.start_soon(self._follow_pods, context, client, identity, informer)

    def is_attempt_tracked(self, identifier: str, attempt: int) -> bool:
        return self._tracker.is_latest_attempt(identifier, attempt)

    async def reconcile_rows(self, context: CollectorContext, rows: Sequence[ContainerRow]) -> None:
        now_ms, namespaces = get_current_time_ms(), self._config.namespaces
        events = []
        untracked_rows: dict[str, list[ContainerRow]] = {}
        for row in rows:
            if self._tracker.is_tracked(row.identifier):
                events += self._tracker.reconcile_live_row(row.identifier, row.attempt, now_ms)
            elif (container_id := parse_identifier(row.identifier)) and (
                not namespaces or container_id.namespace in namespaces
            ):
                untracked_rows.setdefault(container_id.pod_uid, []).append(row)
        await context.send_events(events)
        if untracked_rows:
            await self._discard_existing_pods(untracked_rows)
        for batch in batched(untracked_rows.values(), PAGE_SIZE, strict=False):
            await context.send_events(
                [
                    self._tracker.build_not_found_event(row.identifier, row.attempt, now_ms)
                    for pod_rows in batch
                    for row in pod_rows
                ]
            )

    async def _discard_existing_pods(self, rows_by_uid: dict[str, list[ContainerRow]]) -> None:
        """Another collector may have reported a pod that is new, or outside this selector."""
        decoder = msgspec.json.Decoder(ApiObject)
        async with open_api_client(self._config.kubeconfig) as client:
            for collection in self._config.pod_collections:
                unfiltered = collection._replace(label_selector=None)
                async for page in client.iter_pages(unfiltered, metadata_only=True):
                    for raw in page.items or ():
                        rows_by_uid.pop(decoder.decode(raw).metadata.uid, None)

    async def _read_cluster_id(self, client: ApiClient) -> str | None:
        collection = Collection("namespaces")
        with self._allow_forbidden(collection), suppress(NotFoundError):
            return (await client.get_metadata(collection, "kube-system")).metadata.uid
        return None

    async def _follow_pods(
        self,
        context: CollectorContext,
        client: ApiClient,
        identity: SourceIdentity,
        informer: Informer[Pod],
    ) -> None:
        resolve_owners = partial(self._resolve_job_owners, client)
        handler = PodHandler(context, informer.collection, self._tracker, resolve_owners)
        while True:
            if informer.needs_list:
                await context.register_source(identity)
                await informer.list_objects(client, handler)
                # A short watch, so that a missing `watch` permission precedes any confirmation.
                await informer.watch_changes(client, handler, 1)
            else:
                await informer.watch_changes(client, handler, _POD_WATCH_TIMEOUT_SECONDS)
            as_of_ms = min_or_none([informer.watermark_ms for informer in self._pod_informers])
            if as_of_ms and not informer.needs_list:
                context.confirm_source(as_of_ms)

    async def _follow_cached_objects[T: ApiObject](
        self, client: ApiClient, informer: Informer[T], cache: ObjectCache[T]
    ) -> None:
        while True:
            with self._allow_forbidden(informer.collection):
                while True:
                    if informer.needs_list:
                        await informer.list_objects(client, cache)
                    await informer.watch_changes(client, cache, _CAPACITY_WATCH_TIMEOUT_SECONDS)
            await anyio.sleep(_FORBIDDEN_RETRY_SECONDS)

    async def _resolve_job_owners(self, client: ApiClient, pods: Sequence[Pod]) -> None:
        """Look up the owner of each new Job, which is usually a CronJob or nothing."""
        applications = self._tracker.applications_by_job_uid
        if len(applications) > _MAX_CACHED_JOBS:
            for uid in list(islice(applications, _MAX_CACHED_JOBS // 2)):
                del applications[uid]
        jobs = {
            owner.uid: (Collection("jobs", pod.metadata.namespace, None, "/apis/batch/v1"), owner)
            for pod in pods
            if (owner := pod.metadata.get_controller())
            and owner.kind == "Job"
            and owner.uid not in applications
        }
        pending_jobs = iter(jobs.values())

        async def read_jobs() -> None:
            for collection, owner in pending_jobs:
                if anyio.current_time() < self._retry_times_by_resource.get("jobs", 0):
                    return
                application = None
                with self._allow_forbidden(collection), suppress(NotFoundError):
                    job = await client.get_metadata(collection, owner.name)
                    application = (job.metadata.get_controller() or owner).name
                applications[owner.uid] = application

        if jobs:
            async with anyio.create_task_group() as tasks:
                for _ in range(min(len(jobs), _MAX_CONCURRENT_JOB_REQUESTS)):
                    tasks.start_soon(read_jobs)

    @contextmanager
    def _allow_forbidden(self, collection: Collection) -> Iterator[None]:
        try:
            yield
        except ForbiddenError as error:
            if collection.resource not in self._retry_times_by_resource:
                log.warning("continuing without an optional permission", error=str(error))
            retry_time = anyio.current_time() + _FORBIDDEN_RETRY_SECONDS
            self._retry_times_by_resource[collection.resource] = retry_time

    def _handle_node_change(self) -> None:
        nodes = self._node_cache.objects_by_uid.values()
        self._tracker.unreachable_nodes = {
            node.metadata.name for node in nodes if node.is_unreachable
        }
        self._invalidate_capacity()

    def _invalidate_capacity(self) -> None:
        self._is_capacity_outdated = True

    async def _update_capacity(self, context: CollectorContext) -> None:
        """Coalesces updates, since a quota's status changes with every pod."""
        previous: list[QueueCapacity] | None = None
        while True:
            if self._is_capacity_outdated:
                self._is_capacity_outdated = False
                nodes = list(self._node_cache.objects_by_uid.values())
                quotas = [q for cache in self._quota_caches for q in cache.objects_by_uid.values()]
                if (queues := build_queue_capacities(nodes, quotas)) != previous:
                    context.set_capacity(previous := queues)
            await anyio.sleep(_CAPACITY_UPDATE_INTERVAL_SECONDS)
