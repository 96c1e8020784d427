"""The columns that keep the text of the values which another column's type cannot hold, such as `1985-00-00`.

A landed table has one only for a column that has had such a value, and a batch of rows only if it holds one.
"""

import json
from collections.abc import Iterable
from dataclasses import replace

import pyarrow as pa

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.rules.masks import Mask
from lakeflow_cdc.model.schema.table import TEXT_PREFIX, Column, TableSchema

_UNEXPECTED = "Its table in the lake has no column for the text of "


def require_room(rows: pa.Table, schema: TableSchema) -> None:
    if names := [name for name in texts_in(rows) if name not in schema.texts]:
        raise TableError(_UNEXPECTED + json.dumps(names))


def lacking_room(error: TableError) -> list[str]:
    """The columns that `require_room` has named, if it raised this. From a Spark task, only the message comes back."""
    reason = str(error)
    return json.loads(reason.removeprefix(_UNEXPECTED)) if reason.startswith(_UNEXPECTED) else []


def text_column(name: str) -> Column:
    return Column(TEXT_PREFIX + name, "string")


def texts_among(names: Iterable[str]) -> tuple[str, ...]:
    """The columns whose text columns are among those names."""
    return tuple(name.removeprefix(TEXT_PREFIX) for name in names if name.startswith(TEXT_PREFIX))


def texts_in(rows: pa.Table) -> tuple[str, ...]:
    return texts_among(
        name for name in rows.column_names if name.startswith(TEXT_PREFIX) and rows[name].null_count < len(rows)
    )


def with_texts(schema: TableSchema, names: Iterable[str], mask: Mask) -> TableSchema:
    """With those too, in any case, as far as it has them and lands them in clear."""
    wanted = {name.casefold() for name in (*schema.texts, *names)}
    texts = (one.name for one in schema.columns if one.name.casefold() in wanted and not mask.hiding(one.name))
    return replace(schema, texts=tuple(texts)) if wanted else schema


def with_every_text(schema: TableSchema, mask: Mask) -> TableSchema:
    """With all that a read of the source can bring."""
    return with_texts(schema, (one.name for one in schema.columns if one.lake_type in ("date", "timestamp_ntz")), mask)


def as_landed(schema: TableSchema, mask: Mask) -> TableSchema:
    """The columns that the mask leaves, and after them the text columns, as values like any other."""
    masked = mask.schema(schema)
    texts = (text_column(name) for name in schema.texts if not mask.hiding(name))
    return replace(masked, columns=(*masked.columns, *texts), texts=())


def padded(rows: pa.Table, schema: TableSchema) -> pa.Table:
    """With NULLs for the landed schema's text columns that the rows lack."""
    for column in schema.columns:
        if column.name.startswith(TEXT_PREFIX) and column.name not in rows.column_names:
            rows = rows.append_column(column.name, pa.nulls(len(rows), pa.string()))
    return rows


def stacked(batches: Iterable[pa.Table]) -> pa.Table:
    """Of batches that differ only in their text columns."""
    return pa.concat_tables(batches, promote_options="default")
