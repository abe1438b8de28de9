"""Reads log files as blocks of complete lines, and follows them across rotation."""

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streamproc.common.errors import StreamprocError
from streamproc.ingest.streams import GZIP_MAGIC, LineBuffer, UnreadableFileError, decompress_gzip

STANDARD_INPUT = Path("-")
BLOCK_BYTES = 1024 * 1024

_ERRORS_BY_MAGIC = {
    (b"\xff\xfe", b"\xfe\xff"): "is UTF-16; convert it to UTF-8",
    (b"PK\x03\x04", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): (
        "is not plain or gzipped; decompress it first"
    ),
}
_ROTATION_SUFFIX = re.compile(r"[.-]\d[\d.T_-]*(\.gz)?")
_TRAILING_ROTATION_SUFFIX = re.compile(rf"(\.log|\.out){_ROTATION_SUFFIX.pattern}$")
_FINGERPRINT_BYTES = 256
_GZIP_TRAILER_BYTES = 8


class LogLineBuffer(LineBuffer):
    """Also skips leading NUL bytes, which a log has if it was truncated while open for writing."""

    def __init__(self) -> None:
        super().__init__(max_line_bytes=BLOCK_BYTES)
        self._is_at_file_start = True

    def feed_chunk(self, chunk: bytes) -> bytes:
        if self._is_at_file_start:
            chunk = chunk.lstrip(b"\0")
            self._is_at_file_start = not chunk
        return super().feed_chunk(chunk)

    def flush_partial_line(self) -> bytes:
        self._is_at_file_start = True
        return super().flush_partial_line()


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnreadableFileError as error:
        raise StreamprocError(f"cannot read {path}: {error}") from None
    except OSError as error:
        raise StreamprocError(f"cannot read {path}: {error.strerror}") from None


@contextmanager
def _open_log(path: Path) -> Iterator[io.BufferedReader]:
    is_stdin = path == STANDARD_INPUT
    with (
        _translate_read_errors(path),
        open(sys.stdin.fileno() if is_stdin else path, "rb", closefd=not is_stdin) as file,
    ):
        header = file.peek(8)
        for magic_numbers, message in _ERRORS_BY_MAGIC.items():
            if header.startswith(magic_numbers):
                raise StreamprocError(f"{path} {message}")
        yield file


def _is_gzipped(file: io.BufferedReader) -> bool:
    return file.peek(len(GZIP_MAGIC)).startswith(GZIP_MAGIC)


def _read_chunks(file: io.BufferedReader, offset: int = 0) -> Iterator[bytes]:
    """Yield the uncompressed content from `offset` on. `file` must be positioned at its start."""
    chunks = iter(lambda: file.read1(BLOCK_BYTES), b"")
    if _is_gzipped(file):
        # zlib discards the output of a call that fails, so pass the checksum in a separate call.
        parts = (
            part
            for chunk in chunks
            for part in (chunk[:-_GZIP_TRAILER_BYTES], chunk[-_GZIP_TRAILER_BYTES:])
        )
        for chunk in decompress_gzip(parts, BLOCK_BYTES):
            if len(chunk) > offset:
                yield chunk[offset:]
            offset = max(0, offset - len(chunk))
    else:
        if offset:
            file.seek(offset)
        yield from chunks


def read_blocks(path: Path) -> Iterator[bytes]:
    """Read a plain or gzipped file, or `STANDARD_INPUT`, to its end."""
    line_buffer = LogLineBuffer()
    with _open_log(path) as file:
        yield from map(line_buffer.feed_chunk, _read_chunks(file))
    yield line_buffer.flush_partial_line()


def is_rotated_from(path: Path, active_path: Path) -> bool:
    """Return True if `path` is `active_path` plus a suffix such as `.1` or `-20260501.gz`."""
    return (
        path.parent == active_path.parent
        and path.name.startswith(active_path.name)
        and _ROTATION_SUFFIX.fullmatch(path.name, len(active_path.name)) is not None
    )


def get_active_path(path: Path) -> Path:
    """Return `path` without its rotation suffix."""
    return path.with_name(_TRAILING_ROTATION_SUFFIX.sub(r"\1", path.name))


