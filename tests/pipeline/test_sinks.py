"""Catalogs, rules, maintenance, lost tables, and commits whose outcome is unknown."""

import logging
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

from lakeflow_cdc import ConfigError, LakeflowError, Pipeline
from lakeflow_cdc.lake.files import split
from lakeflow_cdc.lake.iceberg.table import IcebergSqlTable
from lakeflow_cdc.lake.locations import normalized_location
from lakeflow_cdc.local.children import free_ports
from lakeflow_cdc.snapshot.read.wave import Wave
from lakeflow_cdc.telemetry.failpoints import armed
from tests.support.crashes import at, failing_at, of_table
from tests.support.other_writer import compact_as_another_writer
from tests.support.pipelines import wait_for
from tests.support.scenarios import SharedPipeline
from tests.support.sinks import FORMATS, SINKS

NEEDS_SPARKS_WRITER = {"write.parquet.bloom-filter-enabled.column.v": True}  # on Iceberg
on_a_path = SharedPipeline(sinks=["iceberg"], slow_sinks=["delta"])
in_a_catalog = SharedPipeline(sinks=["iceberg in a catalog"], snapshot={"chunk_rows": 20})


def folder_of(target):
    return Path(normalized_location(target.stored_files().location))


@on_a_path.scenario
def test_mirror_with_expressions_takes_the_fast_path_unless_only_spark_can_write_a_derived_value(rig, monkeypatch):
    db, through_spark = rig.db, []
    for table in ("few", "many", "none", "far", "garbled", "nan"):
        db.fill(table, 4, "id INT PRIMARY KEY, v INT, b BLOB", "n, n, ''")
    derive = {"day": "date_add(DATE '2024-01-01', v)", "text": "CAST(b AS STRING)", "r": "sqrt(v)"}
    rig.rules = [{"match": "*", "where": "v <> 3", "derive": derive}, {"match": "*.few", "partition_by": "day"}]
    yield
    monkeypatch.setattr(split, "TASK_CHANGE_BYTES", 20_000)
    for table in ("few", "many"):
        db.sql(f"UPDATE {table} SET v = v + 1 WHERE id < 4; UPDATE {table} SET id = 5 WHERE id = 4")
    db.sql("UPDATE many SET b = REPEAT('x', 30000); UPDATE none SET b = 'x' WHERE v = 3")
    db.sql("UPDATE far SET v = 3000000 WHERE id = 1; UPDATE garbled SET b = X'FF' WHERE id = 1")
    db.sql("UPDATE nan SET v = -1 WHERE id = 1")
    with armed("lake.merge", lambda table: through_spark.append(table)):
        assert not (yield).stopped
    assert {re.split("[./]", name)[-1].strip("`") for name in through_spark if db.name in name} == {
        "far",
        "garbled",
        "nan",
    }

    def landed(table, *values, where="TRUE"):
        return sorted(map(tuple, rig.target(table).read().where(where).selectExpr("id", *values).collect()))

    for table in ("few", "many"):
        assert landed(table, "string(day)") == [(1, "2024-01-03"), (3, "2024-01-05"), (5, "2024-01-05")]
    assert landed("nan", where="isnan(r)") == [(1,)]
    assert landed("none", "v") == [(1, 1), (2, 2), (4, 4)]
    assert landed("far", "year(day)", where="id = 1") == [(1, 10237)]
    assert landed("garbled", "hex(text)", where="id = 1") == [(1, "FF")]


@on_a_path.scenario
def test_large_step_is_split_over_tasks_and_is_still_one_commit(rig, monkeypatch):
    db, through_spark = rig.db, []
    tables = ("small", "small_1", "small_2", "large", "large_1", "large_2")
    for table in tables:
        db.fill(table, 3, "id INT PRIMARY KEY, v BLOB", "n, ''")
    rig.rules = [{"match": f"*.{size}_*", "target": f"{db.name}.every_{size}"} for size in ("small", "large")]
    yield
    monkeypatch.setattr(split, "TASK_CHANGE_BYTES", 20_000)
    before = {name: len(rig.versions(name)) for name in ("large", "every_large")}
    for table in tables:
        noise = f"CONCAT({', '.join(['RANDOM_BYTES(1000)'] * (30 if 'large' in table else 1))})"
        db.sql(f"UPDATE {table} SET id = -id, v = {noise} WHERE id = 1")
    with armed("lake.merge", lambda table: through_spark.append(table)), at("apply.split", lambda **_: None) as splits:
        yield
    assert [name for name in through_spark if db.name in name] == []
    assert {facts["table"].table for facts in splits if facts["table"].database == db.name} == set(before)
    assert {len(rig.versions(name)) - count for name, count in before.items()} == {1}
    assert rig.differences("small", "large") == []
    for size in ("small", "large"):
        assert sorted(rig.rows(f"every_{size}", "id", "v")) == sorted(
            db.sql(f"SELECT * FROM {size}_1 UNION ALL SELECT * FROM {size}_2")
        )


