"""What one round of apply costs for many tables, and what one of them can do to the others."""

import logging
from collections import Counter
from threading import Event

import pytest
from pyspark.errors import PythonException

from lakeflow_cdc.apply import batch
from lakeflow_cdc.apply.maintenance import inspection
from lakeflow_cdc.apply.merge import placement, slow_tables
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control.locking.fence import Fence
from lakeflow_cdc.control.locking.lease import Lease
from lakeflow_cdc.lake.files.edits import NeedsSparkError
from lakeflow_cdc.lake.metadata.tables import STATUS
from lakeflow_cdc.model.errors import JobError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.state import failures
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.publish import job as publish_job
from lakeflow_cdc.storage.disk import DiskStore
from lakeflow_cdc.telemetry.failpoints import armed
from tests.support.crashes import at, crash_at, failing_at, of_table

TABLES = [f"t{number}" for number in range(8)]


@pytest.fixture(autouse=True)
def no_table_is_slow(monkeypatch):
    """However busy the machine is."""
    monkeypatch.setattr(slow_tables, "SLOW_SECONDS", 1000)
    monkeypatch.setattr(placement, "OUTLIER_SECONDS", 1000)
    monkeypatch.setattr(failures, "RETRY_SECONDS", (0, 0))


@pytest.fixture
def live(rig):
    for table in TABLES:
        rig.db.fill(table, 2)
    rig.pipeline().run(once=True)
    return rig


def change(rig, tables=TABLES, value=1):
    rig.db.sql("; ".join(f"UPDATE {table} SET v = {value}" for table in tables))
    rig.pipeline().capture(once=True)


def cost_of_a_change(rig, tables, value):
    """How often apply reads Kafka, and how often it starts Python tasks."""
    change(rig, tables, value)
    rig.spark.kafka_reads = rig.spark.python_stages = 0
    rig.pipeline().apply(once=True)
    assert not rig.spark.persisted
    return rig.spark.kafka_reads, rig.spark.python_stages


@pytest.mark.parametrize("task_seconds", [1000, 0.001], ids=["one task", "several tasks"])
def test_many_tables_take_as_many_reads_and_jobs_as_one(live, monkeypatch, task_seconds):
    monkeypatch.setattr(placement, "TASK_SECONDS", task_seconds)
    assert cost_of_a_change(live, TABLES[:1], 1) == (2, 1)  # the headers, and then the values
    assert cost_of_a_change(live, TABLES, 2) == (2, 1)
    assert live.differences() == []


def test_steps_that_the_fast_path_turns_down_share_one_read_and_say_why(live, caplog):
    live.lake.is_plain = False
    with caplog.at_level(logging.INFO, "lakeflow_cdc"):
        assert cost_of_a_change(live, TABLES[:1], 1)[0] == 2
    assert f"{live.db.name}.t0 takes Spark's MERGE. It is not plain." in caplog.messages
    assert cost_of_a_change(live, TABLES, 2)[0] == 2
    assert live.differences() == []


def test_each_path_reads_kafka_once_and_a_message_serves_several_targets(rig, monkeypatch):
    monkeypatch.setattr(placement, "TASK_SECONDS", 0.001)
    modes = {"a": "mirror", "b": "mirror", "c": "soft_delete", "d": "append"}
    targets = [{"target": f"{rig.db.name}.{name}_{{table}}", "mode": mode} for name, mode in modes.items()]
    rig.rules = [{"match": "*.t*", "target": targets}]
    for table in TABLES[:3]:
        rig.db.fill(table, 2)
    rig.pipeline().run(once=True)
    assert cost_of_a_change(rig, TABLES[:3], 5)[0] == 3
    for table in TABLES[:3]:
        assert [rig.rows(f"{name}_{table}", "v").count((5,)) for name in modes] == [2] * 4


