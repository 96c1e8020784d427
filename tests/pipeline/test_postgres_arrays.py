"""Booleans, and arrays of every element type, through both formats and both paths."""

import hmac
import random

import pytest

from tests.support.postgres import random_values
from tests.support.scenarios import SharedPipeline, by_target
from tests.support.sinks import FORMATS

pytestmark = pytest.mark.slow
shared = SharedPipeline(sinks=FORMATS, server="postgres", hash_key="k", snapshot={"chunk_rows": 500})

_ELEMENTS = ["boolean", "integer", "bigint", "real", "double precision", "numeric(12,2)", "numeric(38,38)", "date"]
_ELEMENTS += ["timestamp", "timestamptz", "text", "bytea"]
_ARRAYS = random_values.with_arrays({kind: random_values.BUILT_IN[kind] for kind in _ELEMENTS})
MAKERS = {kind: _ARRAYS[kind] for kind in ("boolean", "timestamptz", *(f"{element}[]" for element in _ELEMENTS))}
DEFAULTS = {
    "text[]": '{a,"b c",NULL,"${x}"}',
    "int[]": "{}",
    "boolean": "t",
    "real": "7.038531e-26",
    "float8[]": "{NaN,-Infinity,-0}",
    "bytea[]": r'{"\\x00ff"}',
    "timestamptz[]": "{infinity,-infinity}",
    "timestamp[]": '{"1582-10-10 01:02:03.000004"}',
    "date": "-infinity",
    "numeric(38,38)[]": "{1e-38}",
}


def verify(pipeline):
    return pipeline.verify()


def outcomes(rig, verification):
    return {table.outcome for table in verification.tables if rig.owns(table.table)}


@shared.scenario
@pytest.mark.parametrize("path", ["fast", "spark"])
def test_arrays_are_copied_changed_added_and_verified(rig, path):
    db, dice = rig.db, random.Random(0)
    random_values.create(db, "t", MAKERS)
    if path == "spark":
        db.sql("ALTER TABLE t DROP CONSTRAINT t_pkey, REPLICA IDENTITY FULL")
    random_values.fill(db, "t", MAKERS, dice, range(40))
    yield
    copy = rig.copy("t").id
    random_values.fill(db, "t", MAKERS, dice, range(40, 60))
    db.sql("UPDATE t SET id = -id WHERE id % 3 = 0; DELETE FROM t WHERE id % 5 = 0")
    db.sql(
        "ALTER TABLE t " + ", ".join(f"ADD \"new {kind}\" {kind} DEFAULT '{text}'" for kind, text in DEFAULTS.items())
    )
    db.sql("UPDATE t SET boolean = NOT boolean WHERE id % 2 = 0")
    status = yield
    assert rig.differences() == []
    assert (by_target(status, "merge_path"), rig.copy("t").id) == ({"t": path}, copy)
    assert db.differences("t", rig.landed_without_spark("t").cast(rig.landed("t").schema)) == []
    assert outcomes(rig, (yield verify)) == {"equal"}


@shared.scenario
def test_rows_that_differ_only_within_an_array_are_told_apart(rig):
    rig.db.sql(
        "CREATE TABLE keyless (a float8[]); ALTER TABLE keyless REPLICA IDENTITY FULL; "
        "INSERT INTO keyless VALUES ('{0}'), ('{-0}'), ('{NaN}'), ('{NULL}'), ('{}'), (NULL), ('{0,NULL}'); "
        "CREATE TABLE keyed (a text[] PRIMARY KEY, v int[]); "
        "INSERT INTO keyed VALUES ('{a}', '{1,NULL}'), ('{a,NULL}', '{}'), ('{}', '{}'), ('{NULL}', '{}')"
    )
    yield
    rig.db.sql(
        "DELETE FROM keyless WHERE a::text IN ('{-0}', '{NaN}', '{NULL}'); "
        "UPDATE keyed SET v = '{2}' WHERE a = '{a,NULL}'; UPDATE keyed SET a = '{NULL,a}' WHERE a = '{NULL}'"
    )
    yield
    assert rig.differences() == []
    rig.spark.sql(f"UPDATE {rig.target('keyed').sql_name} SET v = ARRAY(NULL, 1) WHERE get(v, 0) = 1")
    verified = {table.table.partition(".")[2]: table for table in (yield verify).tables if rig.owns(table.table)}
    assert verified["keyless"].outcome == "equal"
    assert [(row.kind, row.columns) for row in verified["keyed"].examples] == [("changed", ("v",))]


@shared.scenario
def test_arrays_are_hashed_derived_and_kept_in_history(rig):
    rig.rules = [
        {"match": "*.past", "mode": "history"},
        {"match": "*.t", "columns": {"hash": ["secret"]}, "derive": {"d": "array(at[0])", "e": "split('a b', ' ')"}},
    ]
    rig.db.sql(
        "CREATE TABLE t (id int PRIMARY KEY, secret text[], at timestamptz[]); "
        "INSERT INTO t VALUES (1, '{é,NULL}', '{2020-01-01}'); "
        "CREATE TABLE past (id int PRIMARY KEY, a boolean[]); INSERT INTO past VALUES (1, '{t}')"
    )
    yield
    rig.db.sql("INSERT INTO t SELECT 2, secret, at FROM t; UPDATE past SET a = '{t,NULL}'")
    status = yield
    assert by_target(status, "merge_path") == {"t": "fast", "past": "spark"}
    hashed = hmac.digest(b"k", '["é",null]'.encode(), "sha256").hex()
    assert rig.rows("t", "secret", "e") == [(hashed, ["a", "b"])] * 2
    assert rig.rows("t", "d") == rig.rows("t", "at")
    assert rig.rows("past", "a") == [([True, None],), ([True],)]
