"""A table with a column named like lakeflow-cdc's own cannot land, but the cascades that it sets off still count."""

from collections.abc import Sequence
from dataclasses import replace

from lakeflow_cdc.model.log.segment import ParentChanges
from lakeflow_cdc.sources.mysql.binlog.rows import RowEvent, decode_events
from lakeflow_cdc.sources.mysql.binlog.table_map import Layout
from lakeflow_cdc.sources.mysql.schema.to_lake import is_own_name


def parent_changes_alone(layout: Layout, events: Sequence[RowEvent]) -> list[ParentChanges]:
    """Of a table whose rows are not sent. Its columns are decoded beside our own, so they must be told from those."""
    causes = {replace(cause, columns=tuple(map(_apart, cause.columns))): cause for cause in layout.causes}
    fields = tuple(replace(one, column=replace(one.column, name=_apart(one.column.name))) for one in layout.fields)
    _, parent_changes = decode_events(replace(layout, fields=fields, causes=tuple(causes)), events)
    return [replace(one, cause=causes[one.cause]) for one in parent_changes]


def _apart(name: str) -> str:
    return f"{name} " if is_own_name(name) else name  # no name in MySQL ends in a space
