"""A control table in a catalog is asked for only when someone else may have written it."""

import uuid
from dataclasses import replace

import pyarrow as pa
import pytest

from lakeflow_cdc.control.tables import applied, catalog_store
from lakeflow_cdc.control.tables.catalog_store import CatalogStore
from lakeflow_cdc.control.tables.stamps import Stamp
from lakeflow_cdc.control.tables.store import SERIAL
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.state.applied_routes import Advance, IdleProgress
from lakeflow_cdc.model.state.progress import Applied
from lakeflow_cdc.storage.folder import Folder
from tests.support.changes import ROUTE, TIME, at


def numbers(store):
    return sorted(record["n"] for record in store.read())


def test_reads_cost_no_spark_call_until_the_table_is_written_by_another(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog_store, "TRUSTED_SECONDS", 3600)
    name, stamp, calls = f"t_{uuid.uuid4().hex}", Stamp(Folder(str(tmp_path)), "apply"), []
    job = CatalogStore("default", name, [("n", pa.int64())], lambda: calls.append(1) or spark, stamp)
    other = CatalogStore("default", name, [("n", pa.int64())], lambda: spark, stamp)

    def read_without_spark():
        calls.clear()
        found = numbers(job)
        assert not calls
        return found

    assert numbers(job) == []
    assert read_without_spark() == []
    job.write([{"n": 1}], "overwrite")
    assert read_without_spark() == [1]
    other.write([{"n": 2}], "append")
    assert numbers(job) == [1, 2]
    assert read_without_spark() == [1, 2]

    def die_after_the_commit():
        with stamp.renewed():
            spark.sql(f"INSERT INTO default.{name} VALUES (1, 3)")
            raise SystemExit

    with pytest.raises(SystemExit):
        die_after_the_commit()
    assert numbers(job) == [1, 2, 3]


def test_applys_table_of_the_first_release_gains_its_column_and_then_only_the_rows_that_change(spark, tmp_path):
    name, stamp = f"t_{uuid.uuid4().hex}", Stamp(Folder(str(tmp_path)), "apply")
    routes = [replace(ROUTE, target=TableName("shop", f"t{number}")) for number in range(50)]
    first, second = (Applied("copy", at(offset), offset, TIME) for offset in (1, 2))

    def opened(fields=applied.FIELDS):
        store = CatalogStore("default", name, fields, lambda: spark, stamp)
        store.fence = lambda: None
        return applied.AppliedLog(store)

    opened([field for field in applied.FIELDS if field[0] != SERIAL]).write(dict.fromkeys(routes, first))
    log = opened()
    log.read()
    log.update({routes[0]: second}, {"main": Advance(None, IdleProgress.of(second), set())}, routes)
    assert log.read() == opened().read() == dict.fromkeys(routes, first) | {routes[0]: second}
    assert spark.table(f"default.{name}").count() == 52


def test_change_that_renews_no_stamp_is_seen_once_the_trust_has_run_out(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog_store, "TRUSTED_SECONDS", 0)
    name = f"t_{uuid.uuid4().hex}"
    job = CatalogStore("default", name, [("n", pa.int64())], lambda: spark, Stamp(Folder(str(tmp_path)), "apply"))
    job.write([{"n": 1}], "overwrite")
    spark.sql(f"DROP TABLE default.{name}")
    assert numbers(job) == []
    assert not job.was_found
