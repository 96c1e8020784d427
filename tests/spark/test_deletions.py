"""The conditions for a partition's rows, run by Spark and judged by the rows that MySQL has in it."""

from dataclasses import replace
from datetime import datetime

import pytest

from lakeflow_cdc.apply.schema import deletion
from lakeflow_cdc.compute.spark_frames import frame_of
from lakeflow_cdc.model.schema.table import Column, KeyPart, TableSchema
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.sources.mysql.binlog.schema_entries import SchemaEntry
from lakeflow_cdc.sources.mysql.schema.partitioning import Partition, Partitioning, Term
from tests.support.changes import copy_of
from tests.support.partitions import SCHEMES
from tests.support.sinks import FORMATS


def test_conditions_pick_the_rows_of_each_partition(db, spark):
    for number, scheme in enumerate(SCHEMES.values()):
        db.sql(f"{scheme.create(f't{number}')}; {scheme.fill(f't{number}')}")
    for name, text in db.definitions().items():
        partitioning, task, (rows, chunk) = (
            SchemaEntry.decode(text).table.partitioning,
            db.task(name.table),
            db.read(name.table),
        )
        copy, picked = Copy(task.route, "1", 1, task.schema, "", 0, 1, (chunk,)), []
        for partition in partitioning.partitions:
            deleted = partitioning.deletion("DROP PARTITION", [partition.name])
            assert deletion.why_undecidable(copy, deleted) is None
            doubt = deletion.in_doubt(copy, copy, deleted, task.schema.columns) or "FALSE"
            picked.append(f"IF({doubt}, '?', IF({deletion.deleted(copy, deleted, copy.high)}, '{partition.name}', ''))")
        found = frame_of(spark, rows).selectExpr("id", f"CONCAT({', '.join(picked)})").collect()
        asked = (
            f"SELECT id, '{part.name}' FROM {name.table} PARTITION ({part.name})" for part in partitioning.partitions
        )
        assert sorted(map(tuple, found)) == sorted(db.sql(" UNION ALL ".join(asked))) != [], partitioning


@pytest.mark.parametrize("place", FORMATS, indirect=True)
def test_delete_opens_no_file_outside_the_bounds(place):
    place.create(schema=TableSchema((Column("k", "int"), Column("v", "timestamp_ntz")), (KeyPart("k"), KeyPart("v"))))
    times = [datetime(2024, month, 1) for month in (1, 2, 3)]
    place.add((1, times[2], "r"))
    [other] = place.written()
    place.add((1, times[0], "r"), (2, times[1], "r"))
    january = Partition("january", ((times[1].toordinal() + 365,),))
    deleted = Partitioning("RANGE", (Term("v", "datetime", "TO_DAYS"),), (january,)).deletion("DROP", ["january"])
    copy = replace(copy_of((None, 10, 10)), schema=place.schema)
    away = other.rename(other.with_name("away"))
    place.table.delete(f"TRUE AND ({deletion.deleted(copy, deleted, copy.high)})")
    away.rename(other)
    place.assert_holds((1, times[2], "r"), (2, times[1], "r"))
