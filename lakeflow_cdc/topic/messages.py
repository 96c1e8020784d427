"""The format of the topics. docs/formats.md describes it."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from typing import Annotated, Any, Literal, Self, TypeVar

import pyarrow as pa
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    ValidationError,
    field_serializer,
    field_validator,
)

from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.model.log.bounds import Bounds
from lakeflow_cdc.model.log.cascades import Cause
from lakeflow_cdc.model.log.derivations import Derivation
from lakeflow_cdc.model.log.position import (
    Cursor,
    Epoch,
    Position,
    SourceState,
    StoresSourceState,
)
from lakeflow_cdc.model.log.schema_change import SchemaChange
from lakeflow_cdc.model.log.segment import Ddl, Gap, Lacking
from lakeflow_cdc.model.names import Route, Selection, TableName
from lakeflow_cdc.model.schema.table import TableSchema
from lakeflow_cdc.model.stored import stored

FORMAT_VERSION = 3  # the newest. Each message has the oldest version that can express it.
# Under Kafka's default limit of 1 MB, with room for the header.
MESSAGE_BYTES = 900_000
_MIN_COMPRESSED_BYTES = 2_000  # each buffer is compressed alone, which makes a few rows no shorter
_MAX_UNCOMPRESSED_PERIODS = 12_000  # bytes
# A stored selection with no `scratch` key was written when this regex applied to every source.
_IMPLIED_SCRATCH = "_.+_(gho|ghc|ghk|del|new|old)"
_ZSTD_LEVEL = 12  # it looks back 4 MB, and so finds a period's tables again in the period before


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Refuse an unknown field in `update`. Pydantic would ignore it, which would hide a renamed field."""
        if unknown := set(update or ()) - vars(self).keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)}.")
        return super().model_copy(update=update, deep=deep)


@stored("since selection")
class CapturePeriod(_Value):
    """The tables that capture has followed from a position on, until the next period begins."""

    since: Position
    selection: Selection

    @field_validator("selection", mode="before")
    @classmethod
    def _read_selection(cls, value: object) -> object:
        return {"scratch": _IMPLIED_SCRATCH, **value} if isinstance(value, dict) else value


_PERIODS = TypeAdapter(tuple[CapturePeriod, ...])


@lru_cache(8)
def compressed(periods: tuple[CapturePeriod, ...]) -> str | None:
    """Return the periods' JSON in zstd and base64, or None if the JSON is short enough uncompressed."""
    uncompressed = _PERIODS.dump_json(periods)
    if len(uncompressed) <= _MAX_UNCOMPRESSED_PERIODS:
        return None
    return b64encode(pa.Codec("zstd", _ZSTD_LEVEL).compress(uncompressed)).decode()


@lru_cache(32)  # so that all the heartbeats of a backlog share one copy
def _expanded(text: str) -> tuple[CapturePeriod, ...]:
    try:
        return _PERIODS.validate_json(pa.CompressedInputStream(pa.BufferReader(b64decode(text)), "zstd").read())
    except OSError as error:
        raise ValueError("it is not in zstd") from error


@stored("version")
class _Stored(_Value):
    """A value that is written to Kafka as JSON, with its format version."""

    version: Literal[1, 2, 3] = 1

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


@stored(periods="carried")
class _WithPeriods(_Stored):
    """A value with capture periods. Long ones are compressed, since thousands of tables would exceed Kafka's limit."""

    periods: tuple[CapturePeriod, ...]

    @field_validator("periods", mode="before")
    @classmethod
    def _read_periods(cls, value: object) -> object:
        return _expanded(value) if isinstance(value, str) else value

    @field_serializer("periods", mode="wrap")
    def _write_periods(self, periods: tuple[CapturePeriod, ...], serialize: SerializerFunctionWrapHandler) -> Any:
        return compressed(periods) or serialize(periods)

    @field_serializer("version")
    def _write_version(self, _: int) -> int:
        return 2 if compressed(self.periods) else 1


@stored("after index")
class _Header(_Stored):
    """A message's key. Messages come in groups of whole transactions, and a heartbeat closes each group."""

    after: Position  # where the group before this one ended
    index: int  # in the group, from 0