def list_rotated_paths(active_path: Path, min_mtime_ns: int) -> list[Path]:
    """Return the files rotated from `active_path` and modified since then, oldest first."""
    with _translate_read_errors(active_path):
        paths = [
            path for path in active_path.parent.iterdir() if is_rotated_from(path, active_path)
        ]
    candidates = []
    for path in paths:
        with suppress(FileNotFoundError):
            if (mtime_ns := path.stat().st_mtime_ns) >= min_mtime_ns:
                candidates.append((mtime_ns, path))
    return [path for _, path in sorted(candidates)]


def is_followable(path: Path) -> bool:
    """Return True if `path` is an uncompressed regular file."""
    if path == STANDARD_INPUT or not path.is_file():
        return False
    with _open_log(path) as file:
        return not _is_gzipped(file)


class FollowedFile:
    """Reads the log at `path` from its start, across any number of renames and truncations.

    The last bytes read are the tail fingerprint. A file that has them just before the read offset
    is the file that was being read, or a copy of it.
    """

    _tail_fingerprint: bytes

    def __init__(self, path: Path) -> None:
        self.path = path
        self._line_buffer = LogLineBuffer()
        with _translate_read_errors(path):
            self._set_file(path.open("rb", buffering=0))

    def close(self) -> None:
        self._file.close()

    def read_new_blocks(self) -> Iterator[bytes]:
        """Yield the lines that were written since the previous call."""
        with _translate_read_errors(self.path):
            # Checked before the old file is drained, so that its writer has already closed it.
            is_replaced = self._is_replaced()
            while not self._is_truncated() and (chunk := self._file.read(BLOCK_BYTES)):
                self._offset += len(chunk)
                tail = self._tail_fingerprint + chunk[-_FINGERPRINT_BYTES:]
                self._tail_fingerprint = tail[-_FINGERPRINT_BYTES:]
                self._mtime_ns = os.fstat(self._file.fileno()).st_mtime_ns
                yield self._line_buffer.feed_chunk(chunk)
            if is_replaced or self._is_truncated():
                with suppress(FileNotFoundError):
                    yield from self._follow_rotation()

    def _set_file(self, file: io.FileIO) -> None:
        self._file = file
        self._offset = 0
        self._tail_fingerprint = b""
        self._mtime_ns = os.fstat(file.fileno()).st_mtime_ns

    def _is_replaced(self) -> bool:
        """Return True if `path` now names another file, and the writer has written to it."""
        try:
            stat = self.path.stat()
        except FileNotFoundError:
            return False
        return stat.st_size > 0 and not os.path.samestat(stat, os.fstat(self._file.fileno()))

    def _is_truncated(self) -> bool:
        """Return True if the fingerprint is missing. Otherwise, seek to the first unread byte."""
        self._file.seek(self._offset - len(self._tail_fingerprint))
        return self._file.read(len(self._tail_fingerprint)) != self._tail_fingerprint

    def _is_copy(self, file: io.BufferedReader) -> bool:
        """Return True if `file` has the fingerprint. Rewinds `file`."""
        content = b""
        for chunk in _read_chunks(file, self._offset - len(self._tail_fingerprint)):
            content += chunk
            if len(content) >= len(self._tail_fingerprint):
                break
        file.seek(0)
        return content.startswith(self._tail_fingerprint)

    def _follow_rotation(self) -> Iterator[bytes]:
        """Yield the unread lines of the rotated files, and then reopen `path`."""
        rotated_paths = self._find_rotated_paths()
        old_file, new_file = self._file, self.path.open("rb", buffering=0)
        try:
            for path in rotated_paths:
                with _open_log(path) as file:
                    if self._is_copy(file):
                        chunks = _read_chunks(file, self._offset)
                    else:
                        yield self._line_buffer.flush_partial_line()
                        chunks = _read_chunks(file)
                    yield from map(self._line_buffer.feed_chunk, chunks)
                    yield self._line_buffer.flush_partial_line()
            yield self._line_buffer.flush_partial_line()
        finally:
            old_file.close()
            self._set_file(new_file)

    def _find_rotated_paths(self) -> list[Path]:
        """Return the files that were written and rotated since the last read, oldest first."""
        current_stat = os.fstat(self._file.fileno())
        return [
            path
            for path in list_rotated_paths(self.path, self._mtime_ns)
            if not os.path.samestat(path.stat(), current_stat)
        ]
