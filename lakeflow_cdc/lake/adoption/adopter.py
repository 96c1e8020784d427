"""Carries out a plan on a foreign table.

No step is recorded. The table's own columns and properties show which are left, so a new plan finishes after a crash.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from lakeflow_cdc.lake.adoption import consent
from lakeflow_cdc.lake.adoption.consent import Consent
from lakeflow_cdc.lake.adoption.conversions import converted
from lakeflow_cdc.lake.adoption.foreign import RENAMING, ForeignColumn, ForeignTable
from lakeflow_cdc.lake.adoption.plan import Plan
from lakeflow_cdc.lake.schema_diff import SchemaDiff
from lakeflow_cdc.lake.sql import datetimes
from lakeflow_cdc.lake.sql.table import SqlTable, arrangement_properties
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.schema_change import Origin
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.schema.table import Column, TableSchema
from lakeflow_cdc.model.text.spark_sql import quote
from lakeflow_cdc.telemetry.failpoints import failpoint

_DECLARED_TEXT = "__CHAR_VARCHAR_TYPE_STRING"  # in a column's metadata


@dataclass(frozen=True)
class Adopter(ABC):
    """Inspects and readies one table. A subclass has what differs by format."""

    table: SqlTable

    @abstractmethod
    def inspect(self, layout: Layout) -> ForeignTable:
        """Describe the table, and change nothing. A feature that the layout's properties turn on is not lacking."""

    @abstractmethod
    def protocol_properties(self, features: Collection[Consent], layout: Layout) -> Mapping[str, str]:
        """Return the properties that turn on these features, and those that the layout asks for."""

    def finish(self, schema: TableSchema, layout: Layout) -> None:
        """Do what is left once the table has the landed columns."""
        self.table.settle(schema, layout)

    def ready(
        self, found: ForeignTable, plan: Plan, schema: TableSchema, layout: Layout, allowed: Collection[Consent]
    ) -> None:
        """Give the table everything that a target of the schema has, except its owner."""
        table, before = self.table, self.table.properties()
        in_utc = datetimes.listing(datetimes.datetime_names(schema.columns)) if plan.in_utc else {}
        given = consent.recorded({*consent.allowed_in(before), *allowed})
        table.set_properties({**self.protocol_properties(plan.features, layout), **given, **in_utc})
        if datetimes.IN_UTC in before and not in_utc:
            table.unset_properties([datetimes.IN_UTC])
        failpoint("adopt.consented", table=table.sql_name)
        if plan.rewrites:
            self._rewrite(found, schema, layout)
        else:
            self.loosen(found)
            self._alter(found, datetimes.as_stored(schema, in_utc).landed_columns)
        failpoint("adopt.altered", table=table.sql_name)
        if limited := [column.name for column in self.columns() if column.declared_text]:  # Spark would pad a CHAR.
            raise TableError(f"This Spark has kept the length of {', '.join(limited)}. Adopt it with Spark 4.")
        self.finish(schema, layout)
        table.set_properties({**layout.properties, **arrangement_properties(layout)})

    def columns(self) -> tuple[ForeignColumn, ...]:
        return tuple(
            ForeignColumn(
                field.name, field.dataType.simpleString(), field.metadata.get(_DECLARED_TEXT), not field.nullable
            )
            for field in self.table.session().table(self.table.sql_name).schema
        )

    def loosen(self, found: ForeignTable) -> None:
        """Let each column take any value of its type. The source may lengthen text, and a zero date lands as NULL."""
        for column in found.columns:
            if column.declared_text:
                self.table.alter(f"ALTER COLUMN {quote(column.name)} TYPE string")
            if column.is_required:
                self.table.alter(f"ALTER COLUMN {quote(column.name)} DROP NOT NULL")

    def _alter(self, found: ForeignTable, wanted: tuple[Column, ...]) -> None:
        origins = []
        for column in wanted:
            name = old.name if (old := found.column_for(column.name)) else None
            if name and name != column.name and not name.startswith(RENAMING):
                self.table.alter(f"RENAME COLUMN {quote(name)} TO {quote(name := RENAMING + name)}")
            origins.append(Origin(name))
        current = [(column.name, column.stored_type) for column in self.columns()]
        stored = TableSchema(tuple(Column(*column) for column in current), ())
        for clause in SchemaDiff(stored, TableSchema(wanted, ()), tuple(origins)).clauses(current):
            self.table.alter(clause)

    def _rewrite(self, found: ForeignTable, schema: TableSchema, layout: Layout) -> None:
        values = ", ".join(
            f"{converted(found.column_for(column.name), column.lake_type)} AS {quote(column.name)}"
            for column in schema.landed_columns
        )
        self.table.replace_by(f"(SELECT {values} FROM {self.table.sql_name})", schema, layout, found.size, {})
