"""`init` and `run --sample`."""

import shutil
from urllib.parse import quote

import pytest
from confluent_kafka.admin import AdminClient

from lakeflow_cdc import ConfigError, Pipeline, SourceError
from lakeflow_cdc.cli import render
from tests.support import json_schema
from tests.support.sinks import read_with_deltalake


def url(db, password=None):
    return f"mysql://cdc{f':{password}' if password else ''}@127.0.0.1:{db.server.port}"


def checked(text, folder):
    (folder / "pipeline.yaml").write_text(text)
    found = Pipeline(folder / "pipeline.yaml").check()
    assert found.ok, found.problems
    return [route.table for route in found.routes]


def test_init_writes_a_file_that_passes_check(db, tmp_path, monkeypatch):
    db.fill("t", 30)
    db.sql("CREATE TABLE keyless (v INT); CREATE TABLE `b[a]d\n: ${x}` (_cdc_op INT PRIMARY KEY)")
    text = Pipeline.init(f"{url(db, db.server.password)}/{db.name}?ssl-mode=REQUIRED")
    assert db.server.password not in text
    for wanted in ("3 tables, about", "keyless", "mode: REQUIRED"):
        assert wanted in text
    assert text.startswith(f"# yaml-language-server: $schema={json_schema.FILE.as_uri()}\n")
    monkeypatch.setenv("MYSQL_PASSWORD", db.server.password)
    assert checked(text, tmp_path) == [f"{db.name}.keyless", f"{db.name}.t"]
    assert f"- {db.name}.*" in Pipeline.init(url(db))


def test_init_takes_a_database_name_as_text(db, tmp_path, monkeypatch):
    monkeypatch.setenv("MYSQL_PASSWORD", db.server.password)
    name = f"*{db.name[3:]} #é"
    db.sql(f"CREATE DATABASE `{name}`; CREATE TABLE `{name}`.t (id INT PRIMARY KEY)")
    assert checked(Pipeline.init(f"{url(db)}/{quote(name)}"), tmp_path) == [f"{name}.t"]


def test_init_says_what_is_wrong_and_never_shows_the_password(db):
    for address, kind, message in (
        (url(db, "hunter2"), SourceError, "Access denied"),
        (f"{url(db, db.server.password)}/{db.name}", SourceError, "No table"),
        (url(db, "hunter2/x"), ConfigError, "%2F"),
        (url(db, "1#hunter2"), ConfigError, "%23"),
        (f"{url(db)}?password=hunter2", ConfigError, "unknown option"),
        ("db2://a:hunter2@127.0.0.1", ConfigError, "not the URL of a supported database. Write mysql:"),
    ):
        with pytest.raises(kind, match=message) as refusal:
            Pipeline.init(address)
        assert "hunter2" not in str(refusal.value)


def test_sample_follows_the_rules_touches_nothing_shared_and_projects_the_rest(rig):
    db = rig.db
    db.fill("t", 20_000, "id INT PRIMARY KEY, v TEXT, secret INT", "n, SHA2(n, 256), n")
    db.fill("keyless", 700, "v INT", "n")
    db.sql("CREATE TABLE none (id INT PRIMARY KEY); ANALYZE TABLE t")
    rig.rules = [{"match": "*.t", "columns": {"exclude": "secret"}}]
    trial = rig.pipeline(snapshot={"max_rows_per_second": 1000}).run(sample=500)
    try:
        landed = {table.table.partition(".")[2]: read_with_deltalake(table.location) for table in trial.tables}
        assert {name: len(rows) for name, rows in landed.items()} == {"t": 500, "keyless": 500, "none": 0}
        assert "secret" not in landed["t"].column_names
        assert all(table.state == "live" and table.location.startswith(trial.folder) for table in trial.tables)
    finally:
        shutil.rmtree(trial.folder)
    assert list(rig.folder.iterdir()) == []
    assert not any(db.name in name for name in AdminClient({"bootstrap.servers": rig.broker}).list_topics().topics)
    assert trial.folder in render.outcome(trial)

    projected = next(projection for projection in trial.projections if projection.table.endswith(".t"))
    real = next(table for table in rig.pipeline(snapshot={}).snapshot().tables if table.table.endswith(".t"))
    assert (projected.rows, projected.bytes) == pytest.approx((20_000, real.bytes), rel=0.3)
    assert projected.seconds >= projected.rows / 1000