@stored("last rows bytes piece pieces")
class ValueHeader(_Header):
    """The header of a message with an Arrow IPC stream, or with a piece of a stream that is too long for one."""

    last: Position  # where the last row's transaction starts
    rows: int
    bytes: int  # in memory
    piece: int = 0
    pieces: int = 1


@stored("kind table fingerprint bounds hidden key_id lacking texts")
class RowsHeader(ValueHeader):
    """The header of one table's changed rows."""

    kind: Literal["rows"] = "rows"
    table: TableName
    fingerprint: str
    bounds: Bounds
    hidden: str = ""  # as in `Changes`
    key_id: str | None = None
    lacking: Lacking = ""
    texts: tuple[str, ...] = ()  # the columns for which its rows hold a text


@stored("kind cause first")
class ParentChangesHeader(ValueHeader):
    """The header of changes to a parent table's keys, which foreign keys cascade into other tables."""

    kind: Literal["actions"] = "actions"
    cause: Cause
    first: Position


@stored("kind gap")
class GapHeader(_Header):
    kind: Literal["gap"] = "gap"
    gap: Gap


@stored("kind", schema_change="alteration")
class SchemaChangeHeader(_Header):
    """The header of a schema change. Its group holds no rows, except those of a TRUNCATE's own transaction."""

    kind: Literal["alteration"] = "alteration"
    schema_change: SchemaChange

    @field_serializer("version")
    def _write_version(self, _: int) -> int:
        """Mark a deletion of rows as version 3, since an earlier release would take it for a TRUNCATE."""
        return 3 if self.schema_change.deleted else 1


@stored("kind table since")
class CascadeTrackingHeader(_Header):
    """Marks `since` as the position at which capture began to send the parent changes that cascade into the table."""

    kind: Literal["watch"] = "watch"
    table: TableName
    since: Position


@stored("kind position complete_through timeline", held_back="held")
class Heartbeat(_Header, _WithPeriods):
    """The header that closes a group, and says how far capture has read."""

    kind: Literal["heartbeat"] = "heartbeat"
    position: Position  # every change before it has been sent
    complete_through: datetime
    timeline: str
    held_back: dict[str, list[TableName]] = Field(default_factory=dict)  # the tables that are held back, by the reason


Header = RowsHeader | ParentChangesHeader | GapHeader | SchemaChangeHeader | CascadeTrackingHeader | Heartbeat


@stored("server position state owner")
class LogStart(_Stored, StoresSourceState):
    """The position at which a job found the log, before capture had ever run."""

    server: str
    position: Position
    state: SourceState = Field(default_factory=dict)  # of the cursor at that position
    owner: str | None = None  # the pipeline and the source, where others could have the same topics


@stored("cursor")
class LogFingerprint(_Stored):
    """How far the log had come when a chunk was last read.

    A restore may go back before that, yet not behind capture.
    """

    cursor: Cursor


@stored("table text")
class Definition(_Stored):
    """A table's definition, in the source's own form."""

    table: TableName
    text: str

    @staticmethod
    def key(table: TableName, prefix: str = "") -> bytes:
        return f"{prefix}table {json.dumps([table.database, table.table])}".encode()


@stored("table columns hidden")
class MaskedColumns(_Stored):
    """A table's columns as capture last saw them, so that a column which a rule hides stays hidden under a new name."""

    table: TableName
    columns: tuple[str, ...]
    hidden: dict[str, str]  # for each such column, the name by which a rule hid it

    @property
    def key(self) -> bytes:
        return f"guarded {json.dumps([self.table.database, self.table.table])}".encode()


@stored("table origins")
class DerivedTable(_Stored):
    """The tables that a table was derived from, so that what a rule hides in them stays hidden in this table."""

    table: TableName
    origins: tuple[Derivation, ...]

    @property
    def key(self) -> bytes:
        return f"derived {json.dumps([self.table.database, self.table.table])}".encode()


@stored("pattern")
class MatchedPattern(_Stored):
    """A pattern of the pipeline file that is meant to hide something, and that has matched before."""

    pattern: str

    @property
    def key(self) -> bytes:
        return f"matched {self.pattern}".encode()


