"""The columns that keep the text of the values which another column's type cannot hold, such as `1985-00-00`.

A landed table has one only for a column that has had such a value, and a batch of rows only if it holds one.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import replace

import pyarrow as pa

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.rules.masks import Mask
from lakeflow_cdc.model.schema.table import TEXT_PREFIX, Column, TableSchema, arrow_type

_UNEXPECTED = "Its table in the lake has no column for the text of "


def require_room(rows: pa.Table, schema: TableSchema) -> None:
    """Raise TableError if the rows need a text column that the table lacks."""
    if names := [name for name in texts_in(rows) if name not in schema.texts]:
        raise TableError(_UNEXPECTED + json.dumps(names))


def lacking_room(error: TableError) -> list[str]:
    """Return the columns that the error names, if `require_room` raised it. Only the message comes back from a task."""
    reason = str(error)
    return json.loads(reason.removeprefix(_UNEXPECTED)) if reason.startswith(_UNEXPECTED) else []


def text_column(name: str) -> Column:
    return Column(TEXT_PREFIX + name, "string")


def texts_among(names: Iterable[str]) -> tuple[str, ...]:
    """Return the columns whose text columns are among these names."""
    return tuple(name.removeprefix(TEXT_PREFIX) for name in names if name.startswith(TEXT_PREFIX))


def texts_in(rows: pa.Table) -> tuple[str, ...]:
    """Return the columns for which these rows have at least one text."""
    return texts_among(
        name for name in rows.column_names if name.startswith(TEXT_PREFIX) and rows[name].null_count < len(rows)
    )


def with_texts(schema: TableSchema, names: Iterable[str], mask: Mask) -> TableSchema:
    """Return the schema with text columns for these names too, ignoring case, unless a column is absent or hidden."""
    wanted = {name.casefold() for name in (*schema.texts, *names)}
    texts = (
        column.name for column in schema.columns if column.name.casefold() in wanted and not mask.hiding(column.name)
    )
    return replace(schema, texts=tuple(texts)) if wanted else schema


def with_every_text(schema: TableSchema, mask: Mask) -> TableSchema:
    """Return the schema with every text column that a read of the source can need."""
    kinds = {column.name: re.split("[(<]", column.lake_type)[0] for column in schema.columns}
    return with_texts(schema, (name for name, kind in kinds.items() if kind in schema.types_with_texts), mask)


def as_landed(schema: TableSchema, mask: Mask) -> TableSchema:
    """Return the columns that the mask leaves, followed by the kept columns and the text columns as ordinary ones."""
    masked = mask.schema(schema)
    texts = (text_column(name) for name in schema.texts if not mask.hiding(name))
    kept = (Column(column.name, column.lake_type) for column in schema.kept)
    return replace(masked, columns=tuple(dict.fromkeys((*masked.columns, *kept, *texts))), texts=())


def padded(rows: pa.Table, schema: TableSchema) -> pa.Table:
    """Return the rows with NULLs for each text column and kept column of the landed schema that they lack."""
    kept = {column.name for column in schema.kept}
    for column in schema.columns:
        if (column.name.startswith(TEXT_PREFIX) or column.name in kept) and column.name not in rows.column_names:
            rows = rows.append_column(column.name, pa.nulls(len(rows), arrow_type(column.lake_type)))
    return rows


def stacked(batches: Iterable[pa.Table]) -> pa.Table:
    """Concatenate batches that differ only in their text columns."""
    return pa.concat_tables(batches, promote_options="default")
