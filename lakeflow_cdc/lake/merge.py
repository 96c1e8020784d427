"""The MERGE that applies the last change of each key. Running it twice changes nothing."""

import uuid
from typing import TYPE_CHECKING

from lakeflow_cdc.model.bounds import Bounds
from lakeflow_cdc.model.changes import DELETE
from lakeflow_cdc.model.schema import OP, TableSchema
from lakeflow_cdc.model.spark_sql import literal, quote

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def merge_sql(target: str, changes: str, schema: TableSchema, bounds: Bounds) -> str:
    conditions = [f"t.{quote(name)} = s.{quote(name)}" for name in schema.key_names]
    for name, ends in bounds.items():  # as literals, so that files outside them are never opened
        least, greatest = (literal(end, schema.lake_type(name)) for end in ends)
        conditions.append(f"t.{quote(name)} >= {least} AND t.{quote(name)} <= {greatest}")
    # Not `SET *`, which Delta cannot expand over a name that holds a backtick.
    names = [quote(column.name) for column in schema.landed_columns]
    return (
        f"MERGE INTO {target} t USING {changes} s ON {' AND '.join(conditions)} "
        f"WHEN MATCHED AND s.{OP} = '{DELETE}' THEN DELETE "
        f"WHEN MATCHED THEN UPDATE SET {', '.join(f'{name} = s.{name}' for name in names)} "
        f"WHEN NOT MATCHED AND s.{OP} <> '{DELETE}' "
        f"THEN INSERT ({', '.join(names)}) VALUES ({', '.join(f's.{name}' for name in names)})"
    )


def merge(target: str, changes: "DataFrame", schema: TableSchema, bounds: Bounds) -> None:
    view = f"_cdc_changes_{uuid.uuid4().hex}"  # never reused: Spark Connect resolves names late
    changes.createTempView(view)
    try:
        changes.sparkSession.sql(merge_sql(target, view, schema, bounds))
    finally:
        changes.sparkSession.catalog.dropTempView(view)
