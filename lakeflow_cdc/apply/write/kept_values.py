"""Takes the values of the kept columns from a target over into a new copy's rows, which the source could not fill."""

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from lakeflow_cdc.apply.merge import modes
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.schema.table import Column, KeptColumn
from lakeflow_cdc.model.schema.target import Shape, find
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.text.spark_sql import quote

_IS_STAGED = "_cdc_is_staged"


def with_kept_values(staged: DataFrame, target: LakeTable, copy: Copy, shape: Shape) -> DataFrame:
    """Give each staged row the kept values of the target's row with its key. `staged` has the columns of `shape.rows`.

    A repeated swap finds the values where the first one has put them, and so gives the same rows.
    """
    if not (copy.schema.kept and copy.recopy_history.has_earlier_rows and target.exists()):
        return staged
    if damage := target.damage(with_spark=True):
        raise TableError(
            f"Its target cannot be read, and keeps dropped columns that no copy can bring back. {damage} "
            f"Restore that, or remove {target.display_name} to start over without them, and run `resume`."
        )
    stored = target.columns()
    holders = {kept.name: holder for kept in copy.schema.kept if (holder := _holder(kept, stored))}
    earlier = target.read(target.version())
    if copy.recopy_history.continues:
        earlier = modes.current(modes.rows_of(earlier, copy), shape)
    key_names = [name for name in shape.rows.key_names if find(shape.values, name)]
    wanted = [quote(name) for name in key_names if find(stored, name)]
    wanted += [f"{quote(holder)} AS {quote(name)}" for name, holder in holders.items()]
    earlier = modes.aligned(earlier.selectExpr(*wanted), shape.rows, f"FALSE AS {_IS_STAGED}")
    # Unlike a join, a window cannot double a row, whatever the target holds.
    earlier_first = Window.partitionBy(*map(quote, key_names)).orderBy(_IS_STAGED)
    values = {
        name: F.when(F.col(quote(name)).isNull(), F.first(quote(name)).over(earlier_first)).otherwise(
            F.col(quote(name))
        )
        for name in holders
    }
    both = earlier.union(staged.withColumn(_IS_STAGED, F.lit(True)))
    return both.withColumns(values).where(F.col(_IS_STAGED)).drop(_IS_STAGED)


def _holder(kept: KeptColumn, stored: tuple[Column, ...]) -> str | None:
    """Return the target's column that has the kept values. One that is yet to be set aside has its first name."""
    column = find(stored, kept.name) or find(stored, kept.first_name)
    return column.name if column else None
