"""Excluded and hashed columns."""

import hmac
import logging

import pytest

from lakeflow_cdc import ConfigError
from tests.support.scenarios import SharedPipeline, capture, run
from tests.support.traces import files_with, topics_have

KEY, SECRET = "a key", "s3cr3t"
COLUMNS = "id INT PRIMARY KEY, name VARCHAR(20), ssn VARCHAR(20), mail VARCHAR(30), doc JSON"
GENERATED = "ALTER TABLE t ADD lower_mail VARCHAR(40) AS (CONCAT('#', LOWER(mail))) INVISIBLE"

shared = SharedPipeline([run, capture, run, run], slow_sinks=["delta"], hash_key=KEY)


def hashed(text, key=KEY):
    return hmac.new(key.encode(), text.encode(), "sha256").hexdigest()


def assert_no_trace(rig, caplog, tmp_path_factory):
    spark_logs = [file.read_text() for file in tmp_path_factory.getbasetemp().glob("spark*/log*") if file.is_file()]
    assert spark_logs
    assert files_with(SECRET, rig.folder) == []
    assert not topics_have(SECRET, rig.topic)
    assert SECRET not in caplog.text
    assert SECRET not in "".join(spark_logs)


@shared.scenario
def test_hidden_values_reach_neither_kafka_nor_the_lake_nor_a_log(rig, caplog, tmp_path_factory):
    db = rig.db
    caplog.set_level(logging.DEBUG, "lakeflow_cdc")
    db.fill("t", 2, COLUMNS, f"n, 'visible', '{SECRET}', CONCAT('{SECRET}', n), JSON_ARRAY('{SECRET}')")
    db.sql(GENERATED)
    db.fill("keyless", 2, "name VARCHAR(20), ssn VARCHAR(20)", f"'visible', CONCAT('{SECRET}', n)")
    rig.rules = [
        {"match": "*", "columns": {"exclude": ["SSN", "*_pin"]}},
        {
            "match": "*.t",
            "columns": {"hash": ["mail", "doc"]},
            "target": [f"{db.name}.t", {"target": f"{db.name}.names", "columns": {"hash": "name"}}],
        },
    ]
    yield run
    db.sql(
        f"UPDATE t SET name = 'changed' WHERE id = 1; "
        f"INSERT INTO t VALUES (3, NULL, '{SECRET}', NULL, '\"{SECRET}\"'); "
        f"ALTER TABLE t ADD card_pin VARCHAR(9) DEFAULT '{SECRET}'; UPDATE t SET ssn = '{SECRET}!'; "
        f"DELETE FROM keyless WHERE ssn = '{SECRET}1'"
    )
    assert {table.copies for table in (yield run).tables} == {1}
    document = hashed(f'["{SECRET}"]')
    wanted = [
        (1, "changed", hashed(f"{SECRET}1"), document),
        (2, "visible", hashed(f"{SECRET}2"), document),
        (3, None, None, hashed(f'"{SECRET}"')),
    ]
    assert rig.landed("t").column_names[:5] == ["id", "name", "mail", "doc", "_cdc_position"]
    assert rig.rows("t", "id", "name", "mail", "doc") == wanted
    assert rig.rows("names", "id", "name", "mail", "doc") == [
        (n, name and hashed(name), *rest) for n, name, *rest in wanted
    ]
    assert rig.rows("keyless", "name") == [("visible",)]
    db.sql(f"SET binlog_format = STATEMENT; UPDATE t SET ssn = '{SECRET}?'")
    yield run
    assert rig.rows("t", "id", "name", "mail", "doc") == wanted
    assert_no_trace(rig, caplog, tmp_path_factory)
    assert topics_have("changed", rig.topic)
    assert files_with("changed", rig.folder / "lake" / db.name, "*.parquet")


@shared.scenario
def test_hidden_column_stays_hidden_under_a_new_name(rig, caplog, tmp_path_factory):
    db = rig.db
    for table in ("followed", "converted"):
        db.fill(table, 1, "id INT PRIMARY KEY, ssn VARCHAR(20), v INT", f"n, '{SECRET}', 0")
    rig.rules = [{"match": "*", "columns": {"exclude": "ssn"}}]
    yield run
    db.sql("ALTER TABLE followed RENAME COLUMN ssn TO tax_id; ALTER TABLE converted CHANGE ssn tax_id BINARY(20)")
    yield capture
    db.sql("UPDATE followed SET v = 2; UPDATE converted SET v = 2")  # for a capture that must remember
    rig.rules = [{"match": "*", "columns": {"exclude": ["ssn", "unrelated*"]}}]
    assert ["tax_id" in table.reason for table in (yield run).stopped] == [True, True]
    assert_no_trace(rig, caplog, tmp_path_factory)
    rig.rules = [{"match": "*", "columns": {"exclude": ["ssn", "tax_id"]}}]
    rig.pipeline().resume(f"{db.name}.followed")
    assert [table.copies for table in (yield run).tables] == [2, 1]
    assert rig.rows("followed", "id", "v") == rig.rows("converted", "id", "v") == [(1, 2)]
    assert_no_trace(rig, caplog, tmp_path_factory)


@shared.scenario
def test_no_job_starts_with_a_misspelt_name_and_a_column_can_be_hidden_before_it_is_added(rig):
    db = rig.db
    db.fill("t", 1)
    history = {"match": f"{db.name}.t", "mode": "history"}
    hiding = history | {"columns": {"exclude": "ssn"}}
    with pytest.raises(ConfigError, match="has a column ssn"):
        rig.pipeline(name=db.name, rules=[hiding]).capture(once=True)
    db.sql("CREATE TABLE staff (id INT)")
    rig.rules, rig.exclude = [history], ["*.staff"]
    yield run
    misspelt = rig.pipeline(rules=[*rig.settings()["rules"], {"match": f"{db.name}.tt", "columns": {"exclude": "v"}}])
    for job in (misspelt.run, misspelt.capture, misspelt.apply, lambda once: misspelt.snapshot()):
        with pytest.raises(ConfigError, match=rf"matches {db.name}\.tt\. The nearest table is {db.name}\.t\."):
            job(once=True)
    db.sql("DROP TABLE staff")  # which its exclusion has matched
    rig.rules = [hiding | {"optional": True}]
    yield capture
    db.sql("ALTER TABLE t ADD ssn INT; UPDATE t SET v = 1, ssn = 1")
    rig.rules = [hiding]
    assert [(table.state, table.copies) for table in (yield run).tables] == [("live", 1)]
    assert "ssn" not in rig.landed("t").column_names
    assert rig.rows("t", "v") == [(0,), (1,)]
