"""A one-time read of the container table."""

from collections.abc import Callable

from streamproc.kafka.topic_reader import open_topic_reader
from streamproc.model.row import ContainerRow
from streamproc.query.database import Session
from streamproc.query.materializer import MaterializedView, load_view
from streamproc.query.paging import RowOrder, iter_timestamped_rows
from streamproc.query.prefiltered_view import PrefilteredView
from streamproc.query.row_filter import RowFilter
from streamproc.query.row_table import RowTable
from streamproc.query.selection import collect_queue_paths, select_rows
from streamproc.settings.schema import Settings
from streamproc.topics.decoding import TopicsNotFoundError
from streamproc.topics.names import ApplicationTopics
from streamproc.topics.snapshots import read_queues

DEFAULT_MEMORY_LIMIT_MB = 300


async def load_row_table(
    settings: Settings,
    value_filter: Callable[[bytes], object] | None = None,
    memory_limit_mb: int = DEFAULT_MEMORY_LIMIT_MB,
) -> RowTable:
    """Raises TopicsNotFoundError if `<name>.containers` does not exist."""
    async with open_topic_reader(settings, [ApplicationTopics(settings.name).containers]) as reader:
        if reader.missing_topics:
            raise TopicsNotFoundError(settings)
        table = RowTable(memory_limit_mb)
        view: MaterializedView = PrefilteredView(table, value_filter) if value_filter else table
        await load_view(view, reader.read_to_end())
    return table


async def read_timestamped_rows(
    settings: Settings, row_filter: RowFilter
) -> list[tuple[ContainerRow, int]]:
    """Return the unexpired rows that match, newest first, each with its record's timestamp."""
    queues = await read_queues(settings) if row_filter.queue or row_filter.subtree else []
    table = await load_row_table(settings, row_filter.build_prefilter())

    def list_rows(session: Session) -> list[tuple[ContainerRow, int]]:
        selection = select_rows(session, "current_rows", row_filter, collect_queue_paths(queues))
        return list(iter_timestamped_rows(selection, RowOrder()))

    return await table.database.run_session(list_rows)


async def read_rows(settings: Settings, row_filter: RowFilter) -> list[ContainerRow]:
    """Return the unexpired rows that match `row_filter`, newest first."""
    return [row for row, _ in await read_timestamped_rows(settings, row_filter)]
