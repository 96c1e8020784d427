"""An error or a death in one table's copy costs only that table."""

from contextlib import ExitStack

import pytest

from lakeflow_cdc.model.errors import DeniedError, SourceError, TransientError
from lakeflow_cdc.model.state import failures
from lakeflow_cdc.snapshot.read.wave import Wave
from tests.support.crashes import at, crash_at, failing_at, of_table
from tests.support.faults import NewError, short_pauses, warnings_about  # noqa: F401

pytestmark = pytest.mark.usefixtures("short_pauses")
STAGES = ["begin", "create", "created", "recover", "plan", "read", "task", "written", "commit"]
both_writers = pytest.mark.parametrize("is_plain", [True, False], ids=["files", "Spark's writer"])


@pytest.fixture
def two(rig):
    rig.db.fill("a", 25)
    rig.db.fill("b", 25)
    return rig


def chunks_read(reached):
    return sorted(number for facts in reached for number in facts["chunks"])


@both_writers
def test_unknown_error_at_each_stage_stops_only_its_table_until_it_passes(rig, caplog, is_plain):
    rig.lake.is_plain = is_plain
    faulty = {f"at_{stage}": stage for stage in STAGES if is_plain or stage != "written"}
    for table in ("a", *faulty, "z"):
        rig.db.fill(table, 15)
    with ExitStack() as stack:
        tries = {
            table: stack.enter_context(failing_at(f"snapshot.{stage}", NewError(f"in {stage}"), of_table(table)))
            for table, stage in faulty.items()
        }
        rig.pipeline().snapshot()
        assert all(len(reached) >= failures.MAX_ERRORS for reached in tries.values())
        rig.db.sql("UPDATE a SET v = 1; UPDATE z SET v = 1")
        stopped = {table.table.partition(".")[2]: table.reason for table in rig.pipeline().run(once=True).stopped}
    assert rig.differences("a", "z") == []
    assert stopped.keys() == faulty.keys()
    for table, stage in faulty.items():
        assert f"in {stage}" in stopped[table]
        assert "Remove that cause" in stopped[table]

    rig.pipeline().run(once=True)
    assert rig.differences() == []
    for table, stage in faulty.items():
        [warning] = warnings_about(caplog, rig, table)
        assert f"in {stage}" in warning


@both_writers
def test_error_that_passes_at_the_second_try_stops_nothing(rig, caplog, is_plain):
    rig.lake.is_plain = is_plain
    with ExitStack() as stack:
        for stage in (name for name in STAGES if is_plain or name != "written"):
            rig.db.fill(f"at_{stage}", 15)
            stack.enter_context(failing_at(f"snapshot.{stage}", NewError(), of_table(f"at_{stage}"), times=1))
        status = rig.pipeline().run(once=True)
    assert rig.differences() == []
    assert {table.copies for table in status.tables} == {1}
    assert [record.getMessage() for record in caplog.records if record.levelname == "WARNING"] == []


@both_writers
def test_commit_whose_outcome_is_unknown_is_recovered_and_not_repeated(two, is_plain):
    two.lake.is_plain = is_plain
    with (
        failing_at("snapshot.committed", DeniedError("No answer came."), of_table("a"), times=1),
        at("snapshot.read", lambda **_: None, of_table("a")) as read,
    ):
        two.pipeline().run(once=True)
    assert two.differences() == []
    assert chunks_read(read) == [0, 1, 2]
    assert two.status("a").copies == 1


def test_chunks_before_a_failed_one_are_kept_and_those_after_it_are_not_read(two):
    def second_chunk(chunk, **facts):
        return chunk == 1 and of_table("a")(**facts)

    with (
        at("snapshot.task", lambda **_: None, of_table("a")) as begun,
        failing_at("snapshot.task", NewError(), second_chunk),
    ):
        two.pipeline(snapshot={"chunk_rows": 10, "parallelism": 4}).snapshot()
    assert [facts["chunk"] for facts in begun] == [0] + [1] * failures.MAX_ERRORS
    assert two.status("a").chunks_done == 1


def test_task_that_dies_has_the_tables_of_its_wave_tried_one_by_one(two, monkeypatch):
    write_files = Wave.write_files

    def dying(wave, *arguments):
        if any(task.route.target.table == "a" for task in wave.tasks):
            raise NewError("Python worker exited unexpectedly (crashed)")
        return write_files(wave, *arguments)

    monkeypatch.setattr(Wave, "write_files", dying)
    [stopped] = two.pipeline(snapshot={"parallelism": 2}).run(once=True).stopped
    assert stopped.table == f"{two.db.name}.a"
    assert "Give Spark more memory" in stopped.reason
    assert two.differences("b") == []


def test_wave_that_kills_the_job_is_tried_alone_and_then_left_out(two, caplog):
    pipeline, waves = two.pipeline(snapshot={"parallelism": 2}), []
    for _ in range(failures.MAX_DEATHS):
        with at("snapshot.read", lambda **_: None) as read, crash_at("snapshot.commit", when=of_table("a")):
            pipeline.snapshot()
        waves.append([facts["table"].target.table for facts in read])
    assert waves[:2] == [["a", "b"]] * 2
    assert waves[-1] == ["a"]
    [stopped] = pipeline.run(once=True).stopped
    assert stopped.table == f"{two.db.name}.a"
    assert "The job died" in stopped.reason
    assert two.differences("b") == []
    assert len(warnings_about(caplog, two, "a")) == 1
    assert warnings_about(caplog, two, "b") == []

    pipeline.resume(f"{two.db.name}.a")
    pipeline.run(once=True)
    assert two.differences() == []


