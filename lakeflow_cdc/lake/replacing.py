"""The fast path's merge that follows a TRUNCATE in the same commit. It reads none of the table's files."""

from dataclasses import replace

from lakeflow_cdc.lake.files.split import Split
from lakeflow_cdc.lake.files.upsert import Upsert
from lakeflow_cdc.lake.protocol import DirectMerge, LakeTable
from lakeflow_cdc.model.schema.table import TableSchema


def replacing_merge(table: LakeTable, schema: TableSchema) -> DirectMerge:
    """Do as `LakeTable.direct_merge` does, but merge into no rows, and have the result replace all the table's."""
    current = table.file_table(schema)
    upsert = Upsert.of(replace(current.files, stored=()), {})
    return DirectMerge(upsert, current.commit, Split(upsert), [file.name for file in current.files.stored])
