"""The columns of a row in DuckDB and Parquet, and the conversion from records and back to rows."""

import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec
from xxhash import xxh3_64_intdigest
lazy import duckdb

from streamproc.common.errors import StreamprocError
from streamproc.model.attributes import ATTRIBUTES, AttributeKind
from streamproc.model.enums import FAILURE_CAUSES, Cause, ContainerState, State
from streamproc.model.row import ContainerRow
from streamproc.query.database import Session
from streamproc.query.patterns import compute_diagnostics_pattern

_SQL_TYPES = {
    AttributeKind.TEXT: "VARCHAR",
    AttributeKind.INTEGER: "BIGINT",
    AttributeKind.NUMBER: "DOUBLE",
    AttributeKind.TEXT_MAP: "MAP(VARCHAR, VARCHAR)",
}
_REQUIRED_FIELD_TYPES = {
    **dict.fromkeys(("identifier", "runtime_name", "container_state", "state"), "VARCHAR"),
    **dict.fromkeys(("created_at", "updated_at"), "BIGINT"),
}
_FIELD_TYPES = {
    **_REQUIRED_FIELD_TYPES,
    "attempt": "INTEGER",
    **dict.fromkeys(("described_at", "started_at", "finished_at", "exit_code"), "BIGINT"),
    **{attribute.name: _SQL_TYPES[attribute.kind] for attribute in ATTRIBUTES},
    **dict.fromkeys(("cause", "reason", "diagnostics"), "VARCHAR"),
}
_RECORD_TYPES = {
    "key_hash": "BIGINT",
    "written_at": "BIGINT",
    "pattern": "VARCHAR",
    "log_partition": "INTEGER",
    "log_offset": "BIGINT",
}
_WIRE_NAMES = {field.name: field.encode_name for field in msgspec.structs.fields(ContainerRow)}
_JSON_COLUMNS = (
    {_WIRE_NAMES[name]: sql_type for name, sql_type in _FIELD_TYPES.items()}
    | {"initSeen": "BOOLEAN"}
    | _RECORD_TYPES
)
# Far above the size of a valid row. It also sets the buffer size, so threads share a batch.
_MAX_ROW_BYTES = 2**19
_INVALID_ROW_MESSAGE = (
    "cannot read a ContainerRow record; a newer streamproc or another program wrote it"
)
_NUMBER_FIELDS = [item.name for item in ATTRIBUTES if item.kind is AttributeKind.NUMBER]
_CONTAINER_STATES, _STATES = dict(ContainerState.__members__), dict(State.__members__)
_CAUSES = {None: None} | {cause.value: cause for cause in Cause}


def format_causes(causes: Iterable[Cause]) -> str:
    return "(" + ", ".join(f"'{cause.value}'" for cause in sorted(causes)) + ")"


IS_FAILURE = f"cause IN {format_causes(FAILURE_CAUSES)}"
FIELD_NAMES = tuple(_FIELD_TYPES)
"""The columns from which `build_row` builds a row."""
# Only the last fields of a row, which are internal, have no column.
_get_row_fields = itemgetter(
    *(FIELD_NAMES.index(name) for name in ContainerRow.__struct_fields__ if name in FIELD_NAMES)
)
FIELD_COLUMNS = ", ".join(f'"{name}"' for name in FIELD_NAMES)
ROW_COLUMNS = f"{FIELD_COLUMNS}, wait_ms, pattern, key_hash, written_at"
"""The columns of every row source. `written_at` is the timestamp of the row's Kafka record."""
TABLE_DEFINITION = ", ".join(
    f'"{name}" {sql_type}' + " NOT NULL" * (name in _REQUIRED_FIELD_TYPES)
    for name, sql_type in (_FIELD_TYPES | _RECORD_TYPES | {"wait_ms": "BIGINT"}).items()
)