def test_round_writes_as_many_files_to_the_state_for_many_tables_as_for_one(rig, monkeypatch):
    monkeypatch.setattr(PipelineConfig, "state_is_on_a_disk", False)
    monkeypatch.setattr(PipelineConfig, "local_folder", rig.folder / "machine")
    for method in ("try_to_take", "release", "require"):
        monkeypatch.setattr(Lease, method, lambda _: True)
    monkeypatch.setattr("lakeflow_cdc.lake.signatures.Signatures.unsign", lambda *_: None)
    for table in TABLES:
        rig.db.fill(table, 2)
    rig.pipeline().run(once=True)
    written, create = Counter(), DiskStore.create_file

    def counted(folder, name):
        written[folder.location.partition(f"/{rig.db.name}/")[2]] += 1
        return create(folder, name)

    def files_for(tables, value):
        change(rig, tables, value)
        written.clear()
        rig.pipeline().apply(once=True)
        return Counter(written), sorted(path.name for path in (rig.folder / "machine" / "locks").iterdir())

    monkeypatch.setattr(DiskStore, "create_file", counted)
    assert files_for(TABLES[:1], 1) == files_for(TABLES, 2)
    assert written["tenure"] == 1
    assert rig.differences() == []


def test_error_in_a_task_is_only_its_tables(live):
    change(live)
    live.spark.python_stages = 0
    with failing_at("apply.task", ValueError("no such value"), of_table("t3")):
        (stopped,) = live.pipeline().apply(once=True).stopped
    assert (stopped.table, "ValueError: no such value." in stopped.reason) == (f"{live.db.name}.t3", True)
    assert live.spark.python_stages == failures.MAX_ERRORS
    assert live.differences(*set(TABLES) - {"t3"}) == []


def test_task_that_turns_its_step_down_leaves_it_to_spark(live):
    change(live)
    with failing_at("apply.task", NeedsSparkError("A changed key holds NULL."), of_table("t1", "t2")) as tasks:
        live.spark.kafka_reads = 0
        live.pipeline().apply(once=True)
    assert (len(tasks), live.spark.kafka_reads, live.differences()) == (2, 3, [])


def test_table_that_kills_the_shared_job_is_found_and_stops_no_other(live):
    change(live)
    name = TableName(live.db.name, "t5")
    offsets = {
        record.offset
        for record, header in zip(live.kafka.log(live.topic.name).committed(), live.headers(), strict=True)
        if header.kind == "rows" and header.table == name
    }
    death = PythonException("org.apache.spark.SparkException: Python worker exited unexpectedly (crashed)")
    with failing_at("spark.stage", death, lambda rows: bool(offsets & set(rows.values("offset")))):
        (stopped,) = live.pipeline().apply(once=True).stopped
    assert (stopped.table, "Give Spark more memory" in stopped.reason) == (str(name), True)
    assert live.differences(*set(TABLES) - {"t5"}) == []


def test_commit_that_loses_a_race_is_made_again_alone(live):
    change(live)
    before = {table: len(live.versions(table)) for table in TABLES}
    with at("apply.merged", lambda **_: live.target("t2").set_properties({"another": "writer"})):
        live.pipeline().apply(once=True)
    assert {len(live.versions(table)) - before[table] for table in TABLES} == {1}
    assert live.differences() == []


def test_death_between_the_commits_of_a_round_takes_no_row_back(live):
    change(live)
    with failing_at("lake.commit", JobError("crash"), of_table(*TABLES[4:])), crash_at("apply.record"):
        live.pipeline().apply(once=True)
    assert [live.rows(table, "v")[0] for table in TABLES] == [(1,)] * 4 + [(0,)] * 4
    change(live, value=2)
    with crash_at("apply.merged"):
        live.pipeline().apply(once=True)
    live.pipeline().apply(once=True)
    for table in TABLES:
        values = [live.landed(table, version)["v"][0].as_py() for version in live.versions(table)]
        assert (values == sorted(values), set(values)) == (True, {0, 1, 2})
    assert {table.copies for table in live.pipeline().status().tables} == {1}


def test_apply_that_is_replaced_during_the_shared_job_commits_nothing(live):
    change(live)

    def take_over(**_):
        tokens = live.control.apply_tokens
        tokens.delete_files(tokens.names())

    with at("apply.merged", take_over), pytest.raises(Exception, match="taken over"):
        live.pipeline().apply(once=True)
    assert {live.rows(table, "v")[0] for table in TABLES} == {(0,)}
    assert not live.control.requests.read().recopies


