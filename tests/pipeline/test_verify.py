"""`verify`."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from threading import Event

import pytest

from lakeflow_cdc.model.log.position import Cursor
from tests.support.scenarios import SharedPipeline, run
from tests.support.sinks import on_iceberg


def repair(pipeline):
    return pipeline.verify(repair=True)


shared = SharedPipeline([run, repair, run], slow_sinks=["delta"], hash_key="k")


def own_tables(rig, verification):
    return {
        table.table.partition(".")[2]: table for table in verification.tables if table.table.startswith(rig.db.name)
    }


def examples(verified):
    return [(row.key, row.kind, *row.columns) for row in verified.examples]


def findings(verification):
    return {table.target.partition(".")[2]: examples(table) for table in verification.tables}


@shared.scenario
def test_damaged_dropped_doubled_and_unlogged_rows_are_found_and_repaired(rig):
    db = rig.db
    db.fill("t", 30, "id INT PRIMARY KEY, v INT, w INT, f DOUBLE", "n, 1, NULL, 0")
    yield
    table = rig.target("t")
    table.update({"v": "NULL", "w": "1"}, "id = 2")
    table.delete("id = 13")
    table.run(f"INSERT INTO {table.sql_name} SELECT * FROM {table.sql_name} WHERE id = 14")
    db.sql("SET sql_log_bin = 0; DELETE FROM t WHERE id = 25; UPDATE t SET f = -0e0 WHERE id = 26")
    db.sql("UPDATE t SET v = 5 WHERE id = 7")  # which has not landed, and is no fault
    untouched = [row for row in rig.landed("t").to_pylist() if row["id"] in (1, 7, 30)]
    found = own_tables(rig, (yield))["t"]
    assert found.outcome == "repaired"
    assert found.rows == 29
    assert found.in_flight == 1
    assert examples(found) == [
        ('{"id":13}', "missing"),
        ('{"id":14}', "doubled"),
        ('{"id":25}', "extra"),
        ('{"id":26}', "changed", "f"),
        ('{"id":2}', "changed", "v", "w"),
    ]
    repaired = rig.landed("t").to_pylist()
    assert all(row in repaired for row in untouched)
    yield
    assert rig.differences() == []
    assert rig.status("t").copies == 1


@shared.scenario
def test_table_with_no_key_is_verified_beside_a_reader_of_the_snapshot_and_repaired(rig):
    db = rig.db
    db.fill("keyless", 3, "v INT", "n DIV 2")
    yield
    db.sql("SET sql_log_bin = 0; DELETE FROM keyless WHERE v = 1 LIMIT 1")
    db.fill("later", 1)  # so that verify has some of the log to read
    source = replace(db.source, config=db.source.config.model_copy(update={"server_id": (5400, 5401)}))
    pipeline = rig.pipeline(sources={"main": rig.settings()["sources"]["main"] | {"server_id": "5400-5401"}})
    with closing(source._read_log(Cursor(db.position()), None, source.selection, 1, {})) as segments:
        next(segments)
        found = pipeline.verify(f"{db.name}.keyless")
        db.sql("DELETE FROM later; DROP TABLE later")
        assert any(segment.changes for segment in segments)  # it would have been disconnected
    assert not found.ok
    assert findings(found) == {"keyless": [('{"v":1}', "doubled")]}
    assert own_tables(rig, (yield))["keyless"].outcome == "repaired"
    yield
    assert rig.differences() == []


@shared.scenario
def test_rules_are_honoured_and_a_repair_adds_to_the_history(rig):
    db = rig.db
    for table in ("t_1", "t_2"):
        db.fill(table, 4, "id INT PRIMARY KEY, v INT, mail TEXT, gone INT", "n, n, n, n")
    rule = {"match": "*", "target": f"{db.name}.every", "mode": "history", "where": "v > 1"}
    rig.rules = [rule | {"derive": {"twice": "2 * v"}, "columns": {"hash": "mail", "exclude": "gone"}}]
    yield
    db.sql("SET sql_log_bin = 0; UPDATE t_1 SET gone = 0; UPDATE t_2 SET v = 9 WHERE id = 4")
    found = own_tables(rig, (yield))
    assert found["t_1"].outcome == "equal"
    assert [row.columns for row in found["t_2"].examples] == [("v", "twice")]
    assert [row[1:] for row in rig.rows("every", "id", "v", "twice") if row[0] == 4] == [(4, 8), (4, 8), (9, 18)]
    assert rig.pipeline().verify(f"{db.name}.t_2").ok


@shared.scenario
def test_tables_that_cannot_be_read_are_named_and_the_others_are_verified(rig):
    rig.db.fill("lost", 3)
    rig.db.fill("spoilt", 3)
    yield
    [lost], [spoilt] = (Path(rig.status(name).location).rglob("*.parquet") for name in ("lost", "spoilt"))
    kept = {file: file.read_bytes() for file in (lost, spoilt)}
    lost.unlink()
    spoilt.write_bytes(bytes(len(kept[spoilt])))
    try:
        causes = [problem.cause for problem in rig.pipeline().check().problems if problem.severity == "table"]
        found = own_tables(rig, (yield))
    finally:
        for file, content in kept.items():
            file.write_bytes(content)
    assert {verified.outcome for verified in found.values()} == {"not verified"}
    assert lost.name in found["lost"].unverified
    assert "Its comparison failed" in found["spoilt"].unverified
    assert [cause.partition(":")[0] for cause in causes if lost.name in cause] == [f"{rig.db.name}.lost"]


@pytest.mark.slow
@on_iceberg
def test_live_writes_and_cascades_raise_no_alarm_and_do_not_hide_a_fault(rig):
    db, done = rig.db, Event()
    db.fill("p", 5000)
    db.fill("c", 5000, "id INT PRIMARY KEY, v INT, FOREIGN KEY (v) REFERENCES p (id) ON DELETE CASCADE", "n, n")

    def write():
        dice = random.Random(1)
        while not done.wait(0.05):
            updated, deleted = dice.sample(range(2, 5000), 2)
            db.sql(f"UPDATE p SET v = v + 1 WHERE id = {updated}; DELETE FROM p WHERE id = {deleted}")

    person = rig.pipeline(snapshot={"chunk_rows": 1000})
    with ThreadPoolExecutor(1) as pool, rig.running(snapshot={}) as until:
        assert rig.catches_up(until)
        db.sql("SET sql_log_bin = 0; UPDATE c SET v = NULL WHERE id = 1")
        writing = pool.submit(write)
        try:
            found = person.verify(repair=True)
        finally:
            done.set()
        writing.result()
        assert findings(found) == {"c": [('{"id":1}', "changed", "v")], "p": []}
        assert found.ok
        assert all(table.in_flight for table in found.tables)
        assert rig.catches_up(until)
