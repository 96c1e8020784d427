"""A control table in a catalog, which is read and written through Spark."""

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
class _TrustedVersion:
    """The table's version, which is trusted while the table has this stamp, and until the time `until`."""

    stamp: bytes | None = None
    version: object = None
    until: float = 0.0


class CatalogStore(Store):
    """A store that asks the catalog for the table's version only if the stamp has changed, or once a minute."""

    def __init__(self, database: str, table: str, fields: Fields, spark: SparkSource, stamp: Stamp) -> None:
        super().__init__(f"{database}.{table}", fields)
        self._database, self._spark, self._stamp, self._trusted = database, spark, stamp, _TrustedVersion()
        self._has_all_columns = False

    def _version(self) -> object:
        stamp, trusted, now = self._stamp.read(), self._trusted, time.monotonic()
        if stamp is None or stamp != trusted.stamp or now >= trusted.until:
            self._trusted = trusted = _TrustedVersion(stamp, self._version_in_catalog(), now + TRUSTED_SECONDS)
        return trusted.version

    def _version_in_catalog(self) -> object:
        if not self._spark().catalog.tableExists(self._location):
            return None
        return tuple(self._spark().sql(f"DESCRIBE HISTORY {self._location} LIMIT 1").collect()[0][:2])

    def _records(self) -> list[Record]:
        self._has_all_columns = False
        return list(collected(self._spark().table(self._location)).to_pylist())

    def _write(self, rows: pa.Table, mode: Mode) -> object:
        with self._stamp.renewed() as stamp:
            self._insert(rows, mode)
        self._trusted = replace(self._trusted, stamp=stamp, version=stamp)
        return stamp

    def _add_part(self, rows: pa.Table, first_removed: int) -> object:
        """Append the rows.

        Superseded rows stay until the next overwrite, since deleting them takes several Spark jobs.
        """
        if not self._spark().catalog.tableExists(self._location):
            self._trusted = _TrustedVersion()
            raise OvertakenError(self._location)
        return self._write(rows, "append")

    def _insert(self, rows: pa.Table, mode: Mode) -> None:
        spark = self._spark()
        frame = frame_of(spark, rows).coalesce(1)
        if not spark.catalog.tableExists(self._location):
            if not spark.catalog.databaseExists(self._database):
                spark.sql(f"CREATE DATABASE IF NOT EXISTS {self._database}")
            columns = ", ".join(f"`{name}` {kind}" for name, kind in frame.dtypes)
            properties = ", ".join(f"{text(key)} = {text(value)}" for key, value in PROPERTIES.items())
            spark.sql(
                f"CREATE TABLE IF NOT EXISTS {self._location} ({columns}) USING delta TBLPROPERTIES ({properties})"
            )
        elif not self._has_all_columns:  # an earlier release may have made the table
            present = spark.table(self._location).columns
            if lacking := ", ".join(f"`{name}` {kind}" for name, kind in frame.dtypes if name not in present):
                spark.sql(f"ALTER TABLE {self._location} ADD COLUMNS ({lacking})")
        self._has_all_columns = True
        if self.fence:
            self._write_fenced(frame, mode, self.fence)
        else:
            frame.write.insertInto(self._location, overwrite=mode == "overwrite")

    def _write_fenced(self, frame: "DataFrame", mode: Mode, fence: Callable[[], None]) -> None:
        """Write unless another job wrote first: Delta skips a write whose `txnVersion` is not above an earlier one."""
        from pyspark.sql import functions as F

        version = self._spark().sql(f"DESCRIBE HISTORY {self._location} LIMIT 1").collect()[0].version
        fence()
        writer = frame.writeTo(self._location).options(txnAppId=self._application, txnVersion=str(version + 1))
        try:
            writer.overwrite(F.lit(True)) if mode == "overwrite" else writer.append()
        except Exception as error:
            if "DELTA_CONCURRENT_" in str(error):
                raise OvertakenError(self._location) from error
            raise
        finally:
            fence()

    @cached_property
    def _application(self) -> str:
        """The `txnAppId`.

        It includes the table's id, since a clone keeps the `txnVersion` but restarts its versions.
        """
        return f"lakeflow-cdc {self._spark().sql(f'DESCRIBE DETAIL {self._location}').collect()[0].id}"

    def _vacuum(self) -> None:
        self._spark().sql(f"VACUUM {self._location}").collect()
