"""Counts the commits that changed a table's rows, from its history alone."""

from lakeflow_cdc.lake.protocol import LakeTable


def has_more_row_commits(table: LakeTable, after: int, through: int, than: int) -> bool:
    return table.has_more_row_commits(after, through, than)
