"""Drives a state store as a shard does, with lists for the topics and a manual clock."""

import json
from itertools import dropwhile

import msgspec

from streamproc.fold.causes import CauseClassifier
from streamproc.fold.limits import CardinalityLimits
from streamproc.fold.totals import build_summary
from streamproc.serde import EventDeserializer
from streamproc.state.checkpoint import (
    CHECKPOINT_KEY,
    ShardCheckpoint,
    ShardSnapshot,
    encode_changes,
    encode_value,
)
from streamproc.state.restore import RowChangelog
from streamproc.state.store import RetentionPolicy, ShardStateStore
from tests.support.reference_fold import get_row_id
from tests.support.streams import START_MS

UNLIMITED_RETENTION = RetentionPolicy(max_age_ms=10**12, max_finished=10**9, max_expired=10**9)


def build_event(state, offset_ms=0, identifier="c1", **fields):
    return {"identifier": identifier, "state": state, "timestamp": START_MS + offset_ms, **fields}


def decode_events(events):
    values = [json.dumps(event).encode() for event in events]
    decoded = EventDeserializer().deserialize_batch(values, lambda _: START_MS)
    assert not decoded.rejected
    return decoded.events


class ListRowSink:
    """Collects the records of one commit."""

    def __init__(self):
        self.keys, self.values, self.timestamps, self.completions = [], [], [], []

    def add_finished_rows(self, keys, values, now_ms):
        self.add_other_records(keys, values, now_ms)
        self.completions += zip(keys, values, strict=True)

    def add_other_records(self, keys, values, now_ms):
        self.keys += keys
        self.values += values
        self.timestamps += [now_ms] * len(keys)


class StoreTestDriver:
    def __init__(self, retention=UNLIMITED_RETENTION, limits=None, cause_rules=(), **sharding):
        self.now_ms = START_MS
        self.retention = retention
        self.row_log = []
        self._sink = ListRowSink()
        self.checkpoints = {}
        self._create_store = lambda: ShardStateStore(
            "default", limits or CardinalityLimits(), CauseClassifier(cause_rules), **sharding
        )
        self.store = self._create_store()

    def apply_events(self, events):
        unapplied = self.store.apply_events(decode_events(events))
        self.store.flush_full_pages(self.now_ms, self._sink)
        return unapplied

    def commit(self, events=()):
        """Apply `events`, flush, and return the `ListRowSink`."""
        self.apply_events(events)
        sink, self._sink = self._sink, ListRowSink()
        changes = self.store.flush_changes(self.now_ms, self.retention, sink)
        self.row_log += zip(sink.keys, sink.values, sink.timestamps, strict=True)
        self.checkpoints |= encode_changes(changes)
        checkpoint = ShardCheckpoint(
            row_count=len(self.store),
            min_row_timestamp=self.store.find_min_row_timestamp(self.now_ms),
        )
        self.checkpoints[CHECKPOINT_KEY] = encode_value(checkpoint)
        return sink

    def read_snapshot(self):
        latest = {key: value for key, value in self.checkpoints.items() if value}
        return ShardSnapshot.decode_records(latest)

    def restore_store(self):
        self.store, self._sink = self._create_store(), ListRowSink()
        changelog, snapshot = RowChangelog(), self.read_snapshot()
        min_ms = snapshot.checkpoint.min_row_timestamp if snapshot.checkpoint else 0
        changelog.add_records(dropwhile(lambda record: record[2] < min_ms, self.row_log))
        list(changelog.restore_store(self.store, snapshot))

    def read_rows(self):
        latest = {key: value for key, value, _ in self.row_log}
        rows = [json.loads(value) for value in latest.values() if value]
        return {get_row_id(row): row for row in rows}

    def read_summaries(self):
        totals = self.read_snapshot().totals
        return {name: msgspec.to_builtins(build_summary(name, totals[name])) for name in totals}
