"""New copies of tables that have landed, and tables that begin with none."""

from threading import Event

import pytest

from lakeflow_cdc import SourceError
from tests.support.crashes import at, crash_at
from tests.support.scenarios import SharedPipeline, apply, by_target, capture, snapshot
from tests.support.sinks import FORMATS, SINKS

UNLOGGED = "SET binlog_format = STATEMENT; UPDATE t SET v = v + 1"
shared = SharedPipeline(sinks=FORMATS, slow_sinks=SINKS[2:])


@shared.scenario
def test_readers_see_the_old_table_until_one_commit_replaces_it(rig):
    rig.db.fill("t", 15)
    yield
    old, version = rig.landed("t"), rig.target("t").version()
    rig.db.sql("ALTER TABLE t MODIFY v VARCHAR(5), DROP PRIMARY KEY, ADD PRIMARY KEY (v, id)")
    yield capture
    yield apply
    [status] = (yield snapshot).tables
    assert status.state == "recopying"
    assert "ALTER TABLE" in status.reason
    assert status.copies == 2
    yield capture
    with crash_at("lake.replace", when=rig.owns):
        yield apply
    assert rig.target("t").version() == version
    with crash_at("lake.replaced", when=rig.owns):
        yield apply
    assert rig.db.differences("t", rig.landed("t")) == []
    rig.db.sql("UPDATE t SET v = 'new' WHERE id = 1; DELETE FROM t WHERE id = 2")
    assert by_target((yield), "copies") == {"t": 2}
    assert rig.differences() == []
    assert rig.landed("t", version).sort_by("id") == old.sort_by("id")
    assert not rig.target(rig.copy("t").staging.table).exists()
    assert not list(rig.folder.rglob("_cdc_staging*/**/*.parquet"))


def test_a_running_pipeline_asks_first_where_told_to_and_takes_requests(rig):
    rig.db.fill("t", 3)
    rig.db.fill("other", 3)
    rules = [{"match": "*.t", "on_recopy": "stop"}]
    person = rig.pipeline(rules=rules)
    with rig.running(rules=rules) as until:
        assert rig.catches_up(until)
        rig.db.sql("ALTER TABLE t MODIFY v VARCHAR(5)")
        [stopped] = until(lambda: person.status().stopped)
        assert "on_recopy: stop" in stopped.reason
        rig.db.sql("SET sql_log_bin = 0; UPDATE other SET v = 5")
        person.resnapshot(f"{rig.db.name}.other")
        assert rig.catches_up(until, "other")
        assert [table.table for table in person.status().stopped] == [stopped.table]
        person.resume(stopped.table)
        assert rig.catches_up(until)
    assert [table.copies for table in person.status().tables] == [2, 2]


@shared.scenario
def test_table_that_needs_copy_after_copy_is_stopped(rig, monkeypatch):
    monkeypatch.setattr("lakeflow_cdc.model.state.recopy_policy.RECOPIES_A_DAY", 1)
    rig.db.fill("t", 3)
    yield
    for _ in range(2):
        rig.db.sql(UNLOGGED)
        status = yield
    [stopped] = status.stopped
    assert stopped.copies == 2
    assert "times in a day" in stopped.reason


@pytest.mark.slow
def test_other_tables_keep_committing_during_the_copy_of_a_large_new_one(rig):
    rig.db.fill("small", 3)
    rig.db.fill("out_large", 200_000, "id INT PRIMARY KEY, v CHAR(32)", "n, HEX(n)")
    may_end, sources = Event(), {"main": rig.db.settings | {"exclude": "*.out_*"}}
    holding = at("snapshot.read", lambda **_: may_end.wait(), when=lambda chunks, **_: chunks[0] > 0)
    with holding as halfway, rig.running(sources=sources, snapshot={"chunk_rows": 20_000}) as until:
        try:
            assert rig.catches_up(until, "small")
            rig.db.sql("RENAME TABLE out_large TO large")
            until(lambda: halfway)
            for _ in range(2):
                rig.db.sql("UPDATE small SET v = v + 1; UPDATE large SET v = 'new' WHERE id IN (1, 199999)")
                assert rig.catches_up(until, "small")
            assert (rig.status("large").state, rig.status("large").chunks_done) == ("copying", 1)
        finally:
            may_end.set()
        assert rig.catches_up(until)


@pytest.mark.parametrize("start", ["latest", "a position"])
def test_start_copies_nothing_and_follows_from_there(rig, start, caplog):
    db = rig.db
    db.fill("keyed", 3)
    db.fill("unkeyed", 3, "id INT, v INT")
    name, offset, *_ = db.sql("SHOW BINARY LOGS")[-1]
    writes = "UPDATE {0} SET v = 1 WHERE id = {1}; DELETE FROM {0} WHERE id = 3"
    db.sql("; ".join(writes.format(table, 1) for table in db.tables()))
    pipeline = rig.pipeline(
        sources={"main": db.settings | {"start": start if start == "latest" else f"{name}:{offset}"}}
    )
    pipeline.run(once=True)
    db.sql("; ".join(writes.format(table, 2) for table in db.tables()))
    db.fill("later", 2)
    assert [(table.state, table.copies, table.partial) for table in pipeline.run(once=True).tables] == [
        ("live", 0, True),
        ("live", 1, False),
        ("live", 0, True),
    ]
    told = pipeline.sql(f"SELECT target FROM _cdc_status, {db.name}.keyed WHERE reason LIKE '%partial%' AND id = 2")
    assert sorted(told["target"].to_pylist()) == [f"{db.name}.keyed", f"{db.name}.unkeyed"]
    assert [message.partition(":")[0] for message in caplog.messages if "is partial" in message] == [f"{db.name}.keyed"]
    for table in ("keyed", "unkeyed"):
        assert sorted(rig.landed(table)["id"].to_pylist()) == ([2] if start == "latest" else [1, 2])
    assert rig.differences("later") == []


def test_start_that_the_server_lacks_is_refused_with_the_oldest_that_it_has(rig):
    rig.db.fill("t", 1)
    pipeline = rig.pipeline(sources={"main": rig.db.settings | {"start": "2001-01-01"}})
    oldest = rig.db.sql("SHOW BINARY LOGS")[0][0]
    assert [oldest in str(problem) for problem in pipeline.check().problems if problem.is_fatal] == [True]
    with pytest.raises(SourceError, match=oldest):
        pipeline.run(once=True)
