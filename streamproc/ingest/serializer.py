"""Serializes a validated event as canonical JSON, which the daemon decodes on its fast path."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from streamproc.fold.diagnostics import compact_diagnostics
from streamproc.model.attributes import MAX_TEXT_BYTES
from streamproc.model.cause_rule import CauseRule
from streamproc.model.runtime_name import (
    MAX_RUNTIME_BYTES,
    get_explicit_runtime_name,
    validate_runtime_name,
)
from streamproc.model.validated_event import Event
from streamproc.serde import RejectionReason
from streamproc.serde.timestamps import MIN_EPOCH_MILLISECONDS

# A character has at most four bytes in UTF-8.
_MAX_UNCHECKED_RUNTIME_LENGTH = MAX_RUNTIME_BYTES // 4
_encode_json = msgspec.json.Encoder().encode


def serialize_event(
    event: Event, max_record_bytes: int, cause_rules: Sequence[CauseRule] = ()
) -> bytes:
    """Return the record for `event`. A timestamp of 0 is omitted.

    Cause rules need the full diagnostics, so they are compacted only if the record would exceed
    `max_record_bytes`. Raises `InvalidEventError` if it still does, or the runtime name is invalid.
    """
    runtime_name = get_explicit_runtime_name(event.runtime_name, event.identifier)
    if runtime_name and len(runtime_name) > _MAX_UNCHECKED_RUNTIME_LENGTH:
        validate_runtime_name(runtime_name)
    if 0 < event.timestamp < MIN_EPOCH_MILLISECONDS:
        # The deserializer interprets a value in this range as seconds.
        event = replace(event, timestamp=event.timestamp / 1000)
    value = _encode_json(event)
    if len(value) + MAX_TEXT_BYTES > max_record_bytes:
        key_bytes = len(event.identifier.encode())
        if event.diagnostics and len(value) + key_bytes > max_record_bytes:
            diagnostics = compact_diagnostics(event.diagnostics, cause_rules)
            value = _encode_json(replace(event, diagnostics=diagnostics))
        if (record_bytes := len(value) + key_bytes) > max_record_bytes:
            raise RejectionReason.TOO_LARGE.build_error(
                f"the event has {record_bytes:,} bytes, and the topic allows {max_record_bytes:,}"
            )
    return value