@on_a_path.scenario
def test_another_writer_compacts_between_merges_and_just_before_a_commit(rig):
    db, through_spark = rig.db, []

    def compact(**_):
        compact_as_another_writer(rig.spark, rig.sink, rig.target("t"))

    db.fill("t", 30, "id INT PRIMARY KEY, v INT", "n, 0")
    yield
    db.sql("INSERT INTO t VALUES (31, 0)")
    yield
    compact()
    db.sql("INSERT INTO t VALUES (32, 0)")
    yield
    db.sql("BEGIN; UPDATE t SET v = 1 WHERE id % 4 = 0; DELETE FROM t WHERE id % 5 = 0; COMMIT")
    with (
        at("apply.merged", compact, when=lambda tables, **_: rig.owns(tables)),
        armed("lake.merge", lambda table: through_spark.append(table)),
    ):
        yield
    assert not any(map(rig.owns, through_spark))
    assert (rig.differences(), rig.status("t").copies) == ([], 1)


@on_a_path.scenario
def test_rules(rig, caplog):
    db = rig.db
    db.fill("t", 12, "id INT PRIMARY KEY, v INT, day DATE", "n, 0, 20250101 + n MOD 3")
    db.sql("SET sql_mode = ''; UPDATE t SET day = 0 WHERE id = 12")
    partition = "day" if rig.sink == "delta" else "months(day)"
    rules = [{"match": "*", "table_properties": {"team": "it's"}}, {"match": "*.t", "partition_by": partition}]
    rig.rules = rules
    yield
    assert "1 values of column day do not fit its type in the lake" in caplog.text
    db.sql("UPDATE t SET day = '2026-06-01' WHERE id IN (1, 12)")
    yield
    assert rig.differences() == []
    if rig.sink == "delta":
        assert Path(rig.status("t").location, "day=2026-06-01").is_dir()
    else:
        months = rig.spark.sql(f"SELECT partition.day_month FROM {rig.target('t').sql_name}.partitions").collect()
        assert ((2026 - 1970) * 12 + 5,) in map(tuple, months)
    assert rig.target("t").properties()["team"] == "it's"
    for rig.rules, cause in (
        ([*rules, {"match": "*.none"}], "no included table matches"),
        (rules[:1], "not the one that it was copied with"),
    ):
        (problem,) = rig.pipeline().check().problems
        assert cause in problem.cause
    rig.rules = rules


@in_a_catalog.scenario
def test_pipeline_in_an_iceberg_catalog(rig):
    db = rig.db
    db.fill("T", 25)
    yield
    db.sql("UPDATE T SET id = -id WHERE id < 3; DELETE FROM T WHERE id = 20")
    (status,) = (yield).tables
    assert status.location is None
    assert rig.differences() == []
    assert rig.pipeline().sql(f"SELECT COUNT(*) AS n FROM {db.name}.T").to_pylist() == [{"n": 24}]
    yield  # by when the other scenarios have mended their tables
    rig.pipeline().maintain()
    assert rig.pipeline().check().ok
    assert db.differences("T", rig.landed_without_spark("T")) == []
    assert rig.status("T").files == 1
    assert rig.status("T").version == rig.versions("T")[-1]


@in_a_catalog.scenario
def test_mirror_whose_folder_is_deleted_is_copied_again(rig):
    rig.db.fill("t", 3)
    yield
    shutil.rmtree(folder_of(rig.target("t")))
    assert [problem for problem in rig.pipeline().check().problems if rig.db.name in problem.cause] == []
    (status,) = (yield).tables
    assert status.copies == 2
    assert rig.differences() == []


@in_a_catalog.scenario
def test_history_whose_folder_is_deleted_waits_for_resume(rig):
    rig.db.fill("t", 3)
    rig.rules = [{"match": "*.t", "mode": "history"}]
    yield
    shutil.rmtree(folder_of(rig.target("t")))
    (stopped,) = (yield).stopped
    assert "a past that no copy can bring back" in stopped.reason
    rig.pipeline().resume(f"{rig.db.name}.t")
    yield
    assert rig.differences() == []


@on_a_path.scenario
def test_merged_mirror_that_has_lost_a_file_gets_all_its_tables_again(rig):
    for table in ("s_1", "s_2"):
        rig.db.fill(table, 2)
    rig.rules = [{"match": "*.s_*", "target": f"{rig.db.name}.every"}]
    yield
    min(Path(rig.target("every").location).rglob("[!.]*.parquet")).unlink()
    status = yield
    assert [table.state for table in status.tables] == ["live", "live"]
    assert rig.rows("every", "id") == [(1,), (1,), (2,), (2,)]


