import msgspec

from streamproc.collectors.kubernetes import informer as informer_module
from streamproc.collectors.kubernetes.client import Collection, Page, decode_watch_events
from streamproc.collectors.kubernetes.informer import Informer
from streamproc.collectors.kubernetes.objects import ApiObject


class BackloggedClient:
    """Each watch times out after 200 of the changes up to `current_version`."""

    current_version = last_change_version = 0

    async def iter_pages(self, _):
        yield msgspec.convert({"metadata": {"resourceVersion": "0"}}, Page)

    async def read_resource_version(self, _):
        return str(self.current_version)

    async def watch_collection(self, _, resource_version, timeout_seconds):
        versions = range(int(resource_version) + 1, self.last_change_version + 1)[:200]
        events = [
            {"type": "MODIFIED", "object": {"metadata": {"resourceVersion": str(version)}}}
            for version in versions
        ]
        yield decode_watch_events(msgspec.json.Encoder().encode_lines(events))


class DiscardingHandler:
    async def replace_objects(self, pages):
        async for _ in pages:
            pass

    async def apply_changes(self, changes):
        pass


async def test_watermark_does_not_pass_changes_that_a_watch_has_yet_to_deliver(monkeypatch):
    monkeypatch.setattr(informer_module, "_MIN_CYCLE_SECONDS", 0)
    client, handler = BackloggedClient(), DiscardingHandler()
    informer, watermarks_ms = Informer(Collection("pods"), ApiObject), []
    await informer.list_objects(client, handler)
    # The last versions belong to other collections, so the watch never reaches them.
    for now_ms, current_version in [(1000, 0), (2000, 350), (3000, 700), (4000, 900), (5000, 990)]:
        monkeypatch.setattr(informer_module, "get_current_time_ms", lambda now_ms=now_ms: now_ms)
        client.current_version = current_version
        client.last_change_version = min(current_version, 650)
        await informer.watch_changes(client, handler, 5)
        watermarks_ms.append(informer.watermark_ms)
    assert watermarks_ms == [1000, 1000, 2000, 2000, 5000]
