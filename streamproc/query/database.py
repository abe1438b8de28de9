"""An embedded DuckDB database whose work runs in worker threads, with bounded memory and time."""

import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext, suppress
from typing import Any

import anyio
import anyio.to_thread
lazy import duckdb

from streamproc.common.errors import StreamprocError

_PLACEHOLDER_PATTERN = re.compile(r"\$(p\d+)")
_FETCH_SIZE = 2048


class QueryLimitError(StreamprocError):
    """A query exceeded its timeout or the memory limit."""


class Session:
    """A connection for one thread. Users' values reach SQL only through `bind_value`."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection
        self._values: dict[str, object] = {}
        self._is_interrupted = False

    def bind_value(self, value: object) -> str:
        """Return a placeholder for `value`, which any later statement may use."""
        name = f"p{len(self._values)}"
        if isinstance(value, str) and not value.isascii():
            value = value.encode(errors="replace").decode()  # DuckDB rejects lone surrogates.
        self._values[name] = value
        return f"${name}"

    def execute_sql(self, sql: str) -> duckdb.DuckDBPyConnection:
        if self._is_interrupted:
            raise duckdb.InterruptException
        values = {name: self._values[name] for name in _PLACEHOLDER_PATTERN.findall(sql)}
        return self._connection.execute(sql, values)

    def fetch_all(self, sql: str) -> list[tuple[Any, ...]]:
        return self.execute_sql(sql).fetchall()

    def fetch_value(self, sql: str) -> Any:
        return self.fetch_all(sql)[0][0]

    def iter_results(self, sql: str) -> Iterator[tuple[Any, ...]]:
        """Stream the results. The next statement of this session ends the stream."""
        result = self.execute_sql(sql)
        while chunk := result.fetchmany(_FETCH_SIZE):
            yield from chunk

    def close(self) -> None:
        self._connection.close()

    def interrupt_query(self) -> None:
        self._is_interrupted = True
        with suppress(duckdb.ConnectionException):  # The session has just ended.
            self._connection.interrupt()


class Database:
    """Data beyond `memory_limit_mb` spills to a private temporary directory."""

    def __init__(self, memory_limit_mb: int) -> None:
        self._memory_limit_mb = memory_limit_mb
        spill_directory = ""
        with suppress(OSError):  # On a read-only file system, nothing spills.
            spill_directory = tempfile.mkdtemp(prefix="streamproc-query-")
            weakref.finalize(self, shutil.rmtree, spill_directory, ignore_errors=True)
        self._connection = duckdb.connect(
            config={
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
                "memory_limit": f"{memory_limit_mb}MB",
                "temp_directory": spill_directory,
                "preserve_insertion_order": False,
                # A checkpoint renumbers and compresses rows, so callers decide when to run one.
                "checkpoint_threshold": "1000TB",
                # Sorting for a page then reads the other columns only for the rows of that page.
                "late_materialization_max_rows": 1000,
                # The archive's files are replaced in place, and the system caches them anyway.
                "enable_external_file_cache": False,
            }
        )

    def open_session(self) -> Session:
        """For a transaction that spans several calls of `run_session`."""
        return Session(self._connection.cursor())

    async def run_session[T](
        self,
        function: Callable[[Session], T],
        *,
        timeout_seconds: float | None = None,
        limiter: anyio.CapacityLimiter | None = None,
        existing_session: Session | None = None,
    ) -> T:
        """Return `function(session)` from a worker thread. Cancellation interrupts its query.

        `timeout_seconds` includes the time spent waiting for `limiter`. An `existing_session` is
        left open.
        """
        session, is_complete = existing_session or self.open_session(), False

        def call_function() -> T:
            with nullcontext() if existing_session else closing(session):
                session.execute_sql("SET enable_progress_bar = false")
                return function(session)

        try:
            with anyio.move_on_after(timeout_seconds):
                result = await anyio.to_thread.run_sync(
                    call_function, abandon_on_cancel=True, limiter=limiter
                )
                is_complete = True
                return result
        except (duckdb.OutOfMemoryException, duckdb.FatalException) as error:
            # A checkpoint that runs out of memory raises FatalException.
            if isinstance(error, duckdb.FatalException) and "could not allocate" not in str(error):
                raise
            raise QueryLimitError(
                f"the query exceeded the memory limit of {self._memory_limit_mb:,} MB; "
                "use a shorter period or fewer groups, or raise the limit"
            ) from None
        except (duckdb.IOException, duckdb.InvalidInputException) as error:
            raise StreamprocError(str(error).partition("\n")[0]) from None
        finally:
            if not is_complete:
                session.interrupt_query()
        raise QueryLimitError(
            f"the query exceeded the timeout of {timeout_seconds:g} s; "
            "use a shorter period or more filters, or raise the timeout"
        )