def test_table_whose_beginning_kills_the_job_is_left_out(two):
    for _ in range(failures.MAX_DEATHS):
        with crash_at("snapshot.begin", when=of_table("a")):
            two.pipeline().snapshot()
    [stopped] = two.pipeline().run(once=True).stopped
    assert stopped.table == f"{two.db.name}.a"
    assert "The job died" in stopped.reason
    assert two.differences("b") == []


def test_kills_between_which_the_copy_gets_further_stop_nothing(rig):
    rig.db.fill("t", 10 * (failures.MAX_DEATHS + 2))
    pipeline = rig.pipeline(snapshot={"chunk_rows": 2, "parallelism": 1})
    for _ in range(failures.MAX_DEATHS + 1):
        with crash_at("snapshot.read", call=2):
            pipeline.snapshot()
    assert pipeline.run(once=True).stopped == ()
    assert rig.differences() == []


@both_writers
def test_error_of_a_source_that_serves_other_tables_is_the_tables(two, is_plain):
    two.lake.is_plain = is_plain
    with failing_at("snapshot.task", SourceError("Index is corrupted (error 1712)."), of_table("a")):
        [stopped] = two.pipeline().run(once=True).stopped
    assert "Index is corrupted" in stopped.reason
    assert two.differences("b") == []


def test_outage_is_no_tables_fault(two, monkeypatch, caplog):
    monkeypatch.setattr(failures, "MAX_ERRORS", 1)
    with failing_at("snapshot.commit", TransientError("The state is away."), times=1):
        two.pipeline().run(once=True)
    assert two.differences() == []
    assert "is stopped" not in caplog.text


def test_select_that_is_denied_during_a_copy_is_tried_again_with_no_resume(two, monkeypatch):
    monkeypatch.setattr(failures, "STOPPED_RETRY_SECONDS", (0.05, 0.05))
    db, user = two.db, f"'{two.db.name}'@'%'"
    db.sql(
        f"CREATE USER {user} IDENTIFIED BY 'Secret-1'; GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {user}; "
        f"GRANT SELECT ON a TO {user}; GRANT SELECT ON b TO {user}"
    )
    two.usual = {"sources": {"main": db.settings | {"user": db.name, "password": "Secret-1"}}}
    revoking = [f"REVOKE SELECT ON a FROM {user}"]
    with (
        at("snapshot.read", lambda **_: revoking and db.sql(revoking.pop()), of_table("a")),
        two.running() as until,
    ):
        until(lambda: two.has_reached(db.position(), "b") and two.status("a").state == "stopped")
        assert "SELECT" in two.status("a").reason
        db.sql(f"GRANT SELECT ON a TO {user}")
        assert two.catches_up(until)


def test_table_that_cannot_be_dropped_stops_no_other(two, caplog):
    two.rules = [{"match": "*", "on_drop": "drop"}]
    two.pipeline().run(once=True)
    two.db.sql("DROP TABLE a")
    two.db.fill("c", 3)
    with failing_at("snapshot.depart", NewError("no way"), of_table("a")):
        [stopped] = two.pipeline().run(once=True).stopped
        two.pipeline().snapshot()
    assert "no way" in stopped.reason
    assert two.differences() == []
    assert len(warnings_about(caplog, two, "a")) == 1
    assert two.pipeline().run(once=True).stopped == ()
    assert not two.target("a").exists()


def test_each_new_copy_and_each_stop_is_one_warning(rig, caplog):
    db = rig.db
    causes = {
        "asked": "was asked for",
        "ruled": "rules have changed",
        "removed": "was removed",
        "remade": "taken its name",
        "altered": "needs a new copy",
        "held": "on_recopy: stop",
        "refused": "starts with _cdc",
    }
    for table in causes.keys() - {"refused"}:
        db.fill(table, 3)
    db.fill("quiet", 3)
    held = {"match": "*.held", "on_recopy": "stop"}
    rig.pipeline(rules=[held]).run(once=True)
    db.sql("DROP TABLE remade")
    rig.pipeline(rules=[held]).run(once=True)
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []

    hidden = {"columns": {"exclude": "v"}}
    pipeline = rig.pipeline(rules=[held | hidden, {"match": "*.ruled"} | hidden])
    pipeline.resnapshot(f"{db.name}.asked")
    rig.target("removed").drop()
    db.fill("remade", 3)
    db.sql("ALTER TABLE altered MODIFY v YEAR")
    db.sql("CREATE TABLE refused (_cdc_id INT)")
    pipeline.run(once=True)
    for table, cause in causes.items():
        [warning] = warnings_about(caplog, rig, table)
        assert cause in warning
    assert warnings_about(caplog, rig, "quiet") == []
