"""What a source reads from its log: segments, with their row changes, gaps and statements."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

import pyarrow as pa

from lakeflow_cdc.model.log.cascades import Cause
from lakeflow_cdc.model.log.derivations import Derivation
from lakeflow_cdc.model.log.position import Cursor, Position
from lakeflow_cdc.model.log.schema_change import SchemaChange
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.source_types import Declared
from lakeflow_cdc.model.stored import stored

# With `_cdc_op` and `_cdc_committed_at`, the columns that follow a table's own in a batch of changes:
# the start of the change's transaction, and a number that rises through the transaction.
MAJOR, MINOR, SEQUENCE = "_cdc_file", "_cdc_offset", "_cdc_sequence"

# An update is two rows: BEFORE, then UPDATE. Taking BEFORE as a delete makes a key change need no case of its own.
READ, INSERT, UPDATE, DELETE, BEFORE = "r", "c", "u", "d", "b"
REMOVALS = (DELETE, BEFORE)

# Where a feed left values out: for each image, the columns that hold what the row held before.
UNCHANGED = "_cdc_unchanged"
UNCHANGED_FIELD = pa.field(UNCHANGED, pa.list_(pa.string()))
# Whether no image of a batch lacks a value, only old images do, or new ones too.
Lacking = Literal["", "old", "new"]

# In a batch of parent changes, two structs of the parent's columns. NEW is null for a delete.
OLD, NEW = "_cdc_old", "_cdc_new"

# By table, what the source needs to read its part of the log, in a form that only the source knows.
Definitions = Mapping[TableName, str]

# In order: the table's rows have changed, another table has taken its name, or no table has its name now.
GapKind = Literal["recopy", "replaced", "dropped"]

# In the counts of values that became NULL, this and a column's name count the arrays that were flattened.
FLATTENED = "_cdc_flattened_"

# Field metadata on a column that is still in the source's form, to be decoded only if the change survives.
ENCODING = b"lakeflow-cdc.encoding"


@dataclass(frozen=True)
class Changes:
    """Row images of one table and one schema, in the log's order.

    The text columns that these rows need come last. They are not part of the fingerprint.
    """

    table: TableName
    fingerprint: str
    key_names: tuple[str, ...]  # as far as it is known; it only chooses the bounds
    rows: pa.Table
    zero_dates: Counter[str] = field(default_factory=Counter)  # by column, the values that became NULL
    hidden: str = ""  # if any of the table's columns is hidden, one of `masks.LETTERS` for each
    key_id: str | None = None  # of the hashes among them
    declared: Declared | None = None


@dataclass(frozen=True)
class ParentChanges:
    """Changes to a parent table that trigger cascades, which the log leaves out."""

    cause: Cause
    rows: pa.Table  # OLD, NEW, the commit time, MAJOR, MINOR and SEQUENCE


@stored("position reason database table kind cascades direct children is_creation")
@dataclass(frozen=True)
class Gap:
    """A transaction that changed tables in a way that its row events do not show."""

    position: Position
    reason: str
    database: str | None = None  # None is any
    table: str | None = None
    kind: GapKind = "recopy"
    cascades: bool = True  # whether it may also have changed the tables that refer to these
    direct: bool = True  # if False, only the cascades are missing from the log
    children: tuple[TableName, ...] | None = None  # the other tables that those cascades reach, for subscribers
    is_creation: bool = False  # the table is new and has had no rows, so a subscriber has missed nothing

    def touches(self, name: TableName) -> bool:
        return reaches(self.database, self.table, name)


def reaches(database: str | None, table: str | None, name: TableName) -> bool:
    """Return whether the name has that database and table. None matches any."""
    return database in (None, name.database) and table in (None, name.table)


@stored("position time reach text")
@dataclass(frozen=True)
class Ddl:
    """A statement, for subscribers. Apply uses the schema changes and gaps that were derived from it instead."""

    position: Position
    time: datetime
    reach: tuple[tuple[str, str | None], ...]  # databases and tables. None is any.
    text: str | None  # None if it may reveal what a rule hides


@dataclass(frozen=True)
class Segment:
    """A stretch of the log: whole transactions, or a part of a single large one."""

    changes: tuple[Changes, ...]
    gaps: tuple[Gap, ...]
    end: Cursor
    complete_through: datetime | None  # by the source's clock; None if not yet known
    parent_changes: tuple[ParentChanges, ...] = ()
    definitions: Mapping[TableName, str | None] = field(default_factory=dict)  # those that changed; None is gone
    # The tables whose parent changes are tracked from this segment on, each with the position where that begins.
    cascades_since: Mapping[TableName, Position] = field(default_factory=dict)
    # Of one statement, which has the group to itself. Only a TRUNCATE may share it, with the rest of its transaction.
    # It then comes before the rows of its own segment.
    schema_changes: tuple[SchemaChange, ...] = ()
    precedes_ddl: bool = False  # if so, a table must be able to stop exactly at the segment's end
    statements: tuple[Ddl, ...] = ()
    held_back: Mapping[TableName, str] = field(default_factory=dict)  # tables whose changes are kept back, and why
    derivations: tuple[Derivation, ...] = ()  # of any tables. They come with their statement's rows, or before them.
    # Capture calls this once Kafka has committed the segment, maybe on another thread. The source may free its log.
    acknowledge: Callable[[], None] = field(default=lambda: None, compare=False)

    @property
    def has_content(self) -> bool:
        """Whether the segment has anything to send besides its position."""
        ddl = self.schema_changes or self.statements or self.precedes_ddl
        return any((self.changes, self.gaps, self.parent_changes, self.cascades_since, ddl))
