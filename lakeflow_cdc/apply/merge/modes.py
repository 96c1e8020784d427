"""The Spark transformations that turn row images into what a target of each mode stores, and back."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from pyspark.sql import Column, DataFrame, Window, WindowSpec
from pyspark.sql import functions as F

from lakeflow_cdc.apply.merge import keyless
from lakeflow_cdc.apply.read.decode import latest_per_key
from lakeflow_cdc.lake.equality import as_struct, exact, having
from lakeflow_cdc.lake.metadata.tables import epoch_micros
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.lake.sql.joins import with_keys_broadcast
from lakeflow_cdc.lake.sql.key_ranges import NO_RANGES, KeyRanges
from lakeflow_cdc.model.errors import OutdatedError
from lakeflow_cdc.model.log.position import SEQUENCE_DIGITS, TRANSACTION_LENGTH
from lakeflow_cdc.model.log.segment import BEFORE, DELETE, INSERT, READ, REMOVALS, UPDATE
from lakeflow_cdc.model.schema.table import COMMITTED_AT, OP, POSITION, TableSchema
from lakeflow_cdc.model.schema.target import DELETED, DROPPED_PREFIX, SOURCE, VALID_FROM, VALID_TO, Shape, find
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.text.spark_sql import quote

# The start of time under `history_from: beginning`. Spark has to convert an earlier timestamp between two calendars,
# and by default refuses to write one.
BEGINNING = datetime(1900, 1, 1, tzinfo=UTC)
_IS_NEW, _TRANSACTION = "_cdc_is_new", "_cdc_transaction"


def shape_in(table: LakeTable, copies: Sequence[Copy]) -> Shape:
    """Return the shape of the table that holds the copies' rows."""
    shape = copies[0].shape
    if not copies[0].spec.target_id:
        return shape
    shape = shape.holding(table.columns())
    for column in (column for copy in copies for column in copy.landed.columns):
        if not find(shape.values, column.name):
            raise OutdatedError(f"Its table in the lake has lost the column {column.name}.")
    return keyed_for(shape, copies)


def keyed_for(shape: Shape, copies: Sequence[Copy]) -> Shape:
    """Return the shape with its key spelt as its columns are."""
    nullable = {part.name.casefold() for copy in copies for part in copy.schema.key if part.nullable}
    spelt = {column.name.casefold(): column.name for column in shape.values}
    names = (part.name.casefold() for part in shape.key)
    key = (
        replace(part, name=spelt[name], nullable=name in nullable) for part, name in zip(shape.key, names, strict=True)
    )
    return replace(shape, key=tuple(key))


def aligned(rows: DataFrame, schema: TableSchema, *more: str) -> DataFrame:
    """Select the schema's columns by name. A column that the rows lack is NULL."""
    present = {name.casefold(): quote(name) for name in rows.columns}
    values = ((present.get(column.name.casefold(), "NULL"), column) for column in schema.landed_columns)
    return rows.selectExpr(
        *(f"CAST({value} AS {column.lake_type}) AS {quote(column.name)}" for value, column in values), *more
    )


def rows_of(stored: DataFrame, *copies: Copy) -> DataFrame:
    """Keep the stored rows that belong to the copies' routes."""
    return stored.where(F.col(SOURCE).isin([copy.label for copy in copies])) if copies[0].spec.merged else stored


def current(stored: DataFrame, shape: Shape) -> DataFrame:
    """Keep the stored rows that the source has now."""
    if shape.mode == "soft_delete":
        return stored.where(~F.col(DELETED))
    if shape.mode == "history":
        return stored.where(F.col(VALID_TO).isNull())
    if shape.mode == "append":
        last = latest_per_key(stored, shape.rows) if shape.key else keyless.uncancelled(stored, _compared(shape))
        return last.where(F.col(OP) != DELETE)
    return stored


def starts_at_beginning(copy: Copy) -> bool:
    """Return whether the copy's rows stand for all earlier time. They cannot if the target has a past of the table."""
    earlier = copy.recopy_history
    return copy.rule.history_from == "beginning" and not (earlier.continues or earlier.supersedes)


