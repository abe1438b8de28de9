"""A few flushed rows, which are encoded while they are still in the processor's cache."""

import msgspec

from streamproc.fold.row_record import RowRecord

PAGE_ROW_COUNT = 256
_encode_into = msgspec.json.Encoder().encode_into


class RowPage:
    def __init__(self) -> None:
        self.keys: list[bytes] = []
        self.records: list[RowRecord] = []
        self.hashes: list[int] = []
        """The hash of each key, for finished rows only."""

    def encode_values(self) -> list[bytes]:
        """Copying from one reused buffer is faster than `encode`, which grows each result."""
        records: list[RowRecord] = self.records
        buffer, values = bytearray(), []
        for record in records:
            _encode_into(record, buffer)
            values.append(b"" + buffer)
        return values
