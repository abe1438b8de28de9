"""Finds the runtime and the row of each event in a batch."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cython
from msgspec.structs import astuple
from xxhash import xxh3_64_intdigest

from streamproc.common.errors import InvalidEventError
from streamproc.fold.merge import Row, RuntimeState, find_rows
from streamproc.fold.row_record import decode_row
from streamproc.fold.sharding import compute_partition
from streamproc.model.row import build_row_key_prefix
from streamproc.model.runtime_name import get_explicit_runtime_name
from streamproc.model.validated_event import Event, EventFields, Rejection, get_field_index
from streamproc.state.finished_rows import FinishedRowStore

_IDENTIFIER = cython.declare(cython.int, get_field_index("identifier"))
_RUNTIME_NAME = cython.declare(cython.int, get_field_index("runtime_name"))
_ATTEMPT = cython.declare(cython.int, get_field_index("attempt"))


@dataclass(slots=True)
class UnappliedEvents:
    rejected: list[Rejection] = field(default_factory=list)
    """Events that exceed a limit. At the queue limit, the rest of the event was applied."""
    events_by_target_shard: dict[int, list[Event]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """Events for the containers of other shards."""


class RowLookup:
    """Looks up a batch in stages, so that the processor overlaps the cache misses of a stage."""

    def __init__(
        self,
        open_runtime: Callable[[str | None], RuntimeState],
        finished_rows: FinishedRowStore,
        shard: int,
        shard_count: int,
    ) -> None:
        """`open_runtime` takes a name as events spell it, and may raise `InvalidEventError`."""
        self.active_runtimes: dict[str | None, RuntimeState] = {}
        """The runtimes that events have named since the last flush, by each spelling."""
        self._open_runtime = open_runtime
        self._finished_rows = finished_rows
        self._shard = shard
        self._shard_count = shard_count

    def find_runtimes(
        self, events: list[Event], unapplied: UnappliedEvents
    ) -> tuple[list[Event], list[EventFields], list[RuntimeState]]:
        """Return the events whose runtime is valid, and the fields and the runtime of each."""
        active_runtimes: dict[str | None, RuntimeState] = self.active_runtimes
        valid_events, all_fields, runtimes = [], [], []
        for event in events:
            fields: tuple[Any, ...] = astuple(event)
            name = get_explicit_runtime_name(fields[_RUNTIME_NAME], fields[_IDENTIFIER])
            runtime = active_runtimes.get(name)
            if runtime is None:
                try:
                    runtime = active_runtimes[name] = self._open_runtime(name)
                except InvalidEventError as error:
                    unapplied.rejected.append((event, error))
                    continue
            valid_events.append(event)
            all_fields.append(fields)
            runtimes.append(runtime)
        return valid_events, all_fields, runtimes

    def find_rows(
        self,
        events: list[Event],
        all_fields: list[EventFields],
        runtimes: list[RuntimeState],
        unapplied: UnappliedEvents,
    ) -> list[Row | int | None]:
        """Return the `rows` argument of `merge_events`."""
        index: cython.Py_ssize_t
        rows: list[Row | int | None] = find_rows(all_fields, runtimes)
        # A container that is not live belongs to another shard, has finished, or is new.
        shard: cython.int = self._shard
        shard_count: cython.int = self._shard_count
        owned_indexes, hashes = [], []
        for index, row in enumerate(rows):
            if row is not None:
                continue
            fields: tuple[Any, ...] = all_fields[index]
            identifier: str = fields[_IDENTIFIER]
            encoded = identifier.encode()
            if shard_count > 1 and (owner := compute_partition(encoded, shard_count)) != shard:
                unapplied.events_by_target_shard[owner].append(events[index])
                continue
            prefix: bytes = runtimes[index].key_prefix
            if attempt := fields[_ATTEMPT]:
                prefix = build_row_key_prefix(runtimes[index].name, attempt).encode()
            rows[index] = key_hash = xxh3_64_intdigest(prefix + encoded)
            owned_indexes.append(index)
            hashes.append(key_hash)
        if not hashes:
            return rows
        reloaded_rows: dict[int, Row] = {}
        for hash_index, number in self._finished_rows.find_sequence_numbers(hashes).items():
            index = owned_indexes[hash_index]
            if number in reloaded_rows:
                rows[index] = reloaded_rows[number]
            elif (value := self._finished_rows.get_value(number)) is None:
                if not self._finished_rows.is_forgotten(runtimes[index].name, number):
                    runtimes[index].totals.ignored_event_count += 1
                    rows[index] = None
            else:
                row = runtimes[index].load_finished_row(
                    decode_row(value), hashes[hash_index], number
                )
                rows[index] = reloaded_rows[number] = row
        return rows
