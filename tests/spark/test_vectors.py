"""Spark and the fast path take turns on one Delta table with deletion vectors."""

import os
import time
from datetime import timedelta
from pathlib import Path

import pytest

from lakeflow_cdc.model.layout import Layout
from lakeflow_cdc.model.schema import Column, KeyPart, TableSchema
from lakeflow_cdc.storage import delta_cleanup, delta_snapshot
from lakeflow_cdc.storage.file_ids import now_millis
from tests.support.vectors import VECTORS, delete, pairs

pytestmark = pytest.mark.parametrize("place", ["delta"], indirect=True)


def keys(place, version=None):
    return sorted(row.k for row in place.table.read(version).select("k").collect())


def test_each_reads_the_vectors_and_checkpoints_of_the_other_through_optimize_vacuum_and_restore(place, monkeypatch):
    table, log, left = place.table, place.table.log, set(range(100))

    def drop(*doomed):
        delete(place, *doomed)
        left.difference_update(doomed)

    place.create(Layout({**VECTORS.properties, "delta.checkpointInterval": "2"}))
    for start in (0, 50):
        place.add(*((key, 0, "r") for key in range(start, start + 50)))
    drop(0, 1, 99)
    table.delete("k IN (2, 60)")  # version 4, so Spark writes the checkpoint
    left -= {2, 60}
    log.forget()
    assert sorted(file.vector["cardinality"] for file in log.snapshot().files.values()) == [2, 3]
    monkeypatch.setattr(delta_snapshot, "now_millis", lambda: now_millis() + 3_600_000)  # no file is short-lived
    drop(3, 61)
    earlier, then = table.version(), sorted(left)
    drop(4, 62)
    assert tuple(table.read().selectExpr("COUNT(*)", "MIN(k)", "MAX(k)").first()) == (len(left), 5, 98)

    table.run(f"OPTIMIZE {table.sql_name}")
    drop(5)
    assert log.snapshot().checkpoint.version == table.version() == 8
    for path in Path(table.location).glob("[pd]*"):
        os.utime(path, (time.time() - 30 * 86400,) * 2)
    table.run(f"VACUUM {table.sql_name}")
    table.expire(VECTORS, timedelta(days=1))
    assert (keys(place), keys(place, earlier)) == (sorted(left), then)

    table.run(f"RESTORE TABLE {table.sql_name} TO VERSION AS OF {earlier}")
    left.update(then)
    drop(70)
    log.checkpoint(log.snapshot())
    delta_cleanup.cut_log(log.entries)
    assert keys(place) == [key for key, _ in pairs(place.read_without_spark())] == sorted(left)


def test_purge_leaves_no_row_behind_a_vector(place):
    place.create(VECTORS, TableSchema((Column("k", "string"), Column("v", "int")), (KeyPart("k"),)))
    place.add(("kept", 0, "r"), ("zz-secret-zz", 0, "r"))
    delete(place, "zz-secret-zz")
    place.table.log.checkpoint(place.table.log.snapshot())

    def traces():
        return [path for path in Path(place.table.location).rglob("*.*") if b"secret" in path.read_bytes()]

    assert traces()
    assert place.table.purge() == []
    place.merge_directly(("new", 1, "c"))
    place.table.log.checkpoint(place.table.log.snapshot())
    assert (traces(), keys(place)) == ([], ["kept", "new"])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["json", "parquet"])
def test_checkpoint_with_sidecars_is_read(place, form):
    place.create(Layout({"delta.checkpointPolicy": "v2", "delta.checkpointInterval": "1"}))
    place.spark.conf.set(setting := "spark.databricks.delta.checkpointV2.topLevelFileFormat", form)
    try:
        place.add((1, 0, "r"))
        place.add((2, 0, "r"))
    finally:
        place.spark.conf.unset(setting)
    delta_cleanup.cut_log(place.table.log.entries)
    place.table.log.forget()
    assert (place.table.owner(), place.table.stats().files, place.table.damage()) == ("copy", 2, None)
