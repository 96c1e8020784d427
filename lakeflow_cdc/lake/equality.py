"""Spark's expressions and joins for rows that are equal, where NULL equals NULL."""

from collections.abc import Container
from functools import reduce
from operator import and_

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from lakeflow_cdc.lake.sql.conditions import ALONE
from lakeflow_cdc.model.schema.table import TableSchema
from lakeflow_cdc.model.text.spark_sql import quote

_INEXACT = ("float", "double", "array<float>", "array<double>")  # Spark takes -0.0 for 0.0, but prints them differently


def exact(schema: TableSchema) -> list[Column]:
    """Return the schema's columns in a form in which equal means identical."""
    values = ((F.col(quote(column.name)), column.lake_type) for column in schema.columns)
    return [value.cast("string") if lake_type in _INEXACT else value for value, lake_type in values]


def as_struct(values: list[Column]) -> Column:
    """Pack the values into a struct. Two structs are equal if all their values are, where NULL equals NULL."""
    return F.struct(*(value.alias(f"c{index}") for index, value in enumerate(values)))


def having(rows: DataFrame, values: DataFrame, names: list[str], never_null: Container[str] = ()) -> DataFrame:
    """Keep the rows that equal some row of `values` in the named columns, where NULL equals NULL.

    Spark hashes a column more cheaply if it is among `never_null`.
    """
    return rows.alias("r").join(values.alias("v"), _alike(names, never_null), "left_semi")


def lacking(rows: DataFrame, values: DataFrame, names: list[str], never_null: Container[str] = ()) -> DataFrame:
    """Keep the rows that `having` leaves out."""
    return rows.alias("r").join(values.alias("v"), _alike(names, never_null), "left_anti")


def _alike(names: list[str], never_null: Container[str]) -> Column:
    ours, theirs = ([F.col(f"{alias}.{quote(name)}") for name in names] for alias in "rv")
    pairs = [
        left == right if name in never_null else left.eqNullSafe(right)
        for name, left, right in zip(names[:ALONE], ours, theirs, strict=False)
    ]
    if ours[ALONE:]:
        pairs.append(as_struct(ours[ALONE:]) == as_struct(theirs[ALONE:]))
    return reduce(and_, pairs)
