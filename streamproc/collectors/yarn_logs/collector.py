"""Reads a cluster's log files in chronological order, and sends their events."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from datetime import tzinfo
from pathlib import Path

from streamproc.collectors.log_files import STANDARD_INPUT, get_active_path, read_blocks
from streamproc.collectors.sinks import EventBatches, Sink, send_batches
from streamproc.collectors.yarn_logs.log_state import LogState
from streamproc.collectors.yarn_logs.scanner import LogScanner
from streamproc.collectors.yarn_logs.timestamps import TimestampParser
from streamproc.common.errors import StreamprocError
from streamproc.common.formatting import format_count
from streamproc.model.event import ResourceStatusEvent

_MAX_QUOTED_LINE_BYTES = 200
_TIMEZONE_STEP_MS = 15 * 60_000
_MAX_TIMEZONE_DIFFERENCE_MS = 26 * 3_600_000
_SKEW_TOLERANCE_MS = 60_000


class LogCollector:
    """A read error goes to `print_message` and sets `has_errors`. Other files are still read."""

    def __init__(
        self,
        runtime: str,
        timezone: tzinfo | None,
        print_message: Callable[[str], None],
        host: str | None = None,
    ) -> None:
        self.scanner = LogScanner(runtime)
        self._timezone = timezone
        self._print_message = print_message
        self._host = host
        self._logs: dict[Path, LogState] = {}
        self._error_messages: set[str] = set()
        self._paths_with_undated_lines: set[Path] = set()
        self._paths_with_skew: set[Path] = set()
        self._unparsed_line_counts = Counter[Path]()

    @property
    def has_errors(self) -> bool:
        return bool(self._error_messages)

    async def collect_files(self, paths: Sequence[Path], sink: Sink) -> None:
        """Read each of `paths` to its end, and send the events to `sink`."""
        await send_batches(self.scan_files(paths), sink)
        self.scanner.flush_all_terminations()
        await sink.send_events(self.scanner.drain_events())

    def get_log_state(self, path: Path) -> LogState:
        """Return the state that `path` shares with the other files of the same rotated log."""
        key = get_active_path(path)
        if key not in self._logs:
            self._logs[key] = LogState(
                TimestampParser(self._timezone), self._host, is_host_fixed=bool(self._host)
            )
        return self._logs[key]

    def scan_files(self, paths: Sequence[Path]) -> EventBatches:
        # An application's queue, or the first lines of a termination, may be in an earlier file.
        for path in sorted(dict.fromkeys(paths), key=self._read_first_timestamp):
            try:
                if not (yield from self.scan_blocks(path, read_blocks(path))):
                    self._print_message(f"warning: {path} has no line about a YARN container")
            except StreamprocError as error:
                self.report_error(str(error))
            self.scanner.flush_diagnostics(self.get_log_state(path))
            if line_count := self._unparsed_line_counts.pop(path, 0):
                self._report_unparsed_count(path, line_count)
            yield self.scanner.drain_events()

    def scan_blocks(
        self, path: Path, blocks: Iterable[bytes]
    ) -> Generator[list[ResourceStatusEvent], None, int]:
        """Yield the events of `blocks`, and return the number of lines that matched."""
        log = self.get_log_state(path)
        matched_line_count = 0
        for block in blocks:
            result = self.scanner.scan_block(block, log)
            matched_line_count += result.matched_line_count
            if result.undated_lines:
                self._report_undated_line(path, result.undated_lines[0])
            if result.unparsed_lines:
                self._count_unparsed_lines(path, result.unparsed_lines)
            self.report_skew(path, log.skew_ms)
            yield self.scanner.drain_events()
        return matched_line_count

    def report_error(self, message: str) -> None:
        if message not in self._error_messages:
            self._error_messages.add(message)
            self._print_message(message)

    def report_skew(self, path: Path, skew_ms: int) -> None:
        """Warn once if `skew_ms`, a timestamp minus the true time, is a time zone difference."""
        rounded_ms = round(skew_ms / _TIMEZONE_STEP_MS) * _TIMEZONE_STEP_MS
        if (
            0 < abs(rounded_ms) <= _MAX_TIMEZONE_DIFFERENCE_MS
            and abs(skew_ms - rounded_ms) <= _SKEW_TOLERANCE_MS
            and get_active_path(path) not in self._paths_with_skew
        ):
            self._paths_with_skew.add(get_active_path(path))
            self._print_message(
                f"warning: the timestamps of {path} are read as {abs(rounded_ms) / 3_600_000:g} h "
                f"{'later' if skew_ms > 0 else 'earlier'} than the true time; set --timezone to "
                "the time zone of the host that writes the log"
            )

    def _read_first_timestamp(self, path: Path) -> int:
        if path == STANDARD_INPUT or not path.is_file():
            return 0
        try:
            block = next(read_blocks(path))
        except StreamprocError:
            # The error is reported when the file is scanned.
            return 0
        return TimestampParser(self._timezone).parse_timestamp(block, 0, len(block)) or 0

    def _report_undated_line(self, path: Path, line: bytes) -> None:
        if path not in self._paths_with_undated_lines:
            self._paths_with_undated_lines.add(path)
            self.report_error(
                f"{path}: skipping lines with no date and time; add %d{{ISO8601}} to the log4j "
                f"layout. The first such line is: {_quote_line(line)}"
            )

    def _count_unparsed_lines(self, path: Path, lines: list[bytes]) -> None:
        previous_count = self._unparsed_line_counts[path]
        line_count = self._unparsed_line_counts[path] = previous_count + len(lines)
        if not previous_count:
            self.report_error(
                f"{path}: cannot parse a known message about a container: {_quote_line(lines[0])}"
            )
        elif len(str(line_count)) > len(str(previous_count)):
            # A followed file has no end, so its count is reported at each power of ten.
            self._report_unparsed_count(path, line_count)

    def _report_unparsed_count(self, path: Path, line_count: int) -> None:
        self.report_error(f"{path}: {format_count(line_count, 'line')} could not be parsed")


def _quote_line(line: bytes) -> str:
    return line[:_MAX_QUOTED_LINE_BYTES].decode(errors="replace")
