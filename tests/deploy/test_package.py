"""The package as users install it."""

import json
import os
import subprocess
import zipfile

import pytest

from tests.support.product import Product
from tests.support.sinks import FORMATS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("outside")]
OTHER_SPARKS = ["3.5.10", "4.0.5"]


def test_wheel_is_pure_and_typed(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    assert {"lakeflow_cdc/py.typed", "lakeflow_cdc/config/pipeline.schema.json"} <= {*zipfile.ZipFile(wheel).namelist()}


def test_without_spark_it_captures_and_names_the_extra(without_spark, db, broker, tmp_path):
    db.fill("t", 3)
    product = Product(db, tmp_path, without_spark / "lakeflow-cdc")
    product.write(name=db.name, kafka={"bootstrap_servers": broker})
    assert (done := product.call("capture", "--once")).returncode == 0, done.stderr
    for command in (["check"], ["run"], ["apply"], ["verify"], ["sql", "SELECT 1"], ["run", "--sample", "1"]):
        done = product.call(*command)
        assert (done.returncode, "`spark` extra" in done.stdout + done.stderr) == (2, True), done


@pytest.mark.parametrize(
    ("origin", "options"), [("wheel", ["--source", "postgres"]), ("git", [])], ids=["wheel", "git"]
)
def test_demo(installed, wheel, checkout, origin, options, tmp_path):
    url = wheel.as_uri() if origin == "wheel" else f"git+file://localhost{checkout}"  # an old pip needs the host
    programs = installed(f"lakeflow-cdc[demo] @ {url}")
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(
        [programs / "lakeflow-cdc", "demo", *options], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    assert "The answers are the same" in done.stdout
    assert "3 live; lag" in done.stderr
    assert list(tmp_path.glob("lakeflow-cdc-demo-*")) == []


@pytest.fixture(scope="module", params=OTHER_SPARKS)
def other_spark(request, installed, wheel):
    return installed(str(wheel), f"pyspark=={request.param}", "pandas")


@pytest.mark.parametrize("format", FORMATS)
def test_on_other_sparks(other_spark, db, broker, tmp_path, format):
    db.fill("t", 30, "id INT PRIMARY KEY, v INT, at TIMESTAMP(6), day DATETIME", "n, 0, NOW(6), NOW()")
    db.fill("keyless", 4, "v INT", "n % 2")
    product, name = Product(db, tmp_path, other_spark / "lakeflow-cdc"), db.name
    rules = [{"match": "*.t", "target": [f"{name}.t", {"target": f"{name}.past", "mode": "history"}]}]
    sink = {"format": format, "path": "./lake"}
    product.write(name=name, kafka={"bootstrap_servers": broker}, sink=sink, rules=rules)
    assert (done := product.call("run", "--once")).returncode == 0, done.stderr
    db.sql("UPDATE t SET id = -id WHERE id > 15; ALTER TABLE t ADD w INT DEFAULT 7; DELETE FROM keyless LIMIT 1")
    for command in (["run", "--once"], ["maintain"], ["verify"]):
        assert (done := product.call(*command)).returncode == 0, done.stdout + done.stderr
        assert "WARNING" not in done.stderr
    query = f"SELECT id, w FROM {name}.t UNION ALL SELECT v, 0 FROM {name}.keyless ORDER BY 1, 2"
    answer = product.call("sql", query, "--json", "--consistent")
    assert [tuple(row.values()) for row in json.loads(answer.stdout or answer.stderr)] == db.sql(query)
    assert {table["copies"] for table in json.loads(product.call("status", "--json").stdout)["tables"]} == {1}


def test_rejected_rows_on_other_sparks(other_spark, db, broker, tmp_path):
    db.fill("t", 4, values="n, n % 2")
    product, settings = Product(db, tmp_path, other_spark / "lakeflow-cdc"), {"kafka": {"bootstrap_servers": broker}}
    rule = {"match": "*.t", "derive": {"n": "IF(v = 0, RAISE_ERROR('zero'), v)"}, "on_bad_row": "reject"}
    product.write(name=db.name, rules=[rule], **settings)
    assert (done := product.call("run", "--once")).returncode == 0, done.stderr
    db.sql("UPDATE t SET v = 1 - v WHERE id < 3")
    assert (done := product.call("run", "--once")).returncode == 0, done.stderr
    answer = product.call("sql", "SELECT row_key FROM _cdc_rejects ORDER BY 1", "--json")
    assert json.loads(answer.stdout or answer.stderr) == [{"row_key": '{"id":1}'}, {"row_key": '{"id":4}'}]
    product.write(name=db.name, rules=[rule | {"derive": {"n": "v"}}], **settings)
    for command in (["retry", f"{db.name}.t"], ["verify"]):
        assert (done := product.call(*command)).returncode == 0, done.stdout + done.stderr
