"""The MERGE that applies the last change of each key. Running it twice changes nothing."""

from lakeflow_cdc.lake.sql.calendar import clear_of_the_gap
from lakeflow_cdc.lake.sql.conditions import alike
from lakeflow_cdc.lake.sql.key_ranges import KeyRanges
from lakeflow_cdc.model.log.bounds import Bounds, within
from lakeflow_cdc.model.log.segment import DELETE
from lakeflow_cdc.model.schema.table import OP, TableSchema
from lakeflow_cdc.model.text.spark_sql import quote


def merge_sql(target: str, changes: str, schema: TableSchema, bounds: Bounds, deletes: bool, ranges: KeyRanges) -> str:
    if schema.key:
        conditions = [
            f"t.{quote(part.name)} {'<=>' if part.nullable else '='} s.{quote(part.name)}" for part in schema.key
        ]
    else:
        conditions = [f"s.{OP} = '{DELETE}'", *alike("t", "s", [column.name for column in schema.columns])]
    conditions += within(clear_of_the_gap(bounds, schema), schema, "t.") + ranges.conditions("t.")
    # Not `SET *`, which Delta cannot expand over a name that holds a backtick.
    names = [quote(column.name) for column in schema.landed_columns]
    update = f"WHEN MATCHED THEN UPDATE SET {', '.join(f'{name} = s.{name}' for name in names)} "
    delete, arrives = f"WHEN MATCHED AND s.{OP} = '{DELETE}' THEN DELETE ", f"AND s.{OP} <> '{DELETE}' "
    return (
        f"MERGE INTO {target} t USING {changes} s ON {' AND '.join(conditions)} "
        f"{delete if deletes else ''}"
        f"{update if schema.key else ''}"
        f"WHEN NOT MATCHED {arrives if deletes else ''}"
        f"THEN INSERT ({', '.join(names)}) VALUES ({', '.join(f's.{name}' for name in names)})"
    )
