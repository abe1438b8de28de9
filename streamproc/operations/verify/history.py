"""What an application's past implies for its rows: settings, limits, expiry and `forget`."""

from collections import defaultdict
from functools import lru_cache

import numpy as np

from streamproc.common.errors import InvalidEventError
from streamproc.fold.causes import CauseClassifier
from streamproc.fold.sharding import compute_partitions
from streamproc.kafka.records import TopicPartition
from streamproc.model.row import build_row_key_prefix
from streamproc.model.runtime_name import get_explicit_runtime_name, validate_runtime_name
from streamproc.model.validated_event import Event
from streamproc.operations.checkpoints import get_shard_checkpoint
from streamproc.operations.snapshot.contents import SnapshotHeader
from streamproc.operations.snapshot.expired_keys import has_evicted_keys, merge_end_offsets
from streamproc.operations.snapshot.redistribution import has_recreated_input
from streamproc.state.finished_rows import decode_hash_blocks, hash_runtime_name
from streamproc.state.hash_index import Hashes


class ApplicationHistory:
    def __init__(self, header: SnapshotHeader) -> None:
        self.shards = shards = header.decode_shards()
        revisions = header.decode_metadata_history()
        self.default_runtimes = {metadata.default_runtime for metadata in revisions}
        self.has_changed_timezone = len({metadata.timezone for metadata in revisions}) > 1
        rule_sets = dict.fromkeys(tuple(metadata.cause_rules) for metadata in revisions)
        self.classifiers = [CauseClassifier(rules) for rules in rule_sets]
        self.upgraded_at_ms: float = -np.inf
        """Until this time, a release with format 1 folded the events."""
        if any(metadata.version == 1 for metadata in revisions):
            records = zip(revisions, header.metadata_records, strict=True)
            upgrade_times = (time for metadata, (_, time) in records if metadata.version > 1)
            self.upgraded_at_ms = min(upgrade_times, default=np.inf)
        self.has_evicted_keys = has_evicted_keys(shards)
        self.has_recreated_input = has_recreated_input(shards)
        self.rejection_reasons = {
            reason for shard in shards for reason in get_shard_checkpoint(shard).dead_letter_counts
        }
        self._forget_offsets: dict[TopicPartition, dict[int, int]] = defaultdict(dict)
        for request_id, marker in sorted(shards[0].forget_markers.items()):
            end_offsets = merge_end_offsets([shard.forget_markers[request_id] for shard in shards])
            for topic, offsets in end_offsets.items():
                for partition, offset in offsets.items():
                    self._forget_offsets[TopicPartition(topic, partition)] |= dict.fromkeys(
                        marker.runtime_hashes, offset
                    )
        self._max_forget_offsets = {
            partition: max(offsets.values(), default=0)
            for partition, offsets in self._forget_offsets.items()
        }

    def has_forgotten_events(self, partition: TopicPartition, offset: int) -> bool:
        """Return True if `forget` may have removed an event at or after `offset`."""
        return offset < self._max_forget_offsets.get(partition, 0)

    def precedes_forget(self, runtime_name: str, partition: TopicPartition, offset: int) -> bool:
        """Such an event was forgotten, unless the daemon had not yet folded it."""
        return offset < self._forget_offsets[partition].get(hash_runtime_name(runtime_name), 0)

    def may_exceed_runtime_limit(
        self, runtime_name: str, event: Event, partition: TopicPartition, offset: int
    ) -> bool:
        """A rejected runtime has no totals, unless a later `forget` made room for it."""
        if "too_many_runtimes" not in self.rejection_reasons:
            return False
        (owner,) = compute_partitions([event.identifier.encode()], len(self.shards))
        return runtime_name not in self.shards[owner].totals or self.has_forgotten_events(
            partition, offset
        )

    def remove_expired_hashes(self, hashes: Hashes) -> Hashes:
        for shard in self.shards:
            for blocks in (shard.expired_blocks, shard.inherited_blocks):
                hashes = hashes[~np.isin(hashes, decode_hash_blocks(blocks))]
        return hashes


def find_runtime_name(event: Event, default_runtime: str) -> str:
    """Return the runtime of the row of `event`, or "" if its name is invalid."""
    try:
        return _resolve_valid_name(
            get_explicit_runtime_name(event.runtime_name, event.identifier), default_runtime
        )
    except InvalidEventError:
        return ""


def compute_row_keys(events: list[Event], default_runtime: str) -> list[bytes]:
    return [
        (
            build_row_key_prefix(find_runtime_name(event, default_runtime), event.attempt)
            + event.identifier
        ).encode()
        for event in events
    ]


@lru_cache(maxsize=16_384)
def _resolve_valid_name(name: str | None, default_runtime: str) -> str:
    """Raises InvalidEventError if `name` is too long, which keeps it out of the cache."""
    return validate_runtime_name(name) or default_runtime
