"""Turns the TRUNCATEs of a transaction into deletes, so that they share one commit with the transaction's rows."""

from dataclasses import replace
from datetime import UTC, datetime

from pyspark.sql import Column as SparkColumn
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from lakeflow_cdc.apply.merge import keyless, modes
from lakeflow_cdc.apply.read.decode import latest_per_key
from lakeflow_cdc.apply.steps import Step
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.model.log.segment import DELETE, READ, REMOVALS
from lakeflow_cdc.model.schema.table import COMMITTED_AT, OP, POSITION, Column, KeyPart, TableSchema

_TRUNCATE = "_cdc_truncate"  # the position of the first TRUNCATE after a row image


def replaces_table(step: Step) -> bool:
    """Return whether the step's rows are all that its table has afterwards, so that it needs none of the old rows."""
    copy, is_compared = step.stored_copy, step.before.replaces and step.copy.recopy_history.compares
    return bool(step.truncates) and not (
        copy.rule.keeps_history or copy.rule.expressions or copy.spec.merged or is_compared
    )


def with_deletes(changes: DataFrame, landed: DataFrame, step: Step, table: LakeTable) -> DataFrame:
    """Add a delete for each row that a TRUNCATE finds. Both frames have the route's masked columns."""
    copy, last = step.stored_copy, step.truncates[-1]
    if copy.rule.mode == "append" and not copy.schema.key and _has_deletes(table, step):
        return changes
    if copy.rule.keeps_every_row:
        earlier = landed.withColumns({POSITION: F.lit(""), OP: F.lit(READ)})
        images = earlier.union(changes.where(F.col(POSITION) < last.sortable))
        found = _remaining(images.withColumn(_TRUNCATE, _next_truncate(step)), copy.masked)
    else:
        found = landed.withColumn(_TRUNCATE, F.lit(last.sortable))
    time = modes.timestamp(last.committed_at or step.after.complete_through or datetime.now(UTC))
    deletes = found.withColumns({POSITION: F.col(_TRUNCATE), OP: F.lit(DELETE), COMMITTED_AT: time})
    return changes.union(deletes.drop(_TRUNCATE))


def _has_deletes(table: LakeTable, step: Step) -> bool:
    """Return whether an earlier attempt has appended the deletes. They share positions, so no MERGE can match them."""
    positions = [truncate.sortable for truncate in step.truncates]
    return not modes.rows_of(table.read(), step.stored_copy).where(F.col(POSITION).isin(positions)).isEmpty()


def _next_truncate(step: Step) -> SparkColumn:
    first, *later = (truncate.sortable for truncate in step.truncates)
    cases = F.when(F.col(POSITION) < first, first)
    for position in later:
        cases = cases.when(F.col(POSITION) < position, position)
    return cases


def _remaining(images: DataFrame, schema: TableSchema) -> DataFrame:
    """Return the rows that are left at each TRUNCATE by the images since the one before."""
    apart = replace(schema, columns=(*schema.columns, Column(_TRUNCATE, "string")))
    if schema.key:
        left = latest_per_key(images, replace(apart, key=(*schema.key, KeyPart(_TRUNCATE))))
    else:
        op = F.when(F.col(OP).isin(*REMOVALS), DELETE).otherwise(F.col(OP))
        left = keyless.uncancelled(images.withColumn(OP, op), apart)
    return left.where(F.col(OP) != DELETE)
