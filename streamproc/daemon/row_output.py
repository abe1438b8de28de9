"""Encodes the rows of each commit for `<name>.containers` and `<name>.completions`."""

from collections.abc import Callable, Sequence

from streamproc.kafka.batch_encoder import BatchEncoder, EncodedBatch

_MAX_PENDING_ROW_COUNT = 2048


class RowOutput:
    """A `RowSink`. Finished rows have their own batches, which both topics share."""

    def __init__(self, create_encoder: Callable[[], BatchEncoder]) -> None:
        self._finished_rows = create_encoder()
        self._other_records = create_encoder()
        self._pending_keys: list[bytes] = []
        self._pending_values: list[bytes] = []
        self._pending_timestamps: list[int] = []

    def add_finished_rows(self, keys: list[bytes], values: list[bytes], now_ms: int) -> None:
        # A batch's buffer grows in place only if nothing else is allocated while it is filled.
        self._pending_keys += keys
        self._pending_values += values
        self._pending_timestamps += [now_ms] * len(keys)
        if len(self._pending_keys) >= _MAX_PENDING_ROW_COUNT:
            self._encode_pending_rows()

    def add_other_records(
        self, keys: list[bytes], values: Sequence[bytes | None], now_ms: int
    ) -> None:
        self._other_records.add_records(keys, values, now_ms)

    def finish_batches(self) -> tuple[list[EncodedBatch], list[EncodedBatch]]:
        """Return the batches for `containers` and for `completions`."""
        self._encode_pending_rows()
        finished = self._finished_rows.finish_batches()
        # Tombstones come last, because a row can finish and expire in one commit.
        return [*finished, *self._other_records.finish_batches()], finished

    def _encode_pending_rows(self) -> None:
        self._finished_rows.add_records(
            self._pending_keys, self._pending_values, self._pending_timestamps
        )
        self._pending_keys, self._pending_values, self._pending_timestamps = [], [], []
