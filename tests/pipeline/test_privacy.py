"""What a rule hides stays hidden, whatever becomes of the table or of the rule."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from lakeflow_cdc import LakeflowError, Pipeline
from lakeflow_cdc.control.tables.fields import SCHEMA
from lakeflow_cdc.sources.mysql.schema.definition import MySqlTable
from tests.support.pipelines import wait_for
from tests.support.sinks import SINKS, both_formats, on_iceberg
from tests.support.traces import files_with, topics_have

pytestmark = pytest.mark.slow

SECRET = "s3cr3t"
PEOPLE = "id INT PRIMARY KEY, mail VARCHAR(20)", f"n, '{SECRET}'"


@on_iceberg
@pytest.mark.parametrize("first", ["capture", "snapshot"])
def test_table_that_comes_from_a_hidden_one_stops_until_the_rules_cover_it(rig, first):
    db = rig.db
    for table in ("people", "staff", "some"):
        db.fill(table, 1, *PEOPLE)
    rules = [
        {"match": f"{db.name}.people", "columns": {"hash": "mail"}},
        {"match": f"{db.name}.some", "columns": {"exclude": "mail"}, "where": "id > 1"},
    ]
    rig.usual = {"hash_key": "k", "sources": {"main": db.settings | {"exclude": f"{db.name}.staff"}}}
    pipeline = rig.pipeline(rules=rules)
    pipeline.run(once=True)
    db.sql(
        "RENAME TABLE people TO old, staff TO old_staff; ALTER TABLE `some` RENAME TO old_some; "
        "CREATE TABLE twin LIKE old; INSERT INTO twin SELECT * FROM old; CREATE TABLE made SELECT * FROM old; "
        f"UPDATE old SET mail = '{SECRET}!'; UPDATE old_staff SET mail = '{SECRET}!'; "
        "CREATE TABLE other (id INT PRIMARY KEY, mail VARCHAR(20)); INSERT INTO other VALUES (1, 'shown')"
    )
    pipeline.snapshot() if first == "snapshot" else pipeline.capture(once=True)
    stopped = {table.table.partition(".")[2]: table.reason for table in pipeline.run(once=True).stopped}
    assert list(stopped) == ["made", "old", "old_some", "old_staff", "twin"]
    assert (files_with(SECRET, rig.folder), topics_have(SECRET, rig.topic)) == ([], False)
    assert rig.rows("other", "mail") == [("shown",)]
    assert sum("refused it" in problem.cause for problem in pipeline.check().problems) == len(stopped)

    covering = {"match": r"re:.*\.(made|old|old_some|twin)", "columns": {"exclude": "mail"}}
    pipeline = rig.pipeline(rules=[*rules, covering])
    db.sql("INSERT INTO old VALUES (2, NULL)")
    stopped = {table.table.partition(".")[2]: table.reason for table in pipeline.run(once=True).stopped}
    assert {name: "leaves rows out" in reason for name, reason in stopped.items()} == {
        "old_some": True,
        "old_staff": False,
    }
    assert (rig.rows("old", "id"), files_with(SECRET, rig.folder)) == ([(1,), (2,)], [])


@both_formats
def test_running_job_lands_nothing_in_clear_once_its_file_hides_it_and_the_old_versions_go(rig):
    db, file = rig.db, rig.folder / "pipeline.yaml"
    db.fill("t", 1, "id INT PRIMARY KEY, mail VARCHAR(20)", "n, 'earlier'")
    views = [{"target": f"{db.name}.v", "sql": f"SELECT * FROM {db.name}.t", "every": "1s"}]
    file.write_text(json.dumps(rig.settings(views=views)))
    pipeline = Pipeline(file, rig.spark)
    pipeline.run(once=True)
    assert rig.rows("v", "mail") == [("earlier",)]
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(pipeline.run)
        try:
            db.sql("INSERT INTO t VALUES (2, 'earlier')")
            position = db.position()
            wait_for(lambda: run.done() or rig.has_reached(position, "t"))
            rig.rules = [{"match": "*.t", "columns": {"exclude": "mail"}}]
            file.write_text(json.dumps(rig.settings(views=views)))
            db.sql(f"INSERT INTO t VALUES (3, '{SECRET}')")
            position = db.position()
            wait_for(lambda: run.done() or rig.has_reached(position, "t"))
        finally:
            pipeline.stop()
    run.result()
    pipeline.run(once=True)
    assert rig.rows("t", "id") == rig.rows("v", "id") == [(1,), (2,), (3,)]
    assert pipeline.sql(f"SELECT COUNT(*) AS n FROM {db.name}.t", consistent=True).to_pylist() == [{"n": 3}]
    assert (files_with(SECRET, rig.folder), topics_have(SECRET, rig.topic)) == ([], False)
    assert files_with("earlier", rig.folder / "lake" / db.name) == []


@pytest.mark.parametrize("rig", SINKS, indirect=True)
def test_rows_that_where_leaves_out_are_staged_apart_and_its_secret_is_not_stored(rig, monkeypatch):
    db = rig.db
    db.fill("t", 2, "id INT PRIMARY KEY, mail VARCHAR(20)", "n, IF(n = 1, 'left out', 'shown')")
    monkeypatch.setenv("SALT", f"{SECRET}' OR '' = '")
    pipeline = rig.pipeline(rules=[{"match": "*.t", "where": "id > 1 OR mail = '${SALT}'"}])
    pipeline.snapshot()
    staging = rig.copy("t").staging
    assert (staging.database, rig.landed(staging.table, database=staging.database).num_rows) == ("_cdc_staging", 2)
    assert files_with("left out", rig.folder / "lake" / db.name) == []
    assert "catalog" in rig.sink or (rig.folder / "lake" / "_cdc_staging").stat().st_mode & 0o77 == 0
    assert [table.state for table in pipeline.run(once=True).tables] == ["live"]
    assert (rig.rows("t", "mail"), files_with("left out", rig.folder)) == ([("shown",)], [])
    assert (SECRET in repr(rig.copy("t")), files_with(SECRET, rig.folder / "lake" / "_cdc")) == (False, [])


@on_iceberg
def test_failed_expression_shows_its_value_nowhere(rig, caplog, capfd, tmp_path_factory):
    caplog.set_level(logging.INFO, "lakeflow_cdc")
    rig.db.fill("t", 1, "mail VARCHAR(20) PRIMARY KEY", f"'{SECRET}'")
    rig.db.fill("shown", 1, "mail VARCHAR(20) PRIMARY KEY", f"'{SECRET}'")
    views = [{"target": "a.v", "sql": f"SELECT CAST(mail AS INT) AS n FROM {rig.db.name}.shown"}]
    pipeline = rig.pipeline(rules=[{"match": "*.t", "derive": {"n": "CAST(mail AS INT)"}}], views=views)
    with pytest.raises(LakeflowError, match="some views were not refreshed") as failure:
        pipeline.run(once=True)
    reasons = pipeline.sql("SELECT reason FROM _cdc_status WHERE state = 'stopped'")["reason"].to_pylist()
    assert ["[CAST_INVALID_INPUT]" in reason for reason in reasons] == [True, True]
    assert SECRET not in repr((reasons, str(failure.value), caplog.text, capfd.readouterr()))
    [spark_log] = (file.read_text() for file in tmp_path_factory.getbasetemp().glob("spark0/log"))
    assert ("[CAST_INVALID_INPUT]" in spark_log, SECRET in spark_log) == (True, False)


@on_iceberg
def test_generated_column_that_an_earlier_release_landed_is_taken_out(rig, monkeypatch):
    db = rig.db
    for table in ("mirror", "past", "plain"):
        db.fill(table, 1, *PEOPLE)
        db.sql(f"ALTER TABLE {table} ADD more TEXT AS ({'id' if table == 'plain' else 'LOWER(mail)'})")
    pipeline = rig.pipeline(
        rules=[{"match": "*", "columns": {"exclude": "mail"}}, {"match": "*.past", "mode": "history"}]
    )
    with monkeypatch.context() as earlier:
        earlier.setattr(MySqlTable, "generated", ())
        earlier.setattr("lakeflow_cdc.control.tables.copies.SCHEMA", _WithoutGenerated())
        pipeline.run(once=True)
    assert rig.rows("mirror", "more") == [(SECRET,)]
    found = pipeline.run(once=True).tables
    assert [(table.state, table.copies) for table in found] == [("live", 2), ("stopped", 1), ("live", 1)]
    assert files_with(SECRET, rig.folder / "lake" / db.name / "mirror") == []
    rig.target("past").drop()
    assert not pipeline.run(once=True).stopped
    assert files_with(SECRET, rig.folder / "lake") == []


class _WithoutGenerated:
    def __init__(self):
        self.validate_json, self._dump = SCHEMA.validate_json, SCHEMA.dump_json

    def dump_json(self, schema):
        return self._dump(replace(schema, generated=None))
