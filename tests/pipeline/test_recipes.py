"""Runs the code of docs/recipes.md."""

import re
from contextlib import nullcontext
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import duckdb
import pytest
import yaml
from pyiceberg.catalog import load_catalog

from lakeflow_cdc.lake.iceberg import history
from tests.support.scenarios import SharedPipeline
from tests.support.sinks import SINKS

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
shared = SharedPipeline(sinks=[], slow_sinks=SINKS)


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.S)


def functions():
    names = {}
    for block in blocks("python"):
        exec(block, names)
    return SimpleNamespace(**names)


def in_database(rig, text):
    """With the page's three databases as the test's one."""
    text = re.sub(r"\b(history|changes)\.(customers|orders)", r"shop.\1_\2", text)
    return text.replace("shop.", f"{rig.db.name}.")


def rules_in(rig, block):
    return yaml.safe_load(in_database(rig, block))["rules"]


def duckdb_with_extensions():
    """They come from PyPI, so nothing is fetched."""
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    for name in ("delta", "avro", "iceberg"):
        [extension] = Path(str(files(f"duckdb_extension_{name}"))).rglob(f"{name}.duckdb_extension")
        connection.load_extension(str(extension))
    return connection


def pairs(rows):
    return sorted(tuple(row[:2]) for row in rows)


@shared.scenario
def test_every_order_finds_its_customer_as_they_were(rig):
    db = rig.db
    db.fill("customers", 2, "id INT PRIMARY KEY, country CHAR(2)", "n, 'NO'")
    db.fill("orders", 2, "id INT PRIMARY KEY, customer_id INT, placed_at TIMESTAMP(6) NULL", "n, n, '1999-01-01'")
    rig.rules = rules_in(rig, blocks("yaml")[0])
    yield
    db.sql("UPDATE customers SET country = 'SE' WHERE id = 1; INSERT INTO customers VALUES (3, 'DK')")
    db.sql("INSERT INTO orders VALUES (3, 1, NOW(6)), (4, 3, NOW(6)), (5, 3, '1999-01-01')")
    yield
    [query] = blocks("sql")
    joined = rig.pipeline().sql(in_database(rig, query)).to_pylist()
    assert pairs([*row.values()] for row in joined) == [(1, "NO"), (2, "NO"), (3, "SE"), (4, "DK"), (5, None)]


@shared.scenario
def test_duckdb_and_polars_read_the_current_rows(rig):
    db, recipe, name = rig.db, functions(), f"{rig.db.name}.t"
    db.fill("t", 3)
    rig.rules = [
        {"match": "*.t", "target": [name, {"target": f"{name}2", "mode": "history", "history_from": "beginning"}]}
    ]
    yield
    db.sql("UPDATE t SET v = 1 WHERE id = 1; DELETE FROM t WHERE id = 2")
    yield

    def frames(table):
        folder, sink = f"{rig.folder}/lake/{db.name}/{table}", rig.settings()["sink"]
        if rig.sink == "iceberg in a catalog":
            uri = sink["catalog_properties"]["uri"].replace("jdbc:sqlite:", "sqlite:///")
            found = load_catalog(sink["catalog"], type="sql", uri=uri), f"{db.name}.{table}"
            return recipe.iceberg_catalog_in_duckdb(connection, *found), recipe.iceberg_catalog_in_polars(*found)
        if rig.sink == "iceberg":
            return recipe.iceberg_in_duckdb(connection, folder), recipe.iceberg_in_polars(folder)
        folder = folder if rig.sink == "delta" else recipe.delta_folder(rig.spark, f"{db.name}.{table}")
        return recipe.delta_in_duckdb(connection, folder), recipe.delta_in_polars(folder)

    with duckdb_with_extensions() as connection:
        (by_duckdb, by_polars), (past_by_duckdb, past_by_polars) = frames("t"), frames("t2")
    assert pairs(by_duckdb.rows()) == pairs(by_polars.rows()) == pairs(db.sql("SELECT * FROM t"))
    for past in (past_by_duckdb, past_by_polars):
        assert past["_cdc_valid_from"].dt.epoch("s").sort()[:3].to_list() == [-2208988800] * 3  # 1900


@shared.scenario
def test_incremental_jobs_see_updates_and_deletes_through_a_failure_compaction_and_thinning(rig, monkeypatch):
    if not rig.sink.startswith("iceberg"):
        pytest.skip("the recipe is for Iceberg")
    db, recipe, spark = rig.db, functions(), rig.spark
    db.fill("orders", 4)
    rig.rules = rules_in(rig, blocks("yaml")[1])
    yield
    mirror, change_log = rig.target("orders"), rig.target("changes_orders")
    of_mirror, of_log, handled = {}, {}, []

    def merge(changed, deleted):
        handled.append(changed.count() + deleted.count())
        of_mirror.update(pairs(changed.collect()))
        for (key,) in deleted.collect():
            of_mirror.pop(key, None)

    def merge_and_fail(changed, deleted):
        merge(changed, deleted)
        raise InterruptedError

    def replay(changes):
        handled.append(changes.count())
        for row in changes.orderBy("_cdc_position").collect():
            of_log.pop(row.id) if row["_cdc_op"] == "d" else of_log.update({row.id: row.v})

    def run_on_mirror(handle=merge, **options):
        recipe.handle_changes(spark, mirror.sql_name, ["id"], "report", handle, **options)

    with pytest.raises(RuntimeError, match="has no tag report"):
        run_on_mirror()
    run_on_mirror(start_over=True)
    bookmark, first = recipe.handle_new_rows(spark, change_log.sql_name, None, replay), mirror.version()
    db.sql("UPDATE orders SET v = 1 WHERE id = 1; DELETE FROM orders WHERE id = 2; INSERT INTO orders VALUES (5, 0)")
    yield
    assert spark.read.option("start-snapshot-id", first).table(mirror.sql_name).count() == 0
    with pytest.raises(InterruptedError):
        run_on_mirror(merge_and_fail)
    db.sql("DELETE FROM orders WHERE id = 5")
    yield
    passed = mirror.version()
    db.sql("UPDATE orders SET v = 2 WHERE id = 3")
    yield
    for table in (mirror, change_log):
        options = "options => map('rewrite-all', 'true')"
        spark.sql(f"CALL `{table.catalog}`.system.rewrite_data_files(table => '{table.sql_name}', {options})")
    with monkeypatch.context() as few:
        few.setattr(history, "NEWEST_KEPT", 1)
        for table in (mirror, change_log):
            table.thin((), datetime.now(UTC), nullcontext())
    assert passed not in mirror.kept_versions()
    run_on_mirror()
    run_on_mirror()
    bookmark = recipe.handle_new_rows(spark, change_log.sql_name, bookmark, replay)
    assert sorted(of_mirror.items()) == sorted(of_log.items()) == pairs(db.sql("SELECT * FROM orders"))
    assert handled == [4, 4, 3, 3, 2, 5]
    with pytest.raises(RuntimeError, match="made anew"):
        recipe.handle_new_rows(spark, change_log.sql_name, ("another", bookmark[1]), replay)
    db.sql("ALTER TABLE orders ADD note INT DEFAULT 7")
    yield
    with pytest.raises(RuntimeError, match="have changed"):
        run_on_mirror()
