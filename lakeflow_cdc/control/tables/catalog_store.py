"""A control table in a catalog, through Spark."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import pyarrow as pa

from lakeflow_cdc.compute.spark_frames import collected, frame_of
from lakeflow_cdc.control.tables.stamps import Stamp
from lakeflow_cdc.control.tables.store import PROPERTIES, Fields, Mode, OvertakenError, Record, Store
from lakeflow_cdc.model.text.spark_sql import SparkSource, text

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

# A person's statement, or a job of an earlier release, changes the table and not its stamp.
TRUSTED_SECONDS = 60.0


@dataclass(frozen=True)
class _Known:
    """The table's version, for as long as it has that stamp."""

    stamp: bytes | None = None
    version: object = None
    until: float = 0.0


class CatalogStore(Store):
    def __init__(self, database: str, table: str, fields: Fields, spark: SparkSource, stamp: Stamp) -> None:
        super().__init__(f"{database}.{table}", fields)
        self._database, self._spark, self._stamp, self._known = database, spark, stamp, _Known()
        self._has_all_columns = False

    def _version(self) -> object:
        stamp, known, now = self._stamp.read(), self._known, time.monotonic()
        if stamp is None or stamp != known.stamp or now >= known.until:
            self._known = known = _Known(stamp, self._version_in_catalog(), now + TRUSTED_SECONDS)
        return known.version

    def _version_in_catalog(self) -> object:
        if not self._spark().catalog.tableExists(self._place):
            return None
        return tuple(self._spark().sql(f"DESCRIBE HISTORY {self._place} LIMIT 1").collect()[0][:2])

    def _records(self) -> list[Record]:
        self._has_all_columns = False
        return list(collected(self._spark().table(self._place)).to_pylist())

    def _write(self, rows: pa.Table, mode: Mode) -> object:
        with self._stamp.renewed() as stamp:
            self._insert(rows, mode)
        self._known = replace(self._known, stamp=stamp, version=stamp)
        return stamp

    def _add_part(self, rows: pa.Table, first_removed: int) -> object:
        """The superseded rows stay until the next overwrite, since deleting them would take Spark several jobs."""
        if not self._spark().catalog.tableExists(self._place):
            self._known = _Known()
            raise OvertakenError(self._place)
        return self._write(rows, "append")

    def _insert(self, rows: pa.Table, mode: Mode) -> None:
        spark = self._spark()
        frame = frame_of(spark, rows).coalesce(1)
        if not spark.catalog.tableExists(self._place):
            if not spark.catalog.databaseExists(self._database):
                spark.sql(f"CREATE DATABASE IF NOT EXISTS {self._database}")
            columns = ", ".join(f"`{name}` {kind}" for name, kind in frame.dtypes)
            properties = ", ".join(f"{text(key)} = {text(value)}" for key, value in PROPERTIES.items())
            spark.sql(f"CREATE TABLE IF NOT EXISTS {self._place} ({columns}) USING delta TBLPROPERTIES ({properties})")
        elif not self._has_all_columns:  # an earlier release may have made it
            present = spark.table(self._place).columns
            if lacking := ", ".join(f"`{name}` {kind}" for name, kind in frame.dtypes if name not in present):
                spark.sql(f"ALTER TABLE {self._place} ADD COLUMNS ({lacking})")
        self._has_all_columns = True
        if self.fence:
            self._write_fenced(frame, mode, self.fence)
        else:
            frame.write.insertInto(self._place, overwrite=mode == "overwrite")

    def _write_fenced(self, frame: "DataFrame", mode: Mode, fence: Callable[[], None]) -> None:
        """Delta passes over a write whose `txnVersion` is not above that of an earlier one."""
        from pyspark.sql import functions as F

        version = self._spark().sql(f"DESCRIBE HISTORY {self._place} LIMIT 1").collect()[0].version
        fence()
        writer = frame.writeTo(self._place).options(txnAppId=self._application, txnVersion=str(version + 1))
        try:
            writer.overwrite(F.lit(True)) if mode == "overwrite" else writer.append()
        except Exception as error:
            if "DELTA_CONCURRENT_" in str(error):
                raise OvertakenError(self._place) from error
            raise
        finally:
            fence()

    @cached_property
    def _application(self) -> str:
        """With the table's id, since a clone keeps the `txnVersion` and starts its versions over."""
        return f"lakeflow-cdc {self._spark().sql(f'DESCRIBE DETAIL {self._place}').collect()[0].id}"

    def _vacuum(self) -> None:
        self._spark().sql(f"VACUUM {self._place}").collect()
