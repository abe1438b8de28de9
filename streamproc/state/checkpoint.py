"""The records of `<name>.checkpoints` and `<name>.rerouted`.

A checkpoint record's key is a JSON array that starts with its kind. Every value, in both topics,
is the MessagePack array [format version, content].

| Key                                | Content                                   |
| ["totals", runtime]                | RuntimeTotals                             |
| ["usage", runtime, queue, label]   | Usage, while the queue has live rows      |
| ["activity", runtime, start]       | TerminationBucket                         |
| ["expired", number]                | Little-endian 64-bit hashes of row keys   |
| ["inherited", number]              | The same, from before a restore; shard 0  |
| ["origin"]                         | RestoreOrigin, after a restore or reshard |
| ["forget"]                         | ForgetRequest, until the shard applies it |
| ["forget-outputs"]                 | The same, for the summarizer; shard 0     |
| ["forgotten", request ID]          | ForgetMarker                              |
| ["position"]                       | ShardCheckpoint, last in each transaction |
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any, Self

import msgspec

from streamproc.common.errors import InvalidStateError
from streamproc.common.format_version import require_format_version
from streamproc.fold.buckets import TerminationBucket
from streamproc.fold.totals import QueueKey, RuntimeTotals, Usage
from streamproc.model.validated_event import Event
from streamproc.state.store import ChangeSet

FORMAT_VERSION = 2
CHECKPOINT_KEY = b'["position"]'
FORGET_REQUEST_KEY = b'["forget"]'
FORGET_OUTPUTS_KEY = b'["forget-outputs"]'

_MAX_EVENTS_PER_RECORD = 500
_MAX_REPARTITION_RECORD_BYTES = 256 * 1024
_encode_key = msgspec.json.Encoder().encode
_encode_value = msgspec.msgpack.Encoder().encode
_decode_envelope = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw]).decode
decode_key = msgspec.json.Decoder(list[Any]).decode


class InputOffsets(msgspec.Struct):
    topic_id: str | None
    """Distinguishes the topic from a recreated topic of the same name."""
    offsets: dict[int, int] = msgspec.field(default_factory=dict)
    """The next offset to read, by partition."""
    leader_epochs: dict[int, list[tuple[int, int]]] = msgspec.field(default_factory=dict)
    """By partition, the last few leader epochs that were read, each with its first offset."""


class CompletionsState(msgspec.Struct):
    """Which finished rows the shard's partition of `completions` has received."""

    topic_id: str | None = None
    is_current: bool = False
    """True if it has every finished row. Otherwise it has those up to the cursor."""
    cursor_ms: int = 0
    cursor_key: bytes | None = None
    """The last written key among the rows that changed at `cursor_ms`. None means all of them."""
    seed_until_ms: int | None = None
    """The partition already had the rows that changed from this time on."""
    complete_since_ms: int = 0
    """A row that last changed before this time may have expired without being written."""


class ShardCheckpoint(msgspec.Struct):
    """A shard's offsets at a commit. The counts are cumulative."""

    written_at: int = 0
    inputs: dict[str, InputOffsets] = msgspec.field(default_factory=dict)
    repartition_offset: int = msgspec.field(name="rerouted_offset", default=0)
    """The next offset to read in this shard's partition of `rerouted`."""
    repartition_end_offsets: dict[int, int] = msgspec.field(name="forwarded", default_factory=dict)
    """For each other shard, the offset after the last record that this shard sent to it."""
    row_count: int = msgspec.field(name="rows", default=0)
    min_row_timestamp: int = 0
    """No row's latest record is older, so a restore skips the earlier part of `containers`."""
    input_watermark_ms: int | None = msgspec.field(name="input_as_of", default=None)
    """Everything that this shard's inputs held at this time has been folded or repartitioned."""
    lag: int = 0
    dead_letter_counts: dict[str, int] = msgspec.field(name="dead_letters", default_factory=dict)
    null_value_count: int = msgspec.field(name="null_values", default=0)
    repartitioned_event_count: int = msgspec.field(name="rerouted", default=0)
    missed_offset_count: int = msgspec.field(name="missed", default=0)
    recreated_input_count: int = msgspec.field(name="inputs_recreated", default=0)
    """Input topics that were recreated, and input partitions that were truncated."""
    stall_causes: list[str] = msgspec.field(default_factory=list)
    """Why the shard cannot catch up with its input, as messages for the user."""
    completions: CompletionsState = msgspec.field(default_factory=CompletionsState)
    early_rows_written_at: int = 0
    """The timestamp of the commit's rows that were encoded before `written_at`, if any."""


class RestoreOrigin(msgspec.Struct):
    """What a restored or resharded shard must know about the state that it came from."""

    inherited_keys_id: int
    """A digest of the inherited hashes, or 0 if there are none."""
    has_evicted_keys: bool
    has_recreated_input: bool
    complete_since_ms: int
    """A finished row that last changed before this time may have expired."""


class ForgetRequest(msgspec.Struct):
    request_id: int
    """Greater than that of every earlier request."""
    runtime_hashes: frozenset[int]
    """From `hash_runtime_name`, so that the request has a bounded size and retains no name."""


class ForgetMarker(msgspec.Struct):
    """Records that a shard has applied a `ForgetRequest`."""

    runtime_hashes: frozenset[int]
    expired_position: int
    """The runtimes' expired keys before this position no longer match. Position 0 is the start of
    expired block 0, and inherited keys have negative positions."""
    input_end_offsets: dict[str, dict[int, int]]
    """Every event that was forgotten precedes these offsets."""


