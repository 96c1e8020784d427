"""Fills in the values that a feed left out of an image, from what the same row held before.

The omitted values are the large ones, and a step's budget does not count them. So they stay in Spark's operators, which
can spill. One task follows each row from key to key, and that task sees only the keys.
"""

from collections.abc import Iterable, Iterator
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from lakeflow_cdc.apply.read.decode import spark_schema
from lakeflow_cdc.lake.equality import having
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.segment import REMOVALS, UNCHANGED, UPDATE
from lakeflow_cdc.model.schema.table import OP, POSITION, TEXT_PREFIX, TableSchema, arrow_type
from lakeflow_cdc.model.text.spark_sql import quote, text

_ROW, _BEGAN, _KEY, _UNFILLED = "_cdc_row", "_cdc_began", "_cdc_key_", "_cdc_unfilled"
_LANDED = ""  # stands for the position of a landed row, and sorts before every real position


def filled(changes: DataFrame, landed: DataFrame, schema: TableSchema) -> DataFrame:
    """Return the changes with their omitted values. Raise TableError if a row has no earlier value."""
    listed = {name for (name,) in changes.select(F.explode(UNCHANGED)).distinct().collect()}
    names = [column.name for column in schema.landed_columns]
    # Each omitted column, together with its text column if it has one.
    omitted = {
        name: [column for column in (name, TEXT_PREFIX + name) if column in names] for name in names if name in listed
    }
    if not omitted:
        return changes.drop(UNCHANGED)
    keys = [f"{quote(name)} AS {_KEY}{index}" for index, name in enumerate(schema.key_names)]
    earlier = having(landed, changes, schema.key_names).selectExpr(
        *(quote(name) for columns in omitted.values() for name in columns),
        f"'{_LANDED}' AS {POSITION}",
        f"STRUCT('{_LANDED}' AS {_BEGAN}, {', '.join(keys)}) AS {_ROW}",
    )
    images = changes.join(_rows_of(changes, schema, keys), POSITION).unionByName(earlier, allowMissingColumns=True)
    result = _filled_forward(images, omitted, names).where(F.col(POSITION) != _LANDED).localCheckpoint()
    if lacking := result.where(~F.col(OP).isin(*REMOVALS) & F.col(_UNFILLED).isNotNull()).select(_UNFILLED).first():
        raise TableError(
            f"The feed left {lacking[0]} out of a row, and the lake has no earlier value of that row. "
            "Have the source log whole rows, and land a new snapshot of the connector's as a new source."
        )
    return result.drop(_UNFILLED)


def _filled_forward(images: DataFrame, omitted: dict[str, list[str]], names: list[str]) -> DataFrame:
    """Give each image the last value that its row was given. The value is in a struct, so that NULL counts as given."""
    so_far = f"OVER (PARTITION BY {_ROW} ORDER BY {POSITION} ROWS UNBOUNDED PRECEDING)"
    given, values, unfilled = [], dict[str, str](), []
    for number, (name, columns) in enumerate(omitted.items()):
        fields = ", ".join(f"{quote(column)} AS c{index}" for index, column in enumerate(columns))
        is_omitted, last = f"ARRAY_CONTAINS({UNCHANGED}, {text(name)})", f"_cdc_given_{number}"
        given.append(f"LAST(IF({is_omitted}, NULL, STRUCT({fields})), TRUE) {so_far} AS {last}")
        values |= {column: f"{last}.c{index} AS {quote(column)}" for index, column in enumerate(columns)}
        unfilled.append(f"IF({last} IS NULL, {text(name)}, NULL)")
    return images.selectExpr("*", *given).selectExpr(
        *(values.get(name, quote(name)) for name in names), f"COALESCE({', '.join(unfilled)}) AS {_UNFILLED}"
    )


def _rows_of(changes: DataFrame, schema: TableSchema, keys: list[str]) -> DataFrame:
    """Return the identity of the row at each position: where the row began, and the key that it had then."""
    parts = [
        pa.field(f"{_KEY}{index}", arrow_type(schema.lake_type(column)))
        for index, column in enumerate(schema.key_names)
    ]
    shape = pa.schema([(POSITION, pa.string()), (_BEGAN, pa.string()), *parts])
    rows = changes.selectExpr(POSITION, OP, *keys).repartition(1).mapInArrow(partial(_task, shape), spark_schema(shape))
    return rows.select(POSITION, F.struct(*shape.names[1:]).alias(_ROW))


def _task(shape: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    if parts := list(batches):
        images = pa.Table.from_batches(parts).sort_by(POSITION)
        keys, positions = images.select(shape.names[2:]), images[POSITION].to_pylist()
        starts = list(beginnings(images[OP].to_pylist(), zip(*keys.to_pydict().values(), strict=True)))
        began = pa.array([_LANDED if is_landed else positions[first] for first, is_landed in starts])
        first_keys = keys.take([first for first, _ in starts])
        yield from pa.table([images[POSITION], began, *first_keys.columns], shape.names).cast(shape).to_batches()


def beginnings(ops: list[str], keys: Iterable[object]) -> Iterator[tuple[int, bool]]:
    """Yield for each image the index of its row's first image, and whether that row is in the lake.

    An old image continues the last row that had its key, and an update's new image continues its old image.
    """
    row_by_key: dict[object, tuple[int, bool] | None] = {}  # None once the row has left that key
    row = (0, False)
    for index, (op, key) in enumerate(zip(ops, keys, strict=True)):
        if op in REMOVALS:
            row = row_by_key.get(key) or (index, key not in row_by_key)
        elif op != UPDATE or not index or ops[index - 1] not in REMOVALS:
            row = (index, False)
        row_by_key[key] = None if op in REMOVALS else row
        yield row
