"""What befalls one table in the lake does not take the other tables down."""

import shutil
from pathlib import Path

from tests.support.crashes import at, failing_at, of_table
from tests.support.scenarios import SharedPipeline, run
from tests.support.sinks import FORMATS


def maintain_and_run(pipeline):
    pipeline.maintain()
    return pipeline.run(once=True)


shared = SharedPipeline([run, run, maintain_and_run], sinks=FORMATS)


def lose_data_files(rig, table):
    for file in Path(rig.status(table).location).rglob("*.parquet"):
        file.unlink()


@shared.scenario
def test_table_that_cannot_be_made_waits_until_its_rule_is_repaired(rig):
    rig.db.fill("t", 3)
    key = {"delta": "delta.noSuch", "iceberg": "format-version"}[rig.sink]
    rig.rules = [{"match": "*.t", "table_properties": {key: "none"}}]
    (stopped,) = (yield).stopped
    assert {"delta": key, "iceberg": "none"}[rig.sink] in stopped.reason
    rig.rules = []
    (table,) = (yield).tables
    assert table.copies == 1
    assert rig.differences() == []


@shared.scenario
def test_quiet_table_that_has_lost_a_file_is_copied_again(rig):
    rig.db.fill("t", 3)
    yield
    lose_data_files(rig, "t")
    (table,) = (yield).tables
    assert table.copies == 2
    assert "changed or damaged" in rig.copy("t").recopy_history.reason
    assert rig.differences() == []


@shared.scenario
def test_table_that_loses_a_file_under_its_merge_is_copied_again(rig):
    rig.db.fill("losing", 3)
    yield
    rig.db.sql("UPDATE losing SET v = 1")

    def is_its_merge(kind, **facts):
        return kind == "merge" and of_table("losing")(**facts)

    with at("apply.write", lambda **_: lose_data_files(rig, "losing"), is_its_merge):
        (table,) = (yield).tables
    assert table.copies == 2
    assert rig.differences() == []


@shared.scenario
def test_table_with_history_that_has_lost_a_file_waits_for_a_person(rig):
    rig.db.fill("t", 3)
    rig.rules = [{"match": "*.t", "mode": "append"}]
    yield
    lose_data_files(rig, "t")
    (stopped,) = (yield).stopped
    assert "is missing. Restore it" in stopped.reason
    rig.exclude = ["*.t"]


@shared.scenario
def test_merge_is_repeated_after_a_conflict(rig):
    rig.db.fill("raced", 3)
    yield
    rig.db.sql("UPDATE raced SET v = 1")
    conflict = RuntimeError("[DELTA_CONCURRENT_APPEND] Files were added")
    with failing_at("apply.write", conflict, of_table("raced"), times=1):
        yield
    assert rig.differences() == []


@shared.scenario
def test_unknown_error_stops_only_its_table_until_it_has_passed(rig):
    for table in ("faulty", "sound"):
        rig.db.fill(table, 3)
    yield
    rig.db.sql("UPDATE faulty SET v = 1; UPDATE sound SET v = 1")
    with failing_at("apply.written", OSError("the disk is away"), of_table("faulty")):
        (stopped,) = (yield).stopped
    assert stopped.table.endswith(".faulty")
    assert "the disk is away" in stopped.reason
    assert rig.differences("sound") == []
    rig.db.sql("UPDATE faulty SET v = 2")
    assert [table.copies for table in (yield).tables] == [1, 1]
    assert rig.differences() == []


@shared.scenario
def test_table_that_is_gone_from_both_sides_is_forgotten(rig):
    rig.db.fill("t", 3)
    rig.db.sql("CREATE TABLE refused (_cdc_id INT)")
    assert len((yield).stopped) == 1
    rig.db.sql("DROP TABLE refused, t")
    (dropped,) = (yield).dropped
    shutil.rmtree(dropped.location)
    status = yield
    assert status.tables == ()
    assert status.dropped == ()


@shared.scenario
def test_edited_target_is_copied_again_and_a_maintained_one_is_not(rig):
    for table in ("edited", "maintained"):
        rig.db.fill(table, 3)
    yield
    rig.db.sql("UPDATE maintained SET v = 1 WHERE id = 1")
    yield
    rig.target("edited").update({"v": "7"}, "id = 2")
    assert [table.copies for table in (yield).tables] == [2, 1]
    assert rig.differences() == []
