"""What a message of a feed says, whichever format it came in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.source_types import SqlType
from lakeflow_cdc.model.stored import stored
from lakeflow_cdc.model.text.yaml_text import scalar

Raw = Mapping[str, Any]  # a row, as the message has it


class BadMessageError(Exception):
    """Its text is the cause and the remedy. It never holds a value, which a rule may hide."""


class UntoldError(BadMessageError):
    """The message is sound, but the pipeline file must tell how to read it. So it is never set aside."""


class UnheldError(Exception):
    """A value of the source's that its lake type cannot hold. It lands as NULL, and its text beside it."""

    def __init__(self, text: str | None) -> None:
        super().__init__()
        self.text = text  # None for a date of all zeros, which says no more than NULL


def table_keys(table: TableName, key: str, values: Mapping[str, str]) -> str:
    """What to put under the source in the pipeline file, in backticks. The values are YAML already."""
    entries = ", ".join(f"{scalar(name)}: {value}" for name, value in values.items())
    return f"`tables: {{{scalar(table.quoted)}: {{{key}: {{{entries}}}}}}}`"


@dataclass(frozen=True)
class FeedColumn:
    name: str
    lake_type: str
    declared: SqlType  # the nearest of MySQL's types
    convert: Callable[[Any], Any]  # raises ValueError, and is never given null
    default: Any = None  # converted
    placeholders: tuple[Any, ...] = ()  # what stands for a value that an update left alone
    tells_earlier_rows: bool = False  # those from before it was added hold `default`
    may_be_unsigned: bool = False  # so a negative value may be a large one that has wrapped around


@stored("place clocks server transaction")
@dataclass(frozen=True)
class Stamp:
    """Where a message lies in its database's log, as far as it tells."""

    place: tuple[int, ...]  # it rises in one log of one server. Messages may share one.
    clocks: tuple[int, ...] = ()  # these go on rising when the log is replaced
    server: str = ""
    transaction: str | None = None  # within one, the last number of `place` is enough

    def precedes(self, other: "Stamp") -> bool:
        """Only if all that it tells agrees."""
        if self.server != other.server or any(
            own > theirs for own, theirs in zip(self.clocks, other.clocks, strict=False)
        ):
            return False
        if self.transaction and self.transaction == other.transaction:
            return self.place[-1] < other.place[-1]
        return self.place < other.place


@dataclass(frozen=True)
class Image:
    op: Literal["r", "c", "u", "d"]
    before: Raw | None
    after: Raw | None
    has_only_key: bool = False  # the rest of `before` cannot be trusted
    doubtful: frozenset[str] = frozenset()  # the columns of `before` that may not hold what the row did
    has_placeholders: bool = True  # if not, a value that looks like one is the row's own

    def __repr__(self) -> str:
        """Spelt out, since capture stores a digest of it to tell a repeat."""
        return f"Image(op={self.op!r}, before={self.before!r}, after={self.after!r}, has_only_key={self.has_only_key})"


@dataclass(frozen=True)
class Hints:
    """What a DDL statement says of columns that later messages will have, or lack."""

    defaults: Mapping[str, str | None] = field(default_factory=dict)  # None is one that cannot be worked out
    renamed: Mapping[str, str | None] = field(default_factory=dict)
    added: tuple[str, ...] = ()  # the earlier rows hold NULL in those that `defaults` lacks


@dataclass(frozen=True)
class Incoming:
    table: TableName
    kind: Literal["rows", "truncate", "ddl"]
    origin: str = ""  # the kind of connector, its name and its database. Two cannot share a table.
    micros: int | None = None  # when the source made the change
    stamp: Stamp | None = None
    may_repeat: bool = False  # whether `stamp` tells a repeat from a new message
    images: tuple[Image, ...] = ()
    key: tuple[str, ...] = ()
    columns: Callable[[], tuple[FeedColumn, ...]] = tuple  # raises BadMessageError
    needs_all_columns: bool = False  # a column that is missing may still be there
    old_key: Raw | None = None  # of the insert that is one half of a key change, if it may need the other
    has_new_key: bool = False  # it is the other half
    statement: str | None = None
    hints: Hints = Hints()
    ends_table: bool = False  # the source has dropped or renamed it
    is_tombstone: bool = False

    @property
    def is_snapshot(self) -> bool:
        return bool(self.images) and self.images[0].op == "r"


@dataclass(frozen=True)
class Tombstone:
    key: Raw
    columns: Callable[[TableName, str, tuple[str, ...]], tuple[FeedColumn, ...]]  # given the table, origin and key