@stored("epoch cursor after index heartbeat_offset writer")
class Checkpoint(_WithPeriods):
    """Capture's resume point. It is committed in the same transaction as the messages before it."""

    epoch: Epoch
    cursor: Cursor
    after: Position  # of the next message
    index: int = 0
    heartbeat_offset: int = 0  # of the latest heartbeat
    writer: str = ""  # names the capture that saved it


ChangeOrder = tuple[int, int, int, int]  # orders changes: major, minor, sequence, and an index that breaks ties


@stored("route version shape time")
class PinnedVersion(_Value):
    """A version of a target whose rows a consumer has yet to receive."""

    route: Route
    version: int
    shape: TableSchema
    time: datetime


@stored("offset after index mark transaction timeline since pinned rows")
class Bookmark(_Value):
    """The point at which a consumer continues in one source."""

    offset: int  # at or just before the first message of a Kafka transaction
    after: Position | None = None  # what that message's header must say, if it is known
    index: int = 0
    mark: ChangeOrder | None = None  # the last change of that transaction that the consumer received
    transaction: str | None = None  # of the last change that the consumer received
    timeline: str | None = None
    since: Position | None = None  # earlier changes are in the pinned versions
    pinned: tuple[PinnedVersion, ...] = ()
    rows: int = 0  # how many rows of the first pinned version the consumer received


@stored("sources")
class Bookmarks(_Stored):
    """A consumer's bookmark for each source."""

    sources: dict[str, Bookmark]


_Decoded = TypeVar("_Decoded")
_STATEMENTS = TypeAdapter(list[Ddl])
_HEADER: TypeAdapter[Header] = TypeAdapter(Annotated[Header, Field(discriminator="kind")])


def decode_header(key: bytes | None, where: str) -> Header:
    return decode(_HEADER, key, where)


def decode(kind: TypeAdapter[_Decoded], data: bytes | None, where: str) -> _Decoded:
    """Parse a stored value. `where` names the value in the error for a newer or foreign format."""
    try:
        return kind.validate_json(data or b"")
    except ValidationError as error:
        try:
            newer = json.loads(data or b"")["version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError):
            newer = False
        if newer:
            raise LakeflowError(f"{where} was written by a newer lakeflow-cdc. Upgrade this one.") from error
        raise LakeflowError(
            f"{where} was not written by lakeflow-cdc. Set `kafka.topic_prefix` to one that nothing else uses."
        ) from error


def encode_rows(rows: pa.Table) -> Iterator[tuple[pa.Table, bytes]]:
    """Split the rows into pieces of at most MESSAGE_BYTES, or of one row. Yield each with its Arrow IPC stream."""
    size = rows.nbytes
    pieces = -(-size // (3 * MESSAGE_BYTES))  # rows mostly shrink to under a third
    if pieces <= 1 or rows.num_rows == 1:
        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(
            compression="zstd" if size >= _MIN_COMPRESSED_BYTES else None, use_threads=False
        )
        with pa.ipc.new_stream(sink, rows.schema, options=options) as writer:
            writer.write_table(rows)
        encoded = sink.getvalue()
        if encoded.size <= MESSAGE_BYTES or rows.num_rows == 1:
            yield rows, encoded.to_pybytes()
            return
        pieces = encoded.size // MESSAGE_BYTES + 1
    length = -(-rows.num_rows // pieces)
    for start in range(0, rows.num_rows, length):
        yield from encode_rows(rows.slice(start, length))


def decode_rows(value: pa.Buffer | bytes) -> pa.Table:
    with pa.ipc.open_stream(value, options=pa.ipc.IpcReadOptions(use_threads=False)) as reader:
        return reader.read_all()


def encode_statements(statements: Sequence[Ddl], room: int) -> bytes:
    """Return a heartbeat's value. The statements' text is left out if it would exceed `room` bytes."""
    encoded = _STATEMENTS.dump_json(list(statements)) if statements else b""
    return encoded if len(encoded) <= room else _STATEMENTS.dump_json([replace(ddl, text=None) for ddl in statements])


def decode_statements(value: bytes) -> list[Ddl]:
    return _STATEMENTS.validate_json(value) if value else []


def captured_since(periods: tuple[CapturePeriod, ...], table: TableName) -> Position | None:
    """Return the position since which the table has been captured without a break, or None if it is not captured."""
    since = None
    for period in reversed(periods):
        if table not in period.selection:
            break
        since = period.since
    return since
