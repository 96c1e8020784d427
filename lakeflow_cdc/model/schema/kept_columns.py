"""The columns that the source has dropped, and that the lake keeps under `schema_changes: keep`.

They land like any other column, but no chunk and no change has a value for them. So a row holds NULL there once it has
been inserted or updated since the drop.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import count

from lakeflow_cdc.model.schema.table import Column, KeptColumn, TableSchema
from lakeflow_cdc.model.schema.target import DROPPED_PREFIX, find
from lakeflow_cdc.model.schema.text_columns import text_column

Keeping = dict[str, KeptColumn]  # the columns to keep, each by the name that has its values so far


def is_kept(schema: TableSchema, name: str) -> bool:
    return any(kept.name.casefold() == name.casefold() for kept in schema.kept)


def without_kept(landed: TableSchema) -> TableSchema:
    """Return a landed schema with only the columns for which the source has values."""
    columns = tuple(column for column in landed.columns if not is_kept(landed, column.name))
    return replace(landed, columns=columns, kept=())


def newly_kept(landed: TableSchema, dropped: Iterable[str]) -> list[KeptColumn]:
    """Return what has landed of the source's dropped columns, which includes their text columns."""
    pairs = ((find(landed.columns, stored), name) for name in dropped for stored in (name, text_column(name).name))
    return [KeptColumn(column.name, column.lake_type, name) for column, name in pairs if column]


def beside(kept: Collection[KeptColumn], columns: Collection[Column], may_set_aside: bool) -> Keeping:
    """Return the kept columns under names that `columns` leave free.

    A column whose name is in use again is set aside under another name, or else is no longer kept.
    """
    keeping: Keeping = {}
    taken = {column.name.casefold() for column in kept}
    for column in kept:
        if column.name.startswith(DROPPED_PREFIX) or not find(columns, column.origin):
            keeping[column.name] = column
        elif may_set_aside:
            name = next(name for name in names_aside(column.name) if name.casefold() not in taken)
            keeping[column.name] = replace(column, name=name)
            taken.add(name.casefold())
    return keeping


def names_aside(name: str) -> Iterable[str]:
    """Yield the names under which a dropped column's values can be set aside, in order of preference."""
    return (f"{DROPPED_PREFIX}{name}{f'_{number}' * (number > 1)}" for number in count(1))
