"""Whether a source table may land where its name puts it."""

from collections.abc import Iterable

from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.layout import Layout
from lakeflow_cdc.model.schema import OWN_PREFIX, TableSchema
from lakeflow_cdc.model.tables import SourceTable


def require_own(target: LakeTable, *copy_ids: str) -> None:
    if target.owner() not in copy_ids:
        raise TableError(
            f"The table at {target.place} is gone, or is no longer the one that this pipeline made. "
            "If another is there, move it away."
        )


def require_free(
    table: SourceTable,
    schema: TableSchema,
    layout: Layout,
    target: LakeTable,
    included: Iterable[SourceTable],
    owners: Iterable[str] = (),
) -> None:
    """`owners` are the copies whose table it may replace."""
    for other in included:
        # Spark's names ignore case, and so do catalogs and some disks.
        if other != table and str(other).casefold() == str(table).casefold():
            raise TableError(f"It and {other} of source {other.source} would land on one name. Exclude one of them.")
    require_fit(table, schema, layout, target)
    if target.owner() not in (None, *owners):
        raise TableError(
            f"{target.place} already holds data that is not this pipeline's, and it is left as it is. "
            "Move it away, or change the sink."
        )


def require_fit(table: SourceTable, schema: TableSchema, layout: Layout, target: LakeTable) -> None:
    for name in (table.name.database, *(column.name for column in schema.columns)):
        if name.lower().startswith(OWN_PREFIX):
            raise TableError(f"The name {name} starts with {OWN_PREFIX}, as lakeflow-cdc's own do. Rename it.")
    target.require_fit(schema, layout)
