"""Inspects and readies an Iceberg table that another tool has loaded."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile

from lakeflow_cdc.lake.adoption.adopter import Adopter
from lakeflow_cdc.lake.adoption.consent import Consent
from lakeflow_cdc.lake.adoption.foreign import ForeignTable
from lakeflow_cdc.lake.files.edits import NeedsSparkError
from lakeflow_cdc.lake.iceberg import equality_deletes, schemas
from lakeflow_cdc.lake.iceberg.manifests import EQUALITY_DELETES
from lakeflow_cdc.lake.iceberg.opened import OpenedTable
from lakeflow_cdc.lake.iceberg.table import IcebergSqlTable
from lakeflow_cdc.model.schema.layout import Layout, Partition
from lakeflow_cdc.model.schema.table import TableSchema
from lakeflow_cdc.model.text.spark_sql import quote
from lakeflow_cdc.telemetry.logs import log

_VERSION = "format-version"
_LOST: Mapping[Consent, str] = {"format-version-2": "readers of only version 1 of Iceberg's format cannot read it"}
_NO_METADATA = (
    "Its folder has files, but no metadata as a Hadoop catalog writes it. If the table is in a catalog, name that in "
    "`sink.catalog`."
)


@dataclass(frozen=True)
class IcebergAdopter(Adopter):
    table: OpenedTable

    def inspect(self, layout: Layout) -> ForeignTable:
        own_types, in_specs = dict[str, str](), set[str]()
        with suppress(NeedsSparkError):
            if not (metadata := self.table.operations.current()):
                return ForeignTable(obstacles=(_NO_METADATA,))
            fields = schemas.current_schema(metadata.head)["fields"]
            own_types = {field["name"]: str(field["type"]) for field in fields}
            specs = metadata.head.get("partition-specs") or ()
            sources = {partition.get("source-id") for spec in specs for partition in spec["fields"] or ()}
            in_specs = {field["name"] for field in fields if field["id"] in sources}
        if times := [name for name, kind in own_types.items() if kind == "time"]:
            cause = f"Spark cannot read Iceberg's type time, which these columns have: {', '.join(times)}."
            return ForeignTable(obstacles=(f"{cause} Drop them with another engine, and `adopt` adds them as text.",))
        # Spark shows these types as string and binary, though they take only some values of those.
        narrower = {name: kind for name, kind in own_types.items() if kind.startswith(("uuid", "fixed"))}
        properties, partitions = self._properties(), tuple(self._partitions())
        [(size, deletes)] = self.table.run(
            f"SELECT SUM(file_size_in_bytes), COUNT_IF(content = {EQUALITY_DELETES}) FROM {self.table.sql_name}.files"
        )
        return ForeignTable(
            tuple(replace(old, stored_type=narrower.get(old.name, old.stored_type)) for old in self.columns()),
            partitions,
            size=size or 0,
            lacks=_LOST if {**properties, **layout.properties}[_VERSION] == "1" else {},
            widens=self.table.promotes,
            lasting_columns=frozenset({*in_specs, *(partition.column for partition in partitions)}),
            identifier_fields=tuple(filter(None, properties.get("identifier-fields", "[]")[1:-1].split(","))),
            equality_deletes=deletes,
        )

    def protocol_properties(self, features: Collection[Consent], layout: Layout) -> Mapping[str, str]:
        version = layout.properties.get(_VERSION, "2" if features else None)
        return {_VERSION: version} if version else {}

    def loosen(self, found: ForeignTable) -> None:
        if found.identifier_fields:  # These must be required.
            self.table.alter(f"DROP IDENTIFIER FIELDS {', '.join(map(quote, found.identifier_fields))}")
        super().loosen(found)

    def finish(self, schema: TableSchema, layout: Layout) -> None:
        table, properties = self.table, self._properties()
        lacking = {
            key: value for key, value in table.default_properties(schema, layout).items() if key not in properties
        }
        if properties[_VERSION] == "1":  # It has no delete files.
            lacking = {key: value for key, value in lacking.items() if value != "merge-on-read"}
        table.set_properties(lacking)
        super().finish(schema, layout)
        try:
            equality_deletes.convert(table, schema)
        except NeedsSparkError as reason:
            log.debug("Spark applies any equality deletes of %s. %s", table.display_name, reason)
        # A version is read with the columns that it was written with.
        if table.read(table.version()).dtypes != table.read().dtypes:
            table.commit_nothing()

    def _properties(self) -> Mapping[str, str]:
        """Return the properties as Spark shows them, with the format's version and the identifier fields."""
        return IcebergSqlTable.properties(self.table)

    def _partitions(self) -> Iterator[Partition]:
        """Yield the partitions from DESCRIBE, which has one section for plain columns and another for transforms."""
        rows = self.table.ask(f"DESCRIBE TABLE {self.table.sql_name}")
        section = list(dropwhile(lambda row: not row.col_name.startswith("# Partition"), rows))
        for row in takewhile(lambda row: row.col_name, section[1:]):
            if row.col_name != "# col_name":
                partition = Partition.parse(row.data_type if section[0].col_name == "# Partitioning" else row.col_name)
                yield replace(partition, column=_unquoted(partition.column))


def _unquoted(name: str) -> str:
    return name[1:-1].replace("``", "`") if name.startswith("`") else name
