"""Reads the output of `docker events --format '{{json .}}'`."""

import codecs
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from streamproc.collectors.adapter import CollectorContext
from streamproc.collectors.docker.responses import EngineEvent
from streamproc.collectors.docker.tracker import ContainerTracker
from streamproc.collectors.log_files import read_blocks
from streamproc.collectors.sinks import send_batches
from streamproc.common.errors import StreamprocError
from streamproc.common.formatting import format_count
from streamproc.model.event import ResourceStatusEvent


async def collect_event_file(
    path: Path, label_keys: Sequence[str], context: CollectorContext
) -> None:
    """Send the events of all valid lines, and then raise `StreamprocError` if any is invalid."""
    await send_batches(_convert_file(path, ContainerTracker(context.runtime, label_keys)), context)


def _convert_file(path: Path, tracker: ContainerTracker) -> Iterator[list[ResourceStatusEvent]]:
    decoder = msgspec.json.Decoder(EngineEvent)
    line_number = invalid_count = 0
    first_error = ""
    for block in read_blocks(path):
        events = []
        for line in block.splitlines():
            line_number += 1
            try:
                if content := line.removeprefix(codecs.BOM_UTF8).strip():
                    events += tracker.apply_event(decoder.decode(content))
            except (ValueError, RecursionError) as error:
                invalid_count += 1
                first_error = first_error or f"line {line_number}: {error}"
        yield events
    if invalid_count:
        raise StreamprocError(
            f"{path}: skipped {format_count(invalid_count, 'line')}; expected the output of "
            f"`docker events --format '{{{{json .}}}}'`; {first_error}"
        )
