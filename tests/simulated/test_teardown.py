"""`teardown` deletes what is the pipeline's and nothing else, and a renamed pipeline keeps what is its own."""

from contextlib import suppress

import pytest

from lakeflow_cdc import ConfigError, LakeflowError
from lakeflow_cdc.control import captures
from lakeflow_cdc.lake.metadata.tables import STATUS
from lakeflow_cdc.model.errors import JobError
from lakeflow_cdc.telemetry.failpoints import armed
from tests.support.crashes import crash_at
from tests.support.in_memory.kafka import Log
from tests.support.pipelines import started, wait_for


def pipeline_of(rig, name, table, **keys):
    return rig.pipeline(name=name, sources={"main": rig.db.settings | {"include": f"{rig.db.name}.{table}"}}, **keys)


def everything(rig):
    files = {str(file) for file in rig.folder.rglob("*") if file.is_file() and "logs" not in file.parts}
    return set(rig.kafka.logs), {name.table for name in rig.lake.histories}, files


def pipelines_in_status(rig):
    return set(rig.landed(STATUS, database="")["pipeline"].to_pylist())


def test_only_what_is_the_pipelines_is_deleted_and_only_with_yes(rig):
    for table in ("a1", "a2", "b"):
        rig.db.fill(table, 3)
    neighbour = pipeline_of(rig, "shop.eu", "b")  # whose topics begin as ours do
    neighbour.run(once=True)
    rig.kafka.logs["lakeflow-cdc.shop.db.positions"] = published = Log({})
    published.add(b"1", b"{}")
    topics, tables, files = everything(rig)
    (pipeline := pipeline_of(rig, "shop", "a*")).run(once=True)
    pipeline.resnapshot(f"{rig.db.name}.a1")
    pipeline.snapshot()
    rig.kafka.logs["lakeflow-cdc.shop.consumer.audit"] = consumer = Log({})
    consumer.add(b"bookmarks", b"{}")
    rig.target("a2").drop()
    rig.target("a2").occupy()
    (notes := rig.folder / "lake/_cdc/shop/notes.txt").write_text("mine")

    before, listed = everything(rig), pipeline.teardown(tables=True)
    assert (listed.deleted, everything(rig)) == (False, before)
    kinds = [item.kind for item in listed.items]
    assert kinds == ["staging table", "table", "rows", "rows", "topic", "topic", "topic", "state"]
    assert [word in note for word, note in zip(("a2", "shop.eu.main", "notes"), listed.left, strict=True)] == [True] * 3

    assert pipeline.teardown(tables=True, yes=True).items == listed.items
    assert everything(rig) == (topics, tables | {"a2"}, files | {str(notes)})
    assert pipelines_in_status(rig) == {"shop.eu"}
    rig.db.sql("UPDATE b SET v = 4")
    neighbour.run(once=True)
    assert rig.db.differences("b", rig.landed("b")) == []


def test_landed_tables_stay_by_default_and_are_offered_for_adoption(rig):
    rig.db.fill("a", 3)
    rig.pipeline().run(once=True)
    rig.pipeline().teardown(yes=True)
    assert (rig.kafka.logs, list((rig.folder / "lake/_cdc").iterdir()), pipelines_in_status(rig)) == ({}, [], set())
    assert rig.db.differences("a", rig.landed("a")) == []
    assert rig.pipeline().teardown().items == ()
    [stopped] = rig.pipeline().run(once=True).stopped
    assert "`adopt`" in stopped.reason


def test_running_job_is_refused(rig):
    rig.db.fill("a", 3)
    with rig.running() as until:
        assert rig.catches_up(until, "a")
        with pytest.raises(LakeflowError, match=r"is running on .* nothing was deleted"):
            rig.pipeline().teardown(tables=True, yes=True)
        rig.db.sql("UPDATE a SET v = 4")
        assert rig.catches_up(until, "a")


def test_capture_that_cannot_reach_the_state_is_refused(rig, monkeypatch):
    monkeypatch.setattr(captures, "WATCH_SECONDS", 30)
    rig.db.fill("a", 3)
    rig.pipeline().run(once=True)
    writer = rig.topic.positions().checkpoint.writer
    with started(rig.pipeline(state=str(rig.folder / "elsewhere")), "capture"):
        wait_for(lambda: rig.topic.positions().checkpoint.writer != writer)
        with pytest.raises(LakeflowError, match="A capture is writing"):
            rig.pipeline().teardown(yes=True)


@pytest.mark.parametrize("point", ["teardown.deleted", "teardown.state", "lake.committed"])
def test_same_command_finishes_after_a_crash_at_each_step(rig, point):
    rig.db.fill("a", 3)
    rig.db.fill("b", 3)
    rig.pipeline().run(once=True)
    crashes = []

    def crash(**facts):
        if facts not in crashes:
            crashes.append(facts)
            raise JobError("crash")

    while True:
        with armed(point, crash), suppress(JobError):
            rig.pipeline().teardown(tables=True, yes=True)
            break
    assert len(crashes) > 3
    assert everything(rig) == (set(), set(), set())


def test_no_job_starts_until_a_teardown_has_ended(rig):
    rig.db.fill("a", 3)
    rig.pipeline().run(once=True)
    with crash_at("teardown.deleted", call=2):
        rig.pipeline().teardown(tables=True, yes=True)
    with pytest.raises(ConfigError, match="has begun, and has not ended"):
        rig.pipeline().run(once=True)
    rig.pipeline().teardown(tables=True, yes=True)
    rig.pipeline().run(once=True)
    assert rig.differences() == []


def test_rename_needs_no_copy_and_the_wrong_way_says_how(rig):
    rig.db.fill("a", 3)
    rig.pipeline().run(once=True)
    first, topics = rig.copy("a").id, set(rig.kafka.logs)
    [stopped] = rig.pipeline(name="new").run(once=True).stopped
    assert f"add `renamed_from: {rig.db.name}`" in stopped.reason
    rig.pipeline(name="new").teardown(yes=True)
    for name, former in (("new", rig.db.name), ("newer", [rig.db.name, "new"])):
        rig.db.sql("UPDATE a SET v = v + 1")
        assert not rig.pipeline(name=name, renamed_from=former).run(once=True).stopped
        assert (rig.differences(), rig.copy("a").id, pipelines_in_status(rig)) == ([], first, {name})
    assert set(rig.kafka.logs) == topics
    assert [folder.name for folder in (rig.folder / "lake/_cdc").iterdir()] == [rig.db.name]
