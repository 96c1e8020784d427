"""Finds the cascades of a table that cannot land because one of its columns has a reserved name."""

from collections.abc import Sequence
from dataclasses import replace

from lakeflow_cdc.model.log.segment import ParentChanges
from lakeflow_cdc.model.schema.table import is_reserved_name
from lakeflow_cdc.sources.mysql.binlog.rows import RowEvent, decode_events
from lakeflow_cdc.sources.mysql.binlog.table_map import RowLayout


def parent_changes_alone(layout: RowLayout, events: Sequence[RowEvent]) -> list[ParentChanges]:
    """Return the parent changes of a table whose rows are not sent.

    The table's columns are decoded beside the metadata columns, so a column with a reserved name is renamed first.
    """
    causes = {replace(cause, columns=tuple(map(_unreserved, cause.columns))): cause for cause in layout.causes}
    fields = tuple(
        replace(field, column=replace(field.column, name=_unreserved(field.column.name))) for field in layout.fields
    )
    _, parent_changes = decode_events(replace(layout, fields=fields, causes=tuple(causes)), events)
    return [replace(changes, cause=causes[changes.cause]) for changes in parent_changes]


def _unreserved(name: str) -> str:
    return f"{name} " if is_reserved_name(name) else name  # no name in MySQL ends in a space
