"""DDL that a landed table can follow with no new read of the source."""

from dataclasses import dataclass
from datetime import datetime

from lakeflow_cdc.model.log.deletions import Deletion
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.table import TableSchema
from lakeflow_cdc.model.stored import stored


@stored("column value withheld")
@dataclass(frozen=True)
class Origin:
    """The source of a column's values after the DDL, for the rows that existed before it."""

    column: str | None = None  # the values of this earlier column
    value: str | None = None  # else this one: a number in decimal, a time in ISO form and UTC, bytes in hex
    withheld: bool = False  # there is a value, but capture hides the column


@stored("position table schema origins before rows reprinted deleted sequence committed_at")
@dataclass(frozen=True)
class SchemaChange:
    """One statement's effect on one table's columns and rows."""

    position: Position
    table: TableName
    schema: TableSchema | None = None  # None if it is unchanged
    origins: tuple[Origin, ...] | None = None  # one for each column of `schema`. None if no row remains.
    before: str | None = None  # the fingerprint of the columns that `origins` name
    rows: int | None = None  # how many a tool copied, where it made the change through a shadow table
    reprinted: tuple[str, ...] = ()  # the earlier columns in which an impossible date may now read otherwise
    deleted: Deletion | None = None  # the rows that it removes. It then changes nothing else, and has no `origins`.
    # Of a TRUNCATE that is part of a transaction: its number among the row images there, and the commit's time.
    sequence: int | None = None
    committed_at: datetime | None = None

    @property
    def empties(self) -> bool:
        """Whether no row remains, as after TRUNCATE."""
        return self.origins is None and self.deleted is None

    @property
    def sortable(self) -> str:
        """The `_cdc_position` of the deletes that stand for the rows which it removes."""
        return self.position.of_change(self.sequence or 1)

    def affects(self, earlier: TableSchema) -> bool:
        """Return whether the change affects the table. It does not if it only reprints texts that the table lacks."""
        if not self.reprinted or self.rows is not None or set(self.reprinted) & set(earlier.texts):
            return True
        return (self.schema, self.origins) != (earlier, tuple(Origin(column.name) for column in earlier.columns))

    def keeps_key(self, earlier: TableSchema) -> bool:
        """Return whether the key consists of the same columns as before, whatever their names."""
        if self.schema is None or self.origins is None:
            return True
        origins = {column.name: origin.column for column, origin in zip(self.schema.columns, self.origins, strict=True)}
        return {origins[name] for name in self.schema.key_names} == set(earlier.key_names)
