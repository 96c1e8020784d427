"""`remove`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from lakeflow_cdc import ConfigError, LakeflowError
from lakeflow_cdc.cli.removal import removal
from lakeflow_cdc.lake.metadata.tables import STATUS
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.ops.remove import job as removing
from lakeflow_cdc.snapshot import job as snapshot_job
from tests.simulated.test_comparing_copy import load
from tests.support.crashes import at, crash_at, failing_at, of_table
from tests.support.pipelines import wait_for


def without(rig, *tables):
    """Take the tables out of the pipeline file."""
    rig.usual["sources"] = {"main": rig.db.settings | {"exclude": [f"{rig.db.name}.{table}" for table in tables]}}
    return rig.pipeline()


def summary(result):
    return [(table.table.partition(".")[2], table.state, table.deletes) for table in result.tables]


def known(rig):
    """The targets that the state, `_cdc_status` and the cuts each name."""
    recorded = (route.target for route in (*rig.control.copies.read(), *rig.control.applied.read()))
    shown = rig.landed(STATUS, database="")["target"].to_pylist()
    cut = {row["target"] for row in rig.cuts()} - {"*"}
    return [sorted({str(name).partition(".")[2] for name in names}) for names in (recorded, shown, cut)]


@pytest.fixture
def shards(rig):
    for table in ("t_1", "t_2"):
        rig.db.fill(table, 2)
    rig.rules = [{"match": f"{rig.db.name}.t_*", "target": f"{rig.db.name}.every"}]
    rig.pipeline().run(once=True)
    return lambda: [(source.rpartition(".")[2], v) for source, v in rig.rows("every", "_cdc_source", "v")]


def test_table_that_left_the_file_is_listed_then_deleted_and_a_live_one_is_refused(rig):
    db = rig.db
    db.fill("t", 3)
    db.fill("old", 3)
    rig.pipeline().run(once=True)
    with pytest.raises(ConfigError, match=r"old is live, so it is not removed\. Take it out of the pipeline file"):
        rig.pipeline().remove(f"{db.name}.old", yes=True)
    with pytest.raises(ConfigError, match="has no table"):
        rig.pipeline().remove(f"{db.name}.absent", yes=True)
    pipeline = without(rig, "old")
    listed = pipeline.remove(f"{db.name}.*")
    assert (summary(listed), listed.deleted) == ([("old", "unfollowed", "table")], False)
    assert "add --yes" in removal(listed)
    assert rig.target("old").exists()
    with crash_at("remove.deleted"):
        pipeline.remove(f"{db.name}.old", yes=True)
    assert summary(pipeline.remove(f"{db.name}.old", yes=True)) == [("old", "unfollowed", "nothing")]
    assert not rig.target("old").exists()
    assert (known(rig), rig.control.open_requests.waiting()) == ([["t"]] * 3, [])
    del rig.usual["sources"]
    assert [table.copies for table in rig.pipeline().run(once=True).tables] == [1, 1]
    assert rig.differences() == []


def test_dropped_table_is_removed_beside_a_run_and_data_of_another_owner_stays(rig):
    db = rig.db
    for table in ("t", "gone", "taken"):
        db.fill(table, 3)
    rig.pipeline().run(once=True)
    db.sql("DROP TABLE gone, taken")
    rig.pipeline().run(once=True)
    rig.target("taken").drop()
    rig.target("taken").occupy()
    with rig.running() as until:
        db.sql("UPDATE t SET v = 1")
        assert rig.catches_up(until)
        with pytest.raises(ConfigError, match=r"is live in the running apply.*`reload`"):
            without(rig, "t").remove(f"{db.name}.t", yes=True)
        del rig.usual["sources"]
        removed = rig.pipeline().remove(f"{db.name}.gone", f"{db.name}.taken", yes=True)
        assert summary(removed) == [("gone", "dropped", "table"), ("taken", "dropped", "nothing")]
        db.sql("UPDATE t SET v = 2")
        assert rig.catches_up(until)
    assert [rig.target(table).exists() for table in ("gone", "taken")] == [False, True]
    assert known(rig) == [["t"]] * 3


def test_shard_loses_only_its_rows_and_the_last_one_takes_the_table_with_it(rig, shards):
    db, pipeline = rig.db, without(rig, "t_2")
    pipeline.run(once=True)
    assert summary(pipeline.remove(f"{db.name}.every", yes=True)) == [("t_2", "unfollowed", "rows")]
    assert rig.landed(STATUS, database="").select(["state", "reason"]).to_pylist() == [
        {"state": "live", "reason": None}
    ]
    assert max(rig.cuts(), key=lambda row: row["cut"])["version"] == rig.target("every").version()
    db.sql("UPDATE t_1 SET v = 7")
    assert [(table.state, table.copies) for table in pipeline.run(once=True).tables] == [("live", 1)]
    assert shards() == [("t_1", 7)] * 2
    assert summary(without(rig, "t_*").remove(f"{db.name}.t_1", yes=True)) == [("t_1", "unfollowed", "table")]
    assert (rig.target("every").exists(), known(rig)) == (False, [[]] * 3)


def test_shard_that_returns_after_a_crash_is_never_live_without_its_rows(rig, shards):
    before = shards()
    with crash_at("remove.deleted"):
        without(rig, "t_2").remove(f"{rig.db.name}.t_2", yes=True)
    del rig.usual["sources"]
    assert (len(shards()), rig.status("t_2").state) == (2, "recopying")
    assert {table.state for table in rig.pipeline().run(once=True).tables} == {"live"}
    assert shards() == before


def test_stopped_table_loses_its_staging_table_and_begins_again(rig, monkeypatch):
    db, pipeline = rig.db, rig.pipeline()
    db.fill("t", 3)
    pipeline.run(once=True)
    pipeline.resnapshot(f"{db.name}.t")
    with failing_at("apply.write", TableError("It cannot be swapped."), of_table("t")):
        assert pipeline.run(once=True).stopped
    staging = rig.lake.table(rig.copy("t").staging)
    monkeypatch.setattr(removing, "SNAPSHOT_LOCK_SECONDS", 0)
    with rig.control.locks.named("snapshot"), pytest.raises(LakeflowError, match="nothing was removed"):
        pipeline.remove(f"{db.name}.t", yes=True)
    assert staging.exists()
    removed = pipeline.remove(f"{db.name}.t", yes=True)
    assert (summary(removed), removed.tables[0].staging) == ([("t", "stopped", "table")], staging.display_name)
    assert "still in the pipeline file" in removal(removed)
    assert (staging.exists(), rig.target("t").exists()) == (False, False)
    assert [(table.state, table.copies) for table in pipeline.run(once=True).tables] == [("live", 1)]
    assert rig.differences() == []


def test_long_copy_of_another_table_gives_way_between_two_waves(rig, monkeypatch):
    db, copied_at_removal = rig.db, []
    db.fill("old", 3)
    rig.pipeline().run(once=True)
    db.fill("large", 400)
    rig.usual["snapshot"] = {"chunk_rows": 10, "parallelism": 1}
    monkeypatch.setattr(snapshot_job, "CHECK_SECONDS", 0)
    pipeline, removals = without(rig, "old"), []

    def ask(**_):
        removals.append(pool.submit(rig.pipeline().remove, f"{db.name}.old", yes=True))
        wait_for(rig.control.snapshot_turns.is_wanted, 60)

    with (
        ThreadPoolExecutor(1) as pool,
        at("snapshot.recorded", ask, lambda **_: not removals),
        at("remove.deleted", lambda **_: copied_at_removal.append(rig.copy("large").rows)),
    ):
        pipeline.snapshot()
        assert summary(removals[0].result()) == [("old", "unfollowed", "table")]
    assert 0 < copied_at_removal[0] < rig.copy("large").rows == 400
    assert [table.copies for table in pipeline.run(once=True).tables] == [1]
    assert (rig.differences("large"), known(rig)) == ([], [["large"]] * 3)


def test_table_whose_adoption_has_not_ended_keeps_the_other_tools_rows(rig):
    rig.db.fill("t", 25)
    version = load(rig)
    with crash_at("snapshot.recorded"):
        rig.pipeline().snapshot()
    assert summary(without(rig, "t").remove(f"{rig.db.name}.t", yes=True)) == [("t", "unfollowed", "nothing")]
    assert rig.target("t").version() == version