def is_row_of(copies: Sequence[Copy]) -> Column:
    """Return whether a row of a target belongs to one of the copies' routes."""
    if copies and copies[0].spec.merged:
        return F.col(SOURCE).isin([copy.label for copy in copies])
    return F.lit(bool(copies))


def timestamp(time: datetime) -> Column:
    return F.timestamp_micros(F.lit(epoch_micros(time)))


def begun(rows: DataFrame, shape: Shape, copies: Sequence[Copy] = ()) -> DataFrame:
    """Return what a target that has no history yet stores for these rows of the copies."""
    is_early = is_row_of(list(filter(starts_at_beginning, copies)))
    valid_from = F.when(is_early, timestamp(BEGINNING)).otherwise(F.col(COMMITTED_AT))
    return aligned(rows.withColumns({DELETED: F.lit(False), VALID_FROM: valid_from}), shape.stored)


def begun_values(position: str, time: datetime | None, copy: Copy) -> tuple[tuple[str, object], ...]:
    """Return the values that `marked` and then `begun` give every row, for the fast path's move of a first copy."""
    moment = epoch_micros(time or datetime.now(UTC))
    valid_from = epoch_micros(BEGINNING) if starts_at_beginning(copy) else moment
    return (POSITION, position), (COMMITTED_AT, moment), (VALID_FROM, valid_from), (DELETED, False)


def marked(rows: DataFrame, position: str, time: datetime | None) -> DataFrame:
    """Give all the rows one position and one commit time."""
    return rows.withColumns({POSITION: F.lit(position), COMMITTED_AT: timestamp(time or datetime.now(UTC))})


def difference(old: DataFrame, new: DataFrame, shape: Shape) -> DataFrame:
    """Return the deletes and reads that turn `old` into `new`. The caller sets their positions and times."""
    both = old.withColumn(OP, F.lit(DELETE)).union(new.withColumn(OP, F.lit(READ)))
    if not shape.key:
        return keyless.uncancelled(both, _compared(shape))
    pair, values = _each_key(shape).orderBy(OP), _values(shape)
    kept = F.lead(OP).over(pair).isNull() & (
        F.lag(OP).over(pair).isNull() | ~F.lag(values).over(pair).eqNullSafe(values)
    )
    return both.withColumn("_cdc_kept", kept).where("_cdc_kept").drop("_cdc_kept")


def rows_to_merge(
    images: DataFrame,
    stored: DataFrame | None,
    shape: Shape,
    whole: bool,
    ranges: KeyRanges = NO_RANGES,
    from_beginning: Sequence[Copy] = (),
) -> DataFrame:
    """Return the MERGE's source. `stored` is the table before these images, so a second run gives the same rows.

    `ranges` are those of the images' keys, if they have been found. For the routes in `from_beginning`, a read that
    gives a key its first version stands for all earlier time.
    """
    if shape.mode == "append":
        return _changes(images, shape)
    if shape.mode == "history":
        assert stored is not None
        return _versions(images, stored, shape, ranges, from_beginning)
    if not shape.key:
        assert stored is not None
        return keyless.multiset_changes(images, stored, shape.rows, whole)
    latest = latest_per_key(images, shape.rows)
    return latest.withColumn(DELETED, F.col(OP) == DELETE) if shape.mode == "soft_delete" else latest


def _changes(images: DataFrame, shape: Shape) -> DataFrame:
    """Return the rows for `append` mode.

    An update that changes the key, or that crosses `where`, becomes a delete, an insert or both.
    """
    op, alone = F.col(OP), F.when(F.col(OP) == BEFORE, DELETE).when(F.col(OP) == UPDATE, INSERT).otherwise(F.col(OP))
    if not shape.key:
        return images.withColumn(OP, alone)
    in_order, sequence = (
        _each_key(shape).orderBy(POSITION),
        F.substring(POSITION, TRANSACTION_LENGTH + 1, SEQUENCE_DIGITS).cast("long"),
    )

    def paired(offset: int, other_op: str) -> Column:
        """Return whether the image at that offset is the other half of this image's update.

        The two images of one update have consecutive numbers, or the same number if a cascade made the update.
        """
        next_op, transaction, number = (
            F.lead(value, offset).over(in_order) for value in (op, _transaction(), sequence)
        )
        return (next_op == other_op) & (transaction == _transaction()) & (F.abs(number - sequence) <= 1)

    ops = F.when((op == BEFORE) & paired(1, UPDATE), None).when((op == UPDATE) & paired(-1, BEFORE), UPDATE)
    return images.withColumn(OP, ops.otherwise(alone)).where(op.isNotNull())


