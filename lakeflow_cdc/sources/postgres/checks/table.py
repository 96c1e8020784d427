"""Warns of what replicating a table costs. `schema/eligibility.py` says whether it can be replicated at all."""

from collections.abc import Iterator

from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.model.schema.table import TableSchema
from lakeflow_cdc.sources.postgres.client.connection import quote
from lakeflow_cdc.sources.postgres.schema.definition import PgColumn, PgTable
from lakeflow_cdc.sources.postgres.schema.eligibility import quoted_name


def warnings(table: PgTable, schema: TableSchema, is_indexed: bool = True) -> list[Problem]:
    """Return the warnings. `is_indexed` says whether an index lets the table be split into chunks."""
    found = (*_of_key(table, schema, is_indexed), *_of_columns(table, schema))
    return [Problem("warning", f"{table.name} {cause}", fix) for cause, fix in found]


def _of_key(table: PgTable, schema: TableSchema, is_indexed: bool) -> Iterator[tuple[str, str]]:
    if not (key := [part.name for part in schema.key]):
        yield (
            "has no key, so it lands as a multiset. One task copies it in one piece, with a temporary slot, and starts "
            "over after a crash. Each batch looks for its rows by all their columns.",
            "If it is large or busy, add a primary key, or name its columns with a rule's `key`.",
        )
        return
    index = (
        f"INDEX {'CONCURRENTLY ' * (not table.is_partitioned)}ON {quoted_name(table)} ({', '.join(map(quote, key))});"
    )
    if not is_indexed:
        yield "has no B-tree index that leads with its key, so one task copies it in one piece.", f"CREATE {index}"
    if not schema.key_is_enforced:
        yield (
            "has a key that may land twice. Each batch checks its keys in the lake, and a duplicate stops the table.",
            "Nothing, if the key is unique. Otherwise name another with a rule's `key`.",
        )


def _of_columns(table: PgTable, schema: TableSchema) -> Iterator[tuple[str, str]]:
    if table.unlogged_columns:
        names = ", ".join(name for name, _ in table.unlogged_columns)
        yield (
            f"has generated columns that the WAL lacks, so they do not land: {names}.",
            "If you need them, compute them with a rule's `derive`.",
        )
    lake_types = {column.name: column.lake_type for column in schema.columns}
    if as_text := [c.name for c in table.columns if _is_numeric(c) and "string" in lake_types.get(c.name, "")]:
        yield (
            f"has numerics that no decimal of 38 digits can hold, so they land as text: {', '.join(as_text)}.",
            "Declare them with a precision, as in numeric(18,4), or cast them with a rule's `derive`.",
        )


def _is_numeric(column: PgColumn) -> bool:
    return (column.type.element or column.type).kind == "numeric"
