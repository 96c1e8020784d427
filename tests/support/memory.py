"""Applies segments to rows in memory, strictly: a change that does not fit the rows before it fails."""

import math
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial
from itertools import product

import pyarrow as pa
import pyarrow.compute as pc

from lakeflow_cdc.compute.arrow import zero_filled
from lakeflow_cdc.model.log.segment import NEW, OLD
from lakeflow_cdc.model.schema.table import TEXT_PREFIX, TableSchema, arrow_schema
from lakeflow_cdc.model.schema.text_columns import stacked, texts_in
from tests.support.partitions import is_in_doubt, meets

_PARSERS = {
    **dict.fromkeys(("int", "bigint"), int),
    **dict.fromkeys(("float", "double"), float),
    "decimal": Decimal,
    "boolean": {"true": True, "false": False}.get,
    "string": str,
    "binary": bytes.fromhex,
    "date": date.fromisoformat,
    "timestamp_ntz": datetime.fromisoformat,
    "timestamp": lambda text: datetime.fromisoformat(text).replace(tzinfo=UTC),
}


@dataclass
class Held:
    rows: pa.Table
    schema: TableSchema

    @classmethod
    def of(cls, rows, schema):
        """From the rows of a chunk."""
        texts = (TEXT_PREFIX + name for name in texts_in(rows))
        return cls(rows.select([*rows.column_names[: len(schema.columns)], *texts]), schema)


def replay(db, rows, segments, table, schema):
    return replay_all(db, {table: Held.of(rows, schema)}, segments)[table].rows


def replay_all(db, tables, segments):
    """It changes `tables`. One that is None there begins with its CREATE TABLE."""
    for segment in segments:
        for schema_change in (
            schema_change for schema_change in segment.schema_changes if schema_change.table in tables
        ):
            held = tables[schema_change.table] or Held(None, schema_change.schema)
            assert schema_change.before in (None, held.schema.fingerprint)
            assert schema_change.rows is None or schema_change.rows == len(held.rows)
            if deleted := schema_change.deleted:
                rows = held.rows.to_pylist()
                assert not any(is_in_doubt(row, deleted) for row in rows)
                held.rows = held.rows.filter(pa.array([not meets(row, deleted.rows) for row in rows], pa.bool_()))
                continue
            schema = schema_change.schema or held.schema
            tables[schema_change.table] = Held(_altered(held.rows, schema, schema_change.origins), schema)
        waiting = {}
        for changes in (changes for changes in segment.changes if changes.table in tables):
            schema = tables[changes.table].schema
            assert changes.fingerprint == schema.fingerprint
            waiting.setdefault(changes.table, []).append(zero_filled(db.source.decode(changes.rows), schema))
        parent_changes = [
            (parent_changes.cause, row)
            for parent_changes in segment.parent_changes
            for row in parent_changes.rows.to_pylist()
        ]
        for cause, action in sorted(parent_changes, key=lambda cause_and_row: _place(cause_and_row[1])):
            _take(tables, waiting, _place(action))
            _cascade(db, tables, cause, [*action[OLD].values()], action[NEW] and [*action[NEW].values()])
        _take(tables, waiting, (math.inf,))
    return tables


def _place(image):
    return image["_cdc_file"], image["_cdc_offset"], image["_cdc_sequence"]


def _take(tables, waiting, through):
    for name, batches in waiting.items():
        places = (batch.select(["_cdc_file", "_cdc_offset", "_cdc_sequence"]).to_pylist() for batch in batches)
        due = [pa.array([_place(image) <= through for image in images], pa.bool_()) for images in places]
        tables[name].rows = _changed(tables[name].rows, list(map(pa.Table.filter, batches, due)))
        waiting[name] = [batch.filter(pc.invert(mask)) for batch, mask in zip(batches, due, strict=True)]


def _cascade(db, tables, cause, old, new):
    """As InnoDB does it: row by row, and depth first."""
    for name, held in ((name, held) for name, held in tables.items() if held):
        for key in (key for key in held.schema.own_foreign_keys(name) if cause in key.causes):
            values = new if key.reaction(cause.event) == "cascade" else [None] * len(old)
            changed = {name: now for name, was, now in zip(key.columns, old, values or old, strict=True) if was != now}
            kept, moves = [], []
            for row in held.rows.to_pylist():
                if all(map(partial(_equal, db), map(row.get, key.columns), old, key.comparisons)):
                    moves.append((row, values and row | changed))
                else:
                    kept.append(row)
            held.rows = pa.Table.from_pylist(kept + [after for _, after in moves if after], held.rows.schema)
            further = {
                foreign_cause
                for child in tables.values()
                if child
                for k in child.schema.foreign_keys
                for foreign_cause in k.causes
            }
            for (before, after), following in product(
                moves, sorted(foreign_cause for foreign_cause in further if foreign_cause.table == name)
            ):
                was, now = (row and _picked(row, following.columns) for row in (before, after))
                if (following.event == "update") == bool(after) and was != now:
                    _cascade(db, tables, following, was, now)


def _picked(row, names):
    lower = {name.lower(): value for name, value in row.items()}
    return [lower[name] for name in names]


def _equal(db, value, other, comparison):
    if not (isinstance(value, str) and isinstance(other, str)):
        return value is not None and value == other
    charset = comparison.collation.partition("_")[0]
    sides = (f"CONVERT(_utf8mb4 X'{text.encode().hex()}' USING {charset})" for text in (value, other))
    return db.sql(f"SELECT {' = '.join(sides)} COLLATE {comparison.collation}") == [(1,)]


def _altered(rows, schema, origins):
    shape = arrow_schema(schema.columns)
    if origins is None:
        return shape.empty_table()
    columns = []
    for column, field, origin in zip(schema.columns, shape, origins, strict=True):
        kind = column.lake_type.partition("(")[0]
        if origin.column:
            kept = rows[origin.column].to_pylist()
            values = [
                _PARSERS[kind](value) if kind in ("int", "bigint", "decimal") and value is not None else value
                for value in kept
            ]
        else:
            values = [None if origin.value is None else _PARSERS[kind](origin.value)] * len(rows)
        columns.append(pa.array(values, field.type))
    altered = pa.table(columns, schema=shape)
    for column, origin in zip(schema.columns, origins, strict=True):
        if origin.column in texts_in(rows):
            altered = altered.append_column(TEXT_PREFIX + column.name, rows[TEXT_PREFIX + origin.column])
    return altered


def _changed(rows, batches):
    texts = {TEXT_PREFIX + name: pa.string() for changes in batches for name in texts_in(changes)}
    rows, held = stacked([rows, pa.schema(texts).empty_table()]), {}
    for row in rows.to_pylist():
        held.setdefault(repr(row), []).append(row)
    images = [image for changes in batches for image in changes.to_pylist()]
    for image in sorted(images, key=_place):
        row = {name: image.get(name) for name in rows.column_names}
        if image["_cdc_op"] in "db":
            held[repr(row)].pop()
        else:
            held.setdefault(repr(row), []).append(row)
    return pa.Table.from_pylist([row for equal in held.values() for row in equal], rows.schema)
