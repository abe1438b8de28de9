"""Decompresses a record batch in bounded memory. A batch can expand 30,000-fold."""

import gzip
import struct
from collections.abc import Buffer, Iterator
from compression import zstd
from io import BufferedReader, BytesIO, RawIOBase
from typing import Any, Protocol

import cramjam
from aiokafka.record.default_records import DefaultRecordBase
from aiokafka.record.util import decode_varint, encode_varint

from streamproc.kafka.internals import decompress_snappy_blocks

MAX_CHUNK_BYTES = 4 * 1024 * 1024
_BATCH_HEADER = DefaultRecordBase.HEADER_STRUCT

_MAX_FIELD_BYTES = 16 * 1024 * 1024 + 1
"""One byte more than the largest valid event, so that a truncated value is still rejected."""
_CODEC_POSITION = DefaultRecordBase.ATTRIBUTES_OFFSET + 1
_INT32 = struct.Struct(">i")
_LZ4_BLOCK_HEADER = struct.Struct("<I")
_LZ4_MAX_RATIO = 255
_LZ4_UNCOMPRESSED, _LZ4_HAS_BLOCK_CHECKSUM, _LZ4_HAS_CONTENT_SIZE = 1 << 31, 0x10, 0x08


class _Stream(Protocol):
    def read(self, size: int, /) -> bytes: ...


def decompress_batch(batch: bytes) -> Iterator[bytes]:
    """Yield the records of `batch` as uncompressed batches, usually one, with stale checksums."""
    codec = batch[_CODEC_POSITION] & DefaultRecordBase.CODEC_MASK
    if not codec:
        yield batch
        return
    header = bytearray(batch[: _BATCH_HEADER.size])
    header[_CODEC_POSITION] ^= codec
    payload = batch[_BATCH_HEADER.size :]
    if (blocks := _decompress_if_small(codec, payload)) is not None:
        yield b"".join((header, *blocks))
        return
    stream = _open_stream(codec, payload)
    header_prefix, (record_count,) = header[: -_INT32.size], _INT32.unpack(header[-_INT32.size :])
    chunk, chunk_record_count = bytearray(), 0
    for index in range(1, record_count + 1):
        record = _read_record(stream)
        encode_varint(len(record), chunk.append)
        chunk += record
        chunk_record_count += 1
        if len(chunk) >= MAX_CHUNK_BYTES or index == record_count:
            yield b"".join((header_prefix, _INT32.pack(chunk_record_count), chunk))
            chunk, chunk_record_count = bytearray(), 0


def _decompress_if_small(codec: int, payload: bytes) -> list[Buffer] | None:
    """Return the decompressed blocks of `payload`, or None if it is large."""
    if codec == DefaultRecordBase.CODEC_SNAPPY:
        return decompress_snappy_blocks(payload)  # Snappy expands at most 22-fold.
    if codec == DefaultRecordBase.CODEC_LZ4 and len(payload) * _LZ4_MAX_RATIO < MAX_CHUNK_BYTES:
        return [cramjam.lz4.decompress(payload)]
    records = _open_stream(codec, payload).read(MAX_CHUNK_BYTES)
    return [records] if len(records) < MAX_CHUNK_BYTES else None


def _open_stream(codec: int, payload: bytes) -> _Stream:
    match codec:
        case DefaultRecordBase.CODEC_GZIP:
            return gzip.GzipFile(fileobj=BytesIO(payload))
        case DefaultRecordBase.CODEC_ZSTD:
            return zstd.ZstdFile(BytesIO(payload))
        case DefaultRecordBase.CODEC_LZ4:
            return BufferedReader(_Lz4Reader(payload))
    raise ValueError(f"unknown compression codec {codec}")


class _Lz4Reader(RawIOBase):
    """Reads an LZ4 frame by block, which cramjam cannot. Kafka requires independent blocks."""

    def __init__(self, frame: bytes) -> None:
        flags, block_descriptor = frame[4:6]
        self._frame = BytesIO(frame)
        self._frame.seek(15 if flags & _LZ4_HAS_CONTENT_SIZE else 7)
        self._checksum_bytes = 4 if flags & _LZ4_HAS_BLOCK_CHECKSUM else 0
        self._buffer = bytearray(256 << 2 * (block_descriptor >> 4 & 7))
        self._block = BytesIO()
        self._next_size = self._read_block_size()

    def readable(self) -> bool:
        return True

    def readinto(self, output: Any) -> int:
        while not (byte_count := self._block.readinto(output)) and self._next_size:
            block: Any = self._frame.read(self._next_size & ~_LZ4_UNCOMPRESSED)
            if not self._next_size & _LZ4_UNCOMPRESSED:
                size = cramjam.lz4.decompress_block_into(block, self._buffer, len(self._buffer))
                block = memoryview(self._buffer)[:size]
            self._block = BytesIO(block)
            self._frame.read(self._checksum_bytes)
            self._next_size = self._read_block_size()
        return byte_count

    def _read_block_size(self) -> int:
        return int(_LZ4_BLOCK_HEADER.unpack(self._frame.read(_LZ4_BLOCK_HEADER.size))[0])


def _read_record(stream: _Stream) -> bytes | bytearray:
    """Read one record. A very large one loses its headers, and the end of its key and value."""
    remaining_bytes = decode_varint(_read_varint(stream))[0]
    if remaining_bytes <= _MAX_FIELD_BYTES:
        return stream.read(max(0, remaining_bytes))
    # The attributes, the timestamp delta and the offset delta.
    record = bytearray(stream.read(1)) + _read_varint(stream) + _read_varint(stream)
    remaining_bytes -= len(record)
    for _ in ("key", "value"):
        size = decode_varint(encoded_size := _read_varint(stream))[0]
        remaining_bytes -= len(encoded_size) + max(0, size)
        encode_varint(min(size, _MAX_FIELD_BYTES), record.append)
        record += stream.read(min(max(0, size), _MAX_FIELD_BYTES))
        _skip_bytes(stream, size - _MAX_FIELD_BYTES)
    _skip_bytes(stream, remaining_bytes)
    record.append(0)
    return record


def _read_varint(stream: _Stream) -> bytearray:
    encoded = bytearray()
    while not encoded or encoded[-1] & 0x80:
        if len(encoded) == 10 or not (byte := stream.read(1)):
            raise ValueError("a record has an invalid length")
        encoded += byte
    return encoded


def _skip_bytes(stream: _Stream, count: int) -> None:
    while count > 0 and (skipped := stream.read(min(count, MAX_CHUNK_BYTES))):
        count -= len(skipped)
