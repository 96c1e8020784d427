"""Turns a deletion into Spark SQL conditions on the table that a route is landed in."""

from collections.abc import Sequence

from lakeflow_cdc.lake.sql.calendar import clear_of_the_gap
from lakeflow_cdc.lake.sql.conditions import any_of
from lakeflow_cdc.model.log.bounds import Bounds
from lakeflow_cdc.model.log.deletions import ColumnMatch, Condition, Deletion
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.schema.table import POSITION, Column, TableSchema
from lakeflow_cdc.model.schema.target import find
from lakeflow_cdc.model.schema.text_columns import text_column
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.text.spark_sql import literal, quote, text


def why_undecidable(copy: Copy, deletion: Deletion) -> str | None:
    """Return why the landed rows cannot show which of them were deleted, or None if they can."""
    for name in deletion.columns:
        if copy.rule.mask.hiding(name):
            return f"{deletion.reason} They go by {name}, which a rule hides."
    for match in (match for group in deletion.rows for match in group if not match.part):
        ends = (end for end in (match.start, match.end, *(match.values or ())) if isinstance(end, int))
        for end in ends:
            bounds: Bounds = {match.column: (end, end)}
            if clear_of_the_gap(bounds, copy.schema) != bounds:
                return f"{deletion.reason} Spark cannot compare dates in October 1582."
    return None


def deleted(copy: Copy, deletion: Deletion, position: Position) -> str:
    """Return a condition for the rows that the statement at `position` removed.

    A chunk that was read after the statement has none of those rows, and may have new rows that must stay.
    """
    condition = _any(deletion.rows, copy.schema)
    return f"({condition}) AND {POSITION} <= {text(position.sortable)}" if position < copy.high else condition


def in_doubt(copy: Copy, recorded: Copy, deletion: Deletion, columns: Sequence[Column]) -> str | None:
    """Return a condition for the rows that `deleted` may judge wrongly, or None if there can be none.

    `recorded` is the copy as it was made, before any DDL. `columns` are those of the landed table.
    """
    texts = (find(columns, text_column(name).name) for name in deletion.columns)
    doubts = [f"{quote(column.name)} IS NOT NULL" for column in texts if column]
    if recorded.schema.generated is None:  # Version 0.1.0 made the copy, and landed impossible dates with no text
        dates = (name for name in deletion.columns if copy.schema.lake_type(name) in ("date", "timestamp_ntz"))
        doubts += [f"{quote(name)} IS NULL" for name in dates]
    if deletion.sure is not None:
        doubts.append(f"NOT ({_any(deletion.sure, copy.schema)})")
    return " OR ".join(doubts) or None


def _any(condition: Condition, schema: TableSchema) -> str:
    """Return the condition as SQL that is never NULL, so that it can be negated."""
    groups = (" AND ".join(_test(match, schema) for match in group) or "TRUE" for group in condition)
    return any_of([f"({group})" for group in groups]) or "FALSE"


def _test(match: ColumnMatch, schema: TableSchema) -> str:
    column = quote(match.column)
    if match.values == ():
        return f"{column} IS NULL" if match.null else "FALSE"
    value, lake_type = (f"{match.part}({column})", "int") if match.part else (column, schema.lake_type(match.column))
    limits = ((">=", match.start), ("<", match.end))
    tests = [f"{value} {sign} {_constant(limit, lake_type)}" for sign, limit in limits if limit is not None]
    if match.values:
        tests.append(f"{value} IN ({', '.join(_constant(listed, lake_type) for listed in match.values)})")
    passes = " AND ".join([f"{column} IS NOT NULL", *tests])
    return f"({column} IS NULL OR {passes})" if match.null else passes


def _constant(value: int | str, lake_type: str) -> str:
    """Return a bound as SQL. A bound may lie beyond its column's type, so a number gets no cast."""
    return literal(value, lake_type) if lake_type in ("date", "timestamp", "timestamp_ntz", "string") else str(value)
