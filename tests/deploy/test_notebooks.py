"""The notebooks, cell by cell, with a real Spark and stand-ins for what Databricks gives them."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import matplotlib
import pytest

matplotlib.use("agg")
NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("rig", ["delta in a catalog"], indirect=True)]


def run(name, spark, **given):
    """Run a notebook, and return what it displayed."""
    header, _, body = (NOTEBOOKS / f"{name}.py").read_text().partition("\n")
    assert header == "# Databricks notebook source"
    widgets, shown = {}, []
    dbutils = SimpleNamespace(widgets=SimpleNamespace(text=widgets.setdefault, get=lambda key: (widgets | given)[key]))
    scope = {
        "spark": spark.newSession(),
        "dbutils": dbutils,
        "display": lambda value: shown.append(value.collect() if hasattr(value, "collect") else value),
    }
    for cell in body.split("# COMMAND ----------"):
        exec(compile(cell, name, "exec"), scope)
    assert given.keys() <= widgets.keys()
    return shown


@pytest.fixture
def db(db):
    db.fill("customers", 4, "id INT PRIMARY KEY, country CHAR(2)", "n, 'BR'")
    db.fill("orders", 8, "id INT PRIMARY KEY, customer_id INT, status TEXT", "n, 1 + n % 4, 'new'")
    return db


def test_quick_start(rig, monkeypatch):
    secrets = SimpleNamespace(get=lambda *name: {("lakeflow-cdc", "mysql-password"): rig.db.server.password}[name])
    monkeypatch.setitem(
        sys.modules, "databricks.sdk.runtime", SimpleNamespace(dbutils=SimpleNamespace(secrets=secrets))
    )
    locations = {"catalog": "spark_catalog", "state": str(rig.folder / "state"), "state_database": "cdc_state"}
    servers = {"host": f"127.0.0.1:{rig.db.server.port}", "kafka_servers": rig.broker}
    status, verified = run("quick_start", rig.spark, database=rig.db.name, **locations, **servers)
    assert [row.state for row in status] == ["live", "live"]
    assert [row.rows for row in verified] == [4, 8]
    assert rig.differences() == []


def test_quick_start_on_postgres(rig, pg, monkeypatch):
    pg.fill("orders", 8)
    secrets = SimpleNamespace(get=lambda *name: {("lakeflow-cdc", "postgres-password"): pg.server.password}[name])
    monkeypatch.setitem(
        sys.modules, "databricks.sdk.runtime", SimpleNamespace(dbutils=SimpleNamespace(secrets=secrets))
    )
    locations = {"catalog": "spark_catalog", "state": str(rig.folder / "state"), "state_database": "cdc_postgres"}
    source = {"type": "postgres", "host": f"127.0.0.1:{pg.server.port}", "database": "app", "postgres_schema": pg.name}
    try:
        status, verified = run("quick_start", rig.spark, kafka_servers=rig.broker, **locations, **source)
    finally:
        replace(pg, name="lakeflow_app_main").drop()
    assert [row.state for row in status] == ["live"]
    assert [(row.outcome, row.rows) for row in verified] == [("equal", 8)]


def test_tour_and_health(rig):
    name = rig.db.name
    with_history = {"target": f"{name}.orders_history", "mode": "history"}
    rig.rules = [{"match": f"{name}.orders", "target": [f"{name}.orders", with_history]}]
    rig.pipeline().run(once=True)
    rig.db.sql("UPDATE orders SET status = 'paid' WHERE id < 4")
    rig.pipeline().run(once=True)

    given = {"catalog": "spark_catalog", "database": name, "state_database": "cdc_state", "pipeline": name}
    freshness, now, cuts, before, versions, changed, history = run("analysts_tour", rig.spark, **given)
    assert [row.state for row in freshness] == ["live"] * 3
    assert [tuple(row) for row in now] == [("BR", "new", 5), ("BR", "paid", 3)]
    assert cuts[0].orders < cuts[-1].orders
    assert [tuple(row) for row in before] == [("BR", "new", 8)]
    assert {cut.orders for cut in cuts} <= {row.version for row in versions}
    assert [tuple(row) for row in changed] == [(1, "paid"), (2, "paid"), (3, "paid")]
    assert [(row.status, row._cdc_valid_to is None) for row in history] == [("new", False), ("paid", True)]

    (file := rig.folder / "pipeline.yaml").write_text(json.dumps(rig.settings()))
    tables, figure = run("pipeline_health", rig.spark, pipeline=str(file), polls="2", seconds_apart="0")
    progress, lag = figure.axes
    assert list(tables["state"]) == ["live"] * 3
    assert [bar.get_width() for bar in progress.patches] == [100] * 3
    assert [len(line.get_ydata()) for line in lag.lines] == [2] * 3