class _RepartitionedEvent(Event, attributes_after="reason"):
    """An event that its first shard has validated, so that no limit applies again."""

    identifier: str
    timestamp: int = 0
    reason: str | None = None


_DECODERS: dict[str, Callable[[msgspec.Raw], Any]] = {
    kind: msgspec.msgpack.Decoder(content_type).decode
    for kind, content_type in {
        "totals": RuntimeTotals,
        "usage": Usage,
        "activity": TerminationBucket,
        "expired": bytes,
        "position": ShardCheckpoint,
        "origin": RestoreOrigin,
        "forget": ForgetRequest,
        "forgotten": ForgetMarker,
        "rerouted": list[_RepartitionedEvent],
    }.items()
}


@dataclass
class ShardSnapshot:
    """All of one shard's checkpoint records, decoded."""

    checkpoint: ShardCheckpoint | None = None
    totals: dict[str, RuntimeTotals] = field(default_factory=dict)
    usage: dict[tuple[str, QueueKey], Usage] = field(default_factory=dict)
    termination_buckets: dict[tuple[str, int], TerminationBucket] = field(default_factory=dict)
    expired_blocks: dict[int, bytes] = field(default_factory=dict)
    inherited_blocks: dict[int, bytes] = field(default_factory=dict)
    origin: RestoreOrigin | None = None
    forget_request: ForgetRequest | None = None
    forget_outputs_request: ForgetRequest | None = None
    forget_markers: dict[int, ForgetMarker] = field(default_factory=dict)

    @classmethod
    def decode_records(cls, latest: dict[bytes, bytes]) -> Self:
        """Decode the `latest` value of each key."""
        snapshot = cls()
        for key, value in latest.items():
            match split_key(key, value):
                case ["position"]:
                    snapshot.checkpoint = decode_value("position", value)
                case ["totals", runtime]:
                    snapshot.totals[runtime] = decode_value("totals", value)
                case ["usage", runtime, queue, label]:
                    snapshot.usage[runtime, (queue, label)] = decode_value("usage", value)
                case ["activity", runtime, start]:
                    snapshot.termination_buckets[runtime, start] = decode_value("activity", value)
                case ["expired", number]:
                    snapshot.expired_blocks[number] = decode_value("expired", value)
                case ["inherited", number]:
                    snapshot.inherited_blocks[number] = decode_value("expired", value)
                case ["origin"]:
                    snapshot.origin = decode_value("origin", value)
                case ["forget"]:
                    snapshot.forget_request = decode_value("forget", value)
                case ["forget-outputs"]:
                    snapshot.forget_outputs_request = decode_value("forget", value)
                case ["forgotten", request_id]:
                    snapshot.forget_markers[request_id] = decode_value("forgotten", value)
        return snapshot


def encode_value(content: object) -> bytes:
    return _encode_value((FORMAT_VERSION, content))


def decode_value(kind: str, value: bytes) -> Any:
    try:
        version, content = _decode_envelope(value)
        require_format_version(version, FORMAT_VERSION)
        return _DECODERS[kind](content)
    except msgspec.DecodeError as error:
        raise _build_unrecognized_record_error(error) from None


def split_key(key: bytes | None, value: bytes | None) -> list[Any]:
    """Return the parts of `key`, after checking that this release can read `value`."""
    try:
        if value is not None:
            require_format_version(_decode_envelope(value)[0], FORMAT_VERSION)
        return decode_key(key or b"")
    except msgspec.DecodeError as error:
        raise _build_unrecognized_record_error(error) from None


def _build_unrecognized_record_error(error: Exception) -> InvalidStateError:
    return InvalidStateError(
        f"a state topic holds a record that this release did not write ({error}); upgrade "
        "streamproc if a newer one did, or else run `streamproc reset` to refold the input"
    )


def encode_changes(changes: ChangeSet) -> dict[bytes, bytes | None]:
    """Return the checkpoint records for `changes`, without the `ShardCheckpoint`."""
    contents: dict[tuple[object, ...], object] = {
        **{("totals", runtime): totals for runtime, totals in changes.totals.items()},
        **{
            ("usage", runtime, *queue_key): usage
            for runtime, usage_by_queue in changes.usage.items()
            for queue_key, usage in usage_by_queue.items()
        },
        **{("activity", *key): bucket for key, bucket in changes.termination_buckets.items()},
        **{("expired", number): block for number, block in changes.expired_blocks.items()},
    }
    return encode_records(contents)


def encode_records(contents: Mapping[tuple[object, ...], object]) -> dict[bytes, bytes | None]:
    """Encode the keys and values of `contents`. None becomes a tombstone."""
    return {
        _encode_key(key): None if content is None else encode_value(content)
        for key, content in contents.items()
    }


def encode_repartitioned_events(events: list[Event]) -> Iterator[bytes]:
    """Yield records of `rerouted`, each with many events and of bounded size."""
    for batch in batched(events, _MAX_EVENTS_PER_RECORD, strict=False):
        yield from _encode_within_limit(batch)


def _encode_within_limit(events: Sequence[Event]) -> Iterator[bytes]:
    record = encode_value(events)
    if len(record) <= _MAX_REPARTITION_RECORD_BYTES or len(events) == 1:
        yield record
    else:
        yield from _encode_within_limit(events[: len(events) // 2])
        yield from _encode_within_limit(events[len(events) // 2 :])
