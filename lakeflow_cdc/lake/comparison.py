"""The Spark transformations of a comparing copy, which writes to its target only the rows that differ.

Nothing writes the target while the copy runs, so the staging table can say how the source differs from it. What the
staging table holds depends on `RecopyHistory.compares`:

- `differences`: the rows that differ, and a delete for each key that only the target has. Other keys are unchanged.
- `keys`: the rows that differ, and the bare key of each row that is the same. Other keys are gone. This is for keys
  that only the source can order, since no wave knows which of the target's rows lie in its range.
- `rows`: every row, as for any other copy.

A key that holds NULL lies in no range, so its row is always staged, and the target's such rows never count.
"""

from dataclasses import dataclass
from functools import reduce
from operator import or_

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from lakeflow_cdc.lake.equality import as_struct, exact, having, lacking
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.model.errors import OutdatedError
from lakeflow_cdc.model.log.segment import DELETE
from lakeflow_cdc.model.schema.kept_columns import without_kept
from lakeflow_cdc.model.schema.table import OP, POSITION, TableSchema
from lakeflow_cdc.model.state.comparison import has_columns_of
from lakeflow_cdc.model.state.copy import Copy, Staged
from lakeflow_cdc.model.text.spark_sql import quote

_SAME = "="  # the `_cdc_op` of a bare key
_IS_NEW, _IS_SAME, _IS_LAST, _IS_DOUBLED = "_cdc_is_new", "_cdc_is_same", "_cdc_is_last", "_cdc_is_doubled"


def require_unchanged(target: LakeTable, copy: Copy, own_commits: int = 0) -> None:
    """Raise OutdatedError unless the target has the rows and columns that it had when the comparing copy began."""
    began = copy.recopy_history.compared_version
    assert began is not None
    if target.owner() not in copy.owners:
        raise OutdatedError("Its table in the lake was removed.")
    if not has_columns_of(copy, target.columns()):
        raise OutdatedError("Its table in the lake no longer has the columns that it lands.")
    if not target.descends_from(began) or target.has_more_row_commits(began, target.version(), own_commits):
        raise OutdatedError("Something else wrote to its table in the lake while it was compared with the source.")


@dataclass(frozen=True)
class Pairing:
    """Old and new rows, each with what the other rows of its key show about it."""

    rows: DataFrame
    schema: TableSchema

    @classmethod
    def of(cls, old: DataFrame, new: DataFrame, schema: TableSchema) -> "Pairing":
        """Pair the rows by key. Two are the same if they are identical, and no third row has their key."""
        old, new = (_in_columns(rows, schema) for rows in (old, new))
        both = old.withColumn(_IS_NEW, F.lit(False)).union(new.withColumn(_IS_NEW, F.lit(True)))
        pair = Window.partitionBy(*map(quote, schema.key_names)).orderBy(_IS_NEW)
        is_new, values = F.col(_IS_NEW), as_struct(exact(without_kept(schema)))

        def side(offset: int) -> Column:
            return F.lead(_IS_NEW, offset).over(pair)

        def equals_only(offset: int) -> Column:
            is_pair = side(-offset).isNull() & side(2 * offset).isNull() & side(offset).eqNullSafe(~is_new)
            return is_pair & F.lead(values, offset).over(pair).eqNullSafe(values)

        marks = {
            _IS_SAME: equals_only(1) | equals_only(-1),
            _IS_LAST: side(1).isNull(),
            _IS_DOUBLED: side(1).eqNullSafe(is_new),
        }
        return cls(both.withColumns(marks), schema)

    @property
    def differing(self) -> DataFrame:
        return self.rows.where(~F.col(_IS_SAME))

    @property
    def has_doubled_key(self) -> bool:
        """Whether either side has some key twice."""
        return not self.rows.where(F.col(_IS_DOUBLED)).isEmpty()

    @property
    def last_of_each_key(self) -> DataFrame:
        """One change for each key: its new row, or else a delete."""
        op = F.when(F.col(_IS_NEW), F.col(OP)).otherwise(DELETE)
        return _in_columns(self.rows.where(F.col(_IS_LAST)).withColumn(OP, op), self.schema)

    @property
    def replacements(self) -> DataFrame:
        """A delete for each distinct old row, and every new row, as a MERGE with no key takes them."""
        old = self.rows.where(~F.col(_IS_NEW)).select(*(quote(column.name) for column in self.schema.columns))
        deletes = _in_columns(old.distinct().withColumn(OP, F.lit(DELETE)), self.schema)
        return deletes.union(_in_columns(self.rows.where(F.col(_IS_NEW)), self.schema))


def to_stage(read: DataFrame, target: DataFrame, schema: TableSchema, staged: Staged) -> DataFrame:
    """Return what the staging table gets for a wave's rows.

    For `differences`, `target` must have just the rows in the wave's range of keys. For `keys`, it may have more.
    """
    target, is_new, is_same = target.where(~_has_null_key(schema)), F.col(_IS_NEW), F.col(_IS_SAME)
    pairing = Pairing.of(target, read, schema)
    rows = pairing.differing.where(is_new | F.col(_IS_LAST)) if staged == "differences" else pairing.rows.where(is_new)
    kept = (*schema.key_names, POSITION)
    columns = {column.name: F.col(quote(column.name)) for column in schema.landed_columns}
    bare = {name: F.when(is_new & ~is_same, value) for name, value in columns.items() if name not in kept}
    op = F.when(is_same, _SAME).when(is_new, F.col(OP)).otherwise(DELETE)
    return rows.select(*(value.alias(name) for name, value in (columns | bare | {OP: op}).items()))


@dataclass(frozen=True)
class Overlay:
    """A staging table's rows together with those of the target, which they may refer to."""

    staging: DataFrame
    target: DataFrame
    schema: TableSchema
    staged: Staged

    @property
    def arriving(self) -> DataFrame:
        """The whole rows in the staging table."""
        return _in_columns(self.staging.where(~F.col(OP).isin(DELETE, _SAME)), self.schema)

    @property
    def replaced(self) -> DataFrame:
        """The target's rows for which `arriving` stands."""
        target, names, has_null = self.target, self.schema.key_names, _has_null_key(self.schema)
        if self.staged == "differences":
            return having(target, self.staging, names, names).union(target.where(has_null))
        return lacking(target, self._bare_keys, names, names) if self.staged == "keys" else target

    @property
    def rows(self) -> DataFrame:
        """The rows that the staging table of a full copy would have."""
        target, names = _in_columns(self.target, self.schema), self.schema.key_names
        if self.staged == "differences":
            return self.arriving.union(lacking(target.where(~_has_null_key(self.schema)), self.staging, names, names))
        if self.staged == "keys":
            return self.arriving.union(having(target, self._bare_keys, names, names))
        return self.arriving

    @property
    def _bare_keys(self) -> DataFrame:
        return self.staging.where(F.col(OP) == _SAME)


def _has_null_key(schema: TableSchema) -> Column:
    return reduce(or_, (F.col(quote(name)).isNull() for name in schema.key_names))


def _in_columns(rows: DataFrame, schema: TableSchema) -> DataFrame:
    """Select the landed columns. One that the rows lack, as a target may lack a text column, is NULL."""
    present = set(rows.columns)
    return rows.select(
        *(
            quote(column.name) if column.name in present else F.lit(None).cast(column.lake_type).alias(column.name)
            for column in schema.landed_columns
        )
    )
