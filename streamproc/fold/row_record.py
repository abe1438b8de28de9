"""Rows in the form in which they are encoded and decoded."""

import msgspec

from streamproc.model.event import CauseName, StateName
from streamproc.model.row import ContainerRow

type Termination = tuple[int, str, str, int | None, str | None, str | None]
"""Timestamp, cause, state, exit code, diagnostics and reason."""


class RowRecord(ContainerRow):
    """The public row with strings in place of enums, which encode and compare faster."""

    container_state: StateName  # type: ignore[assignment]
    state: StateName  # type: ignore[assignment]
    cause: CauseName | None = None  # type: ignore[assignment]


decode_row = msgspec.json.Decoder(RowRecord).decode


def is_row_finished(value: bytes) -> bool:
    """Read the `containerState` field of a row's JSON, without decoding the other fields.

    The first match is that field: only strings precede it, and a quote in a string is escaped.
    """
    return value.startswith(b',"containerState":"COMPLETE"', value.find(b',"containerState":"'))