@in_a_catalog.scenario
def test_watermarks_that_do_not_come_back_are_taken_from_around_the_wave(rig, monkeypatch):
    db, real, is_unobserved, marks = rig.db, Wave.observed, of_table("unobserved"), []
    db.fill("unobserved", 5)
    rig.rules = [{"match": "*.unobserved", "table_properties": NEEDS_SPARKS_WRITER}]

    def before(**_):
        marks.append(db.position())
        db.sql("UPDATE unobserved SET v = 1")

    def after(**_):
        db.sql("UPDATE unobserved SET v = 2 WHERE id = 1")
        marks.append(db.position())

    monkeypatch.setattr(
        Wave, "observed", lambda wave, seen: None if is_unobserved(wave.tasks[0].route) else real(wave, seen)
    )
    with at("snapshot.commit", before, is_unobserved), at("snapshot.committed", after, is_unobserved):
        yield
    assert [rig.copy("unobserved").replay_after, rig.copy("unobserved").high] == marks
    assert rig.differences() == []


@in_a_catalog.scenario
def test_append_that_takes_effect_but_gives_an_error_is_not_repeated(rig):
    rig.db.fill("unsure", 5)
    with failing_at("snapshot.committed", TimeoutError(), of_table("unsure")):
        yield
    assert rig.differences() == []
    assert len(rig.versions("unsure")) == 1


@in_a_catalog.scenario
def test_append_that_lands_after_its_rows_were_read_again_voids_the_copy(rig, monkeypatch):
    rig.db.fill("late", 5)
    rig.rules = [{"match": "*.late", "table_properties": NEEDS_SPARKS_WRITER}]
    real, late = IcebergSqlTable.append, []

    def delayed(table, *arguments):
        if table.name.table == "late":
            late.append(arguments)
            if len(late) == 1:
                raise TimeoutError
            if len(late) == 2:
                real(table, *late[0])
        real(table, *arguments)

    monkeypatch.setattr(IcebergSqlTable, "append", delayed)
    yield
    assert len(late) > 1  # it tried again by itself
    yield
    assert "landed late" in rig.copy("late").recopy_history.reason
    assert rig.differences() == []


@pytest.mark.parametrize("rig", ["delta in a catalog"], indirect=True)
def test_pipeline_and_its_state_in_a_delta_catalog(rig):
    db, pipeline = rig.db, rig.pipeline(snapshot={"chunk_rows": 50})
    db.fill("T", 25)
    db.fill("lost", 3)
    with failing_at("snapshot.committed", TimeoutError(), of_table("T")):  # an error after it has taken effect
        pipeline.run(once=True)
    assert len(rig.versions("T")) == 1
    db.sql("UPDATE T SET id = -id WHERE id < 3; DELETE FROM T WHERE id = 20")
    shutil.rmtree(folder_of(rig.target("lost")))
    assert {table.table.rpartition(".")[2]: table.copies for table in pipeline.run(once=True).tables} == {
        "T": 1,
        "lost": 2,
    }
    assert rig.differences() == []
    assert not (rig.folder / "state" / db.name / "control").exists()
    rows = rig.spark.table(f"cdc_state._cdc_{db.name}_apply").collect()
    assert sorted(row.table or "" for row in rows) == ["", "T", "lost"]  # the source's own row names no table


@pytest.mark.slow
@pytest.mark.parametrize("rig", ["delta in a catalog"], indirect=True)
def test_commands_on_a_delta_catalog(rig):
    rig.rules = [{"match": "*.past", "mode": "history"}]
    db, pipeline = rig.db, rig.pipeline()
    db.fill("T", 5)
    db.fill("past", 3)
    pipeline.run(once=True)
    pipeline.maintain()
    assert pipeline.sql(f"SELECT COUNT(*) AS n FROM {db.name}.T").to_pylist() == [{"n": 5}]
    shutil.rmtree(folder_of(rig.target("past")))
    (problem,) = pipeline.check().problems
    assert "a past that no copy can bring back" in problem.cause
    assert len(pipeline.run(once=True).stopped) == 1
    pipeline.resume(f"{db.name}.past")
    pipeline.run(once=True)
    assert rig.differences() == []


@pytest.mark.parametrize("rig", SINKS[2:], indirect=True)
def test_check_names_the_place_in_the_catalog_and_makes_nothing(rig):
    rig.db.fill("T", 1)
    (route,) = rig.pipeline().check().routes
    assert route.location.endswith(f".{rig.db.name}.T")
    assert list(rig.folder.iterdir()) == []


