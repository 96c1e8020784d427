"""Has Spark read and write old dates as MySQL, Parquet and Arrow count them: in the proleptic Gregorian calendar.

By default, Spark 3 refuses a date before 1582 or a time before 1900, and Databricks may shift it by days.
"""

from datetime import date
from typing import TYPE_CHECKING

from lakeflow_cdc.lake.sql.conditions import any_of
from lakeflow_cdc.lake.sql.session_settings import override
from lakeflow_cdc.model.log.bounds import Bounds
from lakeflow_cdc.model.schema.table import TableSchema
from lakeflow_cdc.model.text.spark_sql import quote

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# Any Spark reads a file as it is if its footer names a version from 3.1 on, and has no mark of the old calendar.
FOOTER = {"org.apache.spark.version": "3.5.0"}
MODES = [f"spark.sql.parquet.{kind}RebaseModeIn{way}" for kind in ("datetime", "int96") for way in ("Read", "Write")]
_AS_IT_IS = "CORRECTED"
# From these values on, the two calendars agree. Spark never shifts a time that has no zone.
_AGREE_FROM = {"date": "DATE '1582-10-15'", "timestamp": "TIMESTAMP '1900-01-01 00:00:00Z'"}
# The ends of the ten days that the old calendar lacks, in days since 1970, with a day to spare for time zones.
_AROUND_THE_GAP = [(date(1582, 10, day) - date(1970, 1, 1)).days for day in (3, 16)]
_DAY = {"date": 1, "timestamp": 86400 * 10**6}


def proleptic(spark: "SparkSession") -> "SparkSession":
    """Set the session to read and write Parquet in the proleptic Gregorian calendar, and return the session."""
    for key in MODES:
        if spark.conf.get(key) != _AS_IT_IS:
            override(spark, key, _AS_IT_IS)
    return spark


def clear_of_the_gap(bounds: Bounds, schema: TableSchema) -> Bounds:
    """Return the bounds, widened wherever an end is one of the days that the old calendar lacks.

    Spark hands a condition to Parquet in the old calendar, which moves such a day, so rows would be missed.
    """
    widened = dict(bounds)
    for column in schema.columns:
        least, greatest = bounds.get(column.name, (None, None))
        if (day := _DAY.get(column.lake_type)) and isinstance(least, int) and isinstance(greatest, int):
            before, after = (end * day for end in _AROUND_THE_GAP)
            widened[column.name] = (
                before if before < least < after else least,
                after if before < greatest < after else greatest,
            )
    return widened


def has_old_date(schema: TableSchema) -> str | None:
    """Return a condition for the rows on which the two calendars differ, or None if no column holds dates."""
    dated = (column for column in schema.columns if column.lake_type in _AGREE_FROM)
    return any_of([f"{quote(column.name)} < {_AGREE_FROM[column.lake_type]}" for column in dated]) or None
