# cython: annotation_typing=False
"""How an event names its runtime, and which runtime names are valid."""

from typing import Protocol

from streamproc.common.errors import InvalidEventError
from streamproc.model.attributes import MAX_TEXT_BYTES

MAX_RUNTIME_BYTES = 128


class _NamedEvent(Protocol):
    @property
    def identifier(self) -> str: ...
    @property
    def runtime_name(self) -> str | None: ...


def normalize_runtime_name(name: str | None) -> str:
    """Return `name` as rows carry it: trimmed and in lower case. "" means the default runtime."""
    return (name or "").strip().lower()


def validate_runtime_name(name: str | None) -> str:
    """Normalize `name`, and raise `InvalidEventError` if it is too long."""
    normalized = normalize_runtime_name(name)
    if len(normalized.encode()) > MAX_RUNTIME_BYTES or len(name or "") > MAX_TEXT_BYTES:
        raise InvalidEventError(
            "invalid_field", f"runtimeName: longer than {MAX_RUNTIME_BYTES} bytes"
        )
    return normalized


def get_explicit_runtime_name(runtime_name: str | None, identifier: str) -> str | None:
    """Return None if an event names no runtime. REEF's builder then copies the identifier."""
    return None if runtime_name == identifier else runtime_name


def encode_explicit_runtime_name(runtime_name: str, identifier: str) -> str:
    """Return the `runtimeName` that selects `runtime_name`, even if it equals `identifier`."""
    return f"{runtime_name} " if runtime_name == identifier else runtime_name


def resolve_runtime_name(event: _NamedEvent, default_runtime: str) -> str:
    """Return the runtime of the row of `event`. Raises `InvalidEventError`."""
    name = get_explicit_runtime_name(event.runtime_name, event.identifier)
    return validate_runtime_name(name) or default_runtime
