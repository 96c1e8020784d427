"""`verify`."""

import random
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from tests.support.sinks import both_formats, on_iceberg


def findings(verification):
    return {
        one.target.partition(".")[2]: [(row.key, row.kind, *row.columns) for row in one.examples]
        for one in verification.tables
    }


@both_formats
def test_damaged_dropped_doubled_and_unlogged_rows_are_found_and_mended(rig):
    db = rig.db
    db.fill("t", 30, "id INT PRIMARY KEY, v INT, w INT, f DOUBLE", "n, 1, NULL, 0")
    db.fill("keyless", 3, "v INT", "n DIV 2")
    pipeline = rig.pipeline()
    pipeline.run(once=True)
    assert [(one.rows, one.ok) for one in pipeline.verify().tables] == [(3, True), (30, True)]
    table = rig.target("t")
    table.update({"v": "NULL", "w": "1"}, "id = 2")
    table.delete("id = 13")
    table.run(f"INSERT INTO {table.sql_name} SELECT * FROM {table.sql_name} WHERE id = 14")
    db.sql(
        "SET sql_log_bin = 0; DELETE FROM t WHERE id = 25; UPDATE t SET f = -0e0 WHERE id = 26; "
        "DELETE FROM keyless WHERE v = 1 LIMIT 1"
    )
    db.sql("UPDATE t SET v = 5 WHERE id = 7")  # which has not landed, and is no fault
    found = pipeline.verify()
    assert (found.ok, found.tables[1].in_flight) == (False, 1)
    assert findings(found) == {
        "keyless": [('{"v":1}', "doubled")],
        "t": [
            ('{"id":13}', "missing"),
            ('{"id":14}', "doubled"),
            ('{"id":25}', "extra"),
            ('{"id":26}', "changed", "f"),
            ('{"id":2}', "changed", "v", "w"),
        ],
    }
    untouched = rig.landed("t").to_pylist()
    assert [one.repaired for one in pipeline.verify(repair=True).tables] == [True, True]
    assert all(row in rig.landed("t").to_pylist() for row in untouched if row["id"] in (1, 7, 30))
    pipeline.run(once=True)
    assert (rig.differences(), rig.status("t").copies) == ([], 1)


@on_iceberg
def test_rules_are_honoured_and_a_repair_adds_to_the_past(rig):
    db = rig.db
    for table in ("t_1", "t_2"):
        db.fill(table, 4, "id INT PRIMARY KEY, v INT, mail TEXT, gone INT", "n, n, n, n")
    rule = {
        "match": "*",
        "target": f"{db.name}.every",
        "mode": "history",
        "where": "v > 1",
        "derive": {"twice": "2 * v"},
    }
    pipeline = rig.pipeline(rules=[rule | {"columns": {"hash": "mail", "exclude": "gone"}}], hash_key="k")
    pipeline.run(once=True)
    db.sql("SET sql_log_bin = 0; UPDATE t_1 SET gone = 0; UPDATE t_2 SET v = 9 WHERE id = 4")
    found = pipeline.verify(repair=True)
    assert [[row.columns for row in one.examples] for one in found.tables] == [[], [("v", "twice")]]
    assert [row[1:] for row in rig.rows("every", "id", "v", "twice") if row[0] == 4] == [(4, 8), (4, 8), (9, 18)]
    assert pipeline.verify(f"{db.name}.t_2").ok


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
        assert (findings(found), found.ok) == ({"c": [('{"id":1}', "changed", "v")], "p": []}, True)
        assert all(one.in_flight for one in found.tables)
        assert rig.catches_up(until)
