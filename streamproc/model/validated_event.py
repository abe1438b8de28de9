"""The event as the fold receives it: validated, in canonical units, and with a timestamp."""

from typing import Annotated, Any

from msgspec import Meta

from streamproc.common.errors import InvalidEventError
from streamproc.model.attributes import (
    MAX_ATTEMPT,
    MAX_LABEL_COUNT,
    MAX_REASON_BYTES,
    MAX_SIZE,
    MAX_TEXT_BYTES,
    AttributeKind,
    ContainerAttributes,
)
from streamproc.model.event import CauseName, StateName

LIVE_STATES = frozenset({"INIT", "NEW", "RUNNING", "SUSPEND"})

# msgspec counts characters, of up to four bytes each. The normalizer checks longer text in bytes.
_ShortText = Annotated[str, Meta(min_length=1, max_length=MAX_TEXT_BYTES // 4)]
_Milliseconds = Annotated[int, Meta(ge=10**11, lt=10**14)]
_ExitCode = Annotated[int, Meta(ge=-(2**31), lt=2**32)]  # Windows reports unsigned exit codes.
_Attempt = Annotated[int, Meta(ge=0, le=MAX_ATTEMPT)]
_Reason = Annotated[str, Meta(min_length=1, max_length=MAX_REASON_BYTES, pattern=r"\A[ -~]*\Z")]
_IntegerSize = Annotated[int, Meta(ge=0, le=MAX_SIZE)]
_FractionalSize = Annotated[float, Meta(ge=0, le=MAX_SIZE)]
_CANONICAL_TYPES = {
    AttributeKind.TEXT: _ShortText | None,
    AttributeKind.INTEGER: _IntegerSize | None,
    AttributeKind.NUMBER: _IntegerSize | _FractionalSize | None,
    AttributeKind.TEXT_MAP: Annotated[dict[str, str], Meta(max_length=MAX_LABEL_COUNT)] | None,
}


class Event(
    ContainerAttributes,
    attributes_after="diagnostics",
    attribute_types=_CANONICAL_TYPES,
    rename="camel",
    omit_defaults=True,
    forbid_unknown_fields=True,
    gc=False,
):
    """A record that decodes to this type is canonical, and needs no further validation.

    The fold resolves the runtime name, rounds `vcores` and `gpus`, and drops the exit code -1000.
    `timestamp` is 0 only until the deserializer assigns the default timestamp.
    """

    identifier: _ShortText
    state: StateName
    runtime_name: str | None = None
    timestamp: _Milliseconds = 0
    exit_code: _ExitCode | None = None
    diagnostics: str | None = None
    attempt: _Attempt = 0
    cause: CauseName | None = None
    reason: _Reason | None = None


type Rejection = tuple[Event, InvalidEventError]
type EventFields = tuple[Any, ...]
"""The result of `astuple(event)`. Compiled code indexes a tuple with no attribute lookup."""


def get_field_index(name: str) -> int:
    return Event.__struct_fields__.index(name)