@pytest.mark.parametrize("rig", SINKS[2:], indirect=True)
def test_catalog_that_cannot_be_reached_fails_check(rig):
    rig.db.fill("t", 1)
    sinks = [{"format": rig.sink.split()[0], "catalog": "absent"}]
    if rig.sink.startswith("iceberg"):
        (rig.folder / "junk.db").write_text("not a database" * 99)
        defined = [{"type": "rest", "uri": f"http://127.0.0.1:{free_ports(1)[0]}"}]
        defined += [{"type": "jdbc", "uri": f"jdbc:sqlite:{rig.folder}/{file}"} for file in ("junk.db", "no/c.db")]
        sinks += [{"format": "iceberg", "catalog": "far", "catalog_properties": properties} for properties in defined]
    for sink in sinks:
        (problem,) = rig.pipeline(sink=sink).check().problems
        assert "catalog" in problem.cause
        with pytest.raises(ConfigError, match="catalog"):
            rig.pipeline(sink=sink).run(once=True)


@pytest.mark.parametrize("rig", ["iceberg in a catalog"], indirect=True)
def test_iceberg_catalog_that_spark_has_already(rig):
    rig.db.fill("t", 3)
    rig.target("t")  # which defines it
    pipeline = rig.pipeline(sink={"format": "iceberg", "catalog": rig.settings()["sink"]["catalog"]})
    with at("snapshot.recorded", lambda **_: rig.db.sql("UPDATE t SET v = 1")):
        assert [table.files for table in pipeline.run(once=True).tables] == [None]
    assert rig.differences() == []


@pytest.mark.parametrize("rig", ["delta in a catalog"], indirect=True)
def test_catalog_that_would_forget_its_tables_is_refused(rig):
    rig.db.fill("t", 1)
    (problem,) = Pipeline(rig.settings()).check().problems
    assert "catalogImplementation" in problem.fix


@pytest.mark.slow
@pytest.mark.parametrize("rig", FORMATS, indirect=True)
def test_maintenance_inside_run_and_beside_it(rig, caplog):
    caplog.set_level(logging.INFO)
    db, rounds = rig.db, count(1)
    db.fill("t", 30)
    pipeline = rig.pipeline(maintain={"every": "5s", "retain": "0s"})

    def write_and_see_it():
        assert not running.done(), running.result()
        number = next(rounds)
        db.sql(f"UPDATE t SET v = {number} WHERE id MOD 7 = {number % 7}; INSERT INTO t VALUES ({100 + number}, 0)")
        written = db.position()
        wait_for(
            lambda: (
                running.done() or any(applied.position >= written for applied in rig.control.applied.read().values())
            )
        )

    with ThreadPoolExecutor(2) as pool:
        running = pool.submit(pipeline.run)
        try:
            wait_for(lambda: write_and_see_it() or "Maintained" in caplog.text)
            beside = pool.submit(rig.pipeline(maintain={"retain": "0s"}).maintain)
            wait_for(lambda: write_and_see_it() or beside.done())
            beside.result()
        finally:
            pipeline.stop()
    assert (running.result().stopped, "Not maintained" in caplog.text) == ((), False)
    pipeline.maintain()
    assert (rig.differences(), rig.status("t").files) == ([], 1)
    assert len(list(Path(rig.status("t").location).rglob("[!_]*-*.parquet"))) == 1
    assert not Path(rig.control.checkpoints.location).exists()


def test_maintain_leaves_an_unfinished_copy_and_a_foreign_table_alone(rig, monkeypatch):
    rig.db.fill("t", 30)
    pipeline = rig.pipeline(maintain={"retain": "0s"}, snapshot={"chunk_rows": 10, "parallelism": 2})
    real = Wave.write_files

    def maintained_before_the_commit(*arguments):
        """Not at `snapshot.written`, where the job holds the lock that maintenance waits for."""
        outcomes = real(*arguments)
        pipeline.maintain()
        return outcomes

    monkeypatch.setattr(Wave, "write_files", maintained_before_the_commit)
    pipeline.run(once=True)
    assert rig.differences() == []
    rig.target("t").set_properties({"lakeflow-cdc.copy": "another"})
    with pytest.raises(LakeflowError, match="no longer the one"):
        pipeline.maintain()


@pytest.mark.slow
@pytest.mark.parametrize("rig", FORMATS, indirect=True)
def test_apply_compacts_the_files_of_its_inserts_and_takes_that_for_no_edit(rig, caplog):
    rig.db.fill("t", 30)
    with at("compaction.committed", lambda **_: None) as commits, rig.running() as until:
        for number in range(100, 130):
            rig.db.sql(f"INSERT INTO t VALUES ({number}, 0)")
            assert rig.catches_up(until)
            if commits:
                break
        rig.db.sql("UPDATE t SET v = 1 WHERE id MOD 2")
        assert rig.catches_up(until)
    assert [table.copies for table in rig.pipeline().run(once=True).tables] == [1]
    assert (rig.status("t").files <= 4, "compaction" in caplog.text) == (True, False)