_EXPRESSIONS = {
    **{name: f'r."{_WIRE_NAMES[name]}"' for name in _FIELD_TYPES},
    **{name: f"r.{name}" for name in _RECORD_TYPES},
    "attempt": "coalesce(r.attempt, 0)",
    "cause": f"if(r.cause NOT IN {format_causes(Cause)}, 'unknown', r.cause)",
    # As in the start delay metric, the wait is known only if an INIT event was seen.
    "wait_ms": """CASE WHEN coalesce(r.initSeen, r.createdAt < r.startedAt)
        AND r.startedAt <= coalesce(r.finishedAt, r.startedAt)
        THEN r.startedAt - r.createdAt END""",
}
_SELECT_LIST = ", ".join(f'{sql} AS "{name}"' for name, sql in _EXPRESSIONS.items())


class RowVersion(NamedTuple):
    """A record of `<name>.containers` or `<name>.completions` that is not a tombstone."""

    key: bytes
    value: bytes
    timestamp_ms: int
    partition: int = 0
    offset: int = 0


class _Diagnostics(msgspec.Struct, gc=False):
    diagnostics: str | None = None


_decode_diagnostics = msgspec.json.Decoder(_Diagnostics).decode


def hash_row_key(key: bytes) -> int:
    """Return a signed 64-bit hash, because Spark and Trino have no unsigned type."""
    return xxh3_64_intdigest(key) - 2**63


def encode_versions(versions: Iterable[RowVersion]) -> list[bytes]:
    return [encode_version(hash_row_key(version[0]), *version[1:]) for version in versions]


def insert_versions(session: Session, table: str, versions: Iterable[RowVersion]) -> None:
    insert_encoded_versions(session, table, encode_versions(versions))


def encode_version(
    key_hash: int, value: bytes, timestamp_ms: int, partition: int, offset: int
) -> bytes:
    """Return the row's JSON `value` with the columns of its record added."""
    pattern = b"null"
    if b'"diagnostics"' in value:
        try:
            diagnostics = _decode_diagnostics(value).diagnostics
        except msgspec.DecodeError, UnicodeDecodeError:
            raise StreamprocError(_INVALID_ROW_MESSAGE) from None
        pattern = msgspec.json.encode(compute_diagnostics_pattern(diagnostics))
    return b'{"key_hash":%d,"written_at":%d,"log_partition":%d,"log_offset":%d,"pattern":%b,%b' % (
        key_hash,
        timestamp_ms,
        partition,
        offset,
        pattern,
        value[1:],
    )


def insert_encoded_versions(session: Session, table: str, lines: Collection[bytes]) -> None:
    """DuckDB parses the JSON, which is several times faster than binding each value."""
    if not lines:
        return
    try:
        # `read_json` is four times as fast as `from_json` on a bound string.
        with _open_memory_file(b"\n".join(lines)) as path:
            session.execute_sql(
                f"""INSERT INTO {table} BY NAME SELECT {_SELECT_LIST} FROM read_json(
                    {session.bind_value(path)}, format = 'newline_delimited',
                    columns = {_JSON_COLUMNS}, auto_detect = false, hive_partitioning = false,
                    maximum_object_size = {_MAX_ROW_BYTES}
                ) AS r"""
            )
    except UnicodeDecodeError, duckdb.InvalidInputException, duckdb.ConstraintException:
        raise StreamprocError(_INVALID_ROW_MESSAGE) from None


def build_row(values: Sequence[Any]) -> ContainerRow:
    """`values` starts with the values of `FIELD_COLUMNS`."""
    row: Any = ContainerRow(*_get_row_fields(values))
    row.container_state = _CONTAINER_STATES[row.container_state]
    row.state, row.cause = _STATES[row.state], _CAUSES[row.cause]
    for name in _NUMBER_FIELDS:
        if (number := getattr(row, name)) is not None and number.is_integer():
            setattr(row, name, int(number))
    return cast(ContainerRow, row)


@contextmanager
def _open_memory_file(content: bytes) -> Iterator[str]:
    """Yield the path of a file with `content`. On Linux, it needs no writable file system."""
    with ExitStack() as stack:
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("streamproc-rows")
            stack.callback(os.close, descriptor)
            path = Path(f"/proc/self/fd/{descriptor}")
        else:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "rows.json")
        path.write_bytes(content)
        yield str(path)
