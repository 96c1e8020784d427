"""MySQL goes away and comes back, and a part of the state is lost."""

import shutil

from lakeflow_cdc.sources.mysql.binlog import dump
from lakeflow_cdc.telemetry import outages
from tests.support.proxies import Proxy


def test_run_outlasts_a_mysql_that_refuses_and_one_that_hangs(rig, caplog, monkeypatch):
    monkeypatch.setattr(dump, "SILENCE_SECONDS", 2)
    monkeypatch.setattr(outages, "MAX_PAUSE_SECONDS", 0.1)
    rig.db.fill("t", 3)
    with (
        Proxy(rig.db.server.port) as proxy,
        rig.running(sources={"main": rig.db.settings | {"port": proxy.port}}) as until,
    ):
        assert rig.catches_up(until)
        proxy.refuses = True
        proxy.drop()
        rig.db.sql("UPDATE t SET v = 1")
        until(lambda: proxy.refused >= 6)
        proxy.refuses = False
        assert rig.catches_up(until)
        assert caplog.text.count("Capture failed, and keeps trying") == 1
        proxy.flows.clear()
        rig.db.sql("UPDATE t SET v = 2")
        until(lambda: caplog.text.count("Capture failed, and keeps trying") == 2)
        proxy.flows.set()
        assert rig.catches_up(until)
    assert rig.status("t").copies == 1


def test_lost_record_of_what_was_applied_costs_a_copy_and_neither_a_doubled_row_nor_the_history(rig):
    rig.db.fill("keyless", 1, "v INT", "n")
    rig.db.fill("t", 1)
    pipeline = rig.pipeline(rules=[{"match": f"{rig.db.name}.t", "mode": "append"}])
    pipeline.run(once=True)
    rig.db.sql("INSERT INTO keyless VALUES (2); UPDATE t SET v = 1")
    pipeline.run(once=True)
    shutil.rmtree(rig.folder / "lake" / "_cdc" / rig.db.name / "control" / "apply")
    rig.db.sql("UPDATE t SET v = 2")
    pipeline.snapshot()  # it looks before apply does, and must not take the swap for undone
    assert [table.copies for table in pipeline.run(once=True).tables] == [2, 2]
    assert rig.differences("keyless") == []
    assert rig.rows("t", "v") == [(0,), (1,), (2,)]