def _versions(
    images: DataFrame, stored: DataFrame, shape: Shape, ranges: KeyRanges, from_beginning: Sequence[Copy]
) -> DataFrame:
    """Return the new versions, and those that they end. A source's clock can step back, but no span may."""
    keys = with_keys_broadcast(images.select(*map(quote, shape.rows.key_names)), shape.rows, ranges)
    earlier = having(stored, keys, shape.rows.key_names, _never_null(shape)).withColumn(_IS_NEW, F.lit(False))
    later = aligned(images.withColumn(VALID_FROM, F.col(COMMITTED_AT)), shape.stored, f"TRUE AS {_IS_NEW}")
    # Both windows below need the rows in one order, so Spark shuffles and sorts them only once.
    rows = earlier.union(later).repartition(*map(quote, shape.rows.key_names)).withColumn(_TRANSACTION, _transaction())
    in_order, is_new = _each_key(shape).orderBy(_IS_NEW, _TRANSACTION, POSITION), F.col(_IS_NEW)
    reached = F.max(F.greatest(VALID_FROM, VALID_TO)).over(_so_far(in_order))
    is_ended = F.lead(_IS_NEW).over(in_order)
    start = reached
    if from_beginning:
        is_first_read = is_row_of(from_beginning) & (F.col(OP) == READ) & F.lag(_IS_NEW).over(in_order).isNull()
        start = F.when(is_first_read, timestamp(BEGINNING)).otherwise(reached)
    spans = _per_transaction(rows, shape).withColumns(
        {
            VALID_FROM: F.when(is_new, start).otherwise(F.col(VALID_FROM)),
            VALID_TO: F.when(is_ended, F.greatest(reached, F.lead(VALID_FROM).over(in_order))),
            "_cdc_kept": (F.col(OP) != DELETE) & F.col(VALID_TO).isNull() & (is_new | is_ended),
        }
    )
    return spans.where("_cdc_kept").drop("_cdc_kept", _IS_NEW, _TRANSACTION)


def _per_transaction(rows: DataFrame, shape: Shape) -> DataFrame:
    """Keep the stored rows, and each key's last image in each transaction that changed its row."""
    within = Window.partitionBy(*map(quote, shape.rows.key_names), _IS_NEW, _TRANSACTION).orderBy(POSITION)
    first_op = F.first(OP).over(_so_far(within))
    existed, exists = first_op.isin(*REMOVALS), ~F.col(OP).isin(*REMOVALS)
    same = F.first(_values(shape)).over(_so_far(within)).eqNullSafe(_values(shape))
    op = (
        F.when(~F.col(_IS_NEW), F.col(OP))
        .when(F.lead(OP).over(within).isNotNull() | (existed & exists & same), None)
        .when(exists, F.when(existed, UPDATE).when(first_op == READ, READ).otherwise(INSERT))
        .when(existed, DELETE)
    )
    return rows.withColumn(OP, op).where(F.col(OP).isNotNull())


def _so_far(window: WindowSpec) -> WindowSpec:
    """Return the frame up to each row. By default it would include the row's ties, which costs comparisons."""
    return window.rowsBetween(-sys.maxsize, 0)


def _never_null(shape: Shape) -> set[str]:
    return {part.name for part in shape.rows.key if not part.nullable}


def _each_key(shape: Shape) -> WindowSpec:
    return Window.partitionBy(*map(quote, shape.rows.key_names))


def _transaction() -> Column:
    return F.substring(POSITION, 1, TRANSACTION_LENGTH)


def _compared(shape: Shape) -> TableSchema:
    return TableSchema(tuple(column for column in shape.rows.columns if not column.name.startswith(DROPPED_PREFIX)), ())


def _values(shape: Shape) -> Column:
    return as_struct(exact(_compared(shape)))