@pytest.mark.parametrize("point", ["apply.write", "apply.task", "lake.commit"])
def test_table_that_hangs_delays_no_other(live, monkeypatch, point):
    monkeypatch.setattr(slow_tables, "SLOW_SECONDS", 0.1)
    monkeypatch.setattr(batch, "LEAVE_AFTER_SECONDS", 1000)  # so it is left as a straggler
    monkeypatch.setattr("lakeflow_cdc.apply.schedule.scheduler.STRAGGLING_SECONDS", 0)
    may_end = Event()
    change(live)
    with at(point, lambda **_: may_end.wait(), of_table("t0")), live.running(apply={"interval": "10ms"}) as until:
        try:
            for value in (2, 3):
                live.db.sql(f"UPDATE t0 SET v = {value}; UPDATE t1 SET v = {value}")
                assert live.catches_up(until, *TABLES[1:])
            assert live.rows("t0", "v") == [(0,), (0,)]
        finally:
            may_end.set()
        assert live.catches_up(until)


def test_table_whose_lock_is_held_delays_no_other(live):
    change(live)
    lock = live.control.locks.table(TableName(live.db.name, "t0"))
    lock.acquire()
    order = []

    def written(table, **_):
        order.append(table.target.table)
        if len(order) == len(TABLES) - 1:
            lock.release()

    with armed("apply.written", written):
        live.pipeline().apply(once=True)
    assert (order[-1], live.differences()) == ("t0", [])


def test_apply_that_is_replaced_while_it_commits_has_what_it_wrote_copied_again(live):
    change(live, TABLES[:1])
    tokens = live.control.apply_tokens
    with (
        at("lake.commit", lambda **_: tokens.delete_files(tokens.names()), of_table("t0")),
        pytest.raises(Exception, match="taken over"),
    ):
        live.pipeline().apply(once=True)
    assert live.control.requests.read().recopies == {live.copy("t0").id}


def test_table_stays_locked_until_its_commit_is_known_not_to_be_late(live, monkeypatch):
    """A job that is ending waits for the locks, and its successor would make a commit in time look late."""
    free, require_unreplaced = [], Fence.require_unreplaced

    def look(fence, tables):
        for lock in map(live.control.locks.table, tables):
            free.append(lock.acquire(blocking=False))
            lock.release()
        require_unreplaced(fence, tables)

    change(live)
    monkeypatch.setattr(Fence, "require_unreplaced", look)
    live.pipeline().apply(once=True)
    assert free == [False] * len(TABLES)


def test_idle_tables_are_not_planned_and_yet_keep_up_until_a_fault_touches_one(live):
    planned = []
    with (
        armed("apply.plan", lambda table: planned.append(table.target.table)),
        live.running(apply={"interval": "10ms"}) as until,
    ):
        for value in (1, 2):
            planned.clear()
            live.db.sql(f"UPDATE t0 SET v = {value}")
            assert live.catches_up(until)
        assert set(planned) == {"t0"}
        live.db.sql("SET SESSION binlog_format = STATEMENT; UPDATE t1 SET v = 3; SET SESSION binlog_format = ROW")
        until(lambda: live.status("t1").copies == 2)
        assert live.catches_up(until)
        assert set(planned) == {"t0", "t1"}


def test_status_of_many_targets_is_written_less_often_unless_a_state_changes(live, monkeypatch):
    monkeypatch.setattr(publish_job, "ROWS_PER_CALL", 3)
    publisher, table = publish_job.PublishJob(load(live.settings()), lambda: live.spark), live.target(STATUS, "")

    def is_written():
        version = table.version()
        publisher.write_status()
        return table.version() != version

    assert [is_written() for _ in range(5)] == [True, False, False, True, False]
    live.pipeline().resnapshot(f"{live.db.name}.t0")
    assert is_written()


def test_look_for_damage_takes_a_few_tables_after_each_batch_and_reaches_all(live, monkeypatch):
    monkeypatch.setattr(inspection, "CHECK_SECONDS", 0)
    monkeypatch.setattr(inspection, "RECHECK_SECONDS", 0)
    monkeypatch.setattr(inspection, "TARGETS_PER_CHECK", 5)
    looks = [[]]  # when the job starts, and then after each batch
    with (
        armed("apply.batch", lambda: looks.append([])),
        armed("apply.look", lambda table: looks[-1].append(table.table)),
        live.running(apply={"interval": "10ms"}) as until,
    ):
        until(lambda: sum(map(len, looks)) >= 2 * len(TABLES))
    assert [sorted(tables) for tables in looks if tables][:3] == [TABLES, TABLES[:5], TABLES[5:]]
