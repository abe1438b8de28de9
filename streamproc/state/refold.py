"""Folds the events of one container, outside any state store."""

from collections.abc import Sequence

from msgspec.structs import astuple

from streamproc.fold.causes import CauseClassifier
from streamproc.fold.limits import CardinalityLimits
from streamproc.fold.merge import Row, RuntimeState, ShardContext, merge_events
from streamproc.fold.row_record import RowRecord
from streamproc.fold.totals import RuntimeTotals
from streamproc.model.validated_event import Event


def refold_row(
    runtime_name: str,
    events: Sequence[Event],
    classifier: CauseClassifier,
    initial_row: RowRecord | None = None,
) -> RowRecord:
    """Fold `events` into a copy of `initial_row`, or into a new row. One of them must exist."""
    context = ShardContext(classifier, CardinalityLimits(), 1)
    runtime = RuntimeState(runtime_name, context, RuntimeTotals())
    if initial_row:
        runtime.load_finished_row(initial_row, 0, 0)
    # A key hash in place of a row makes `merge_events` look the row up, or create it.
    rows: list[Row | int | None] = [0] * len(events)
    merge_events(list(map(astuple, events)), [runtime] * len(events), rows)
    container = initial_row or events[0]
    record = runtime.get_record(container.identifier, container.attempt)
    assert record is not None
    return record
