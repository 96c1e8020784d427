"""A running pipeline, as its metrics and `status` show it."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lakeflow_cdc import ConfigError, Pipeline
from lakeflow_cdc.ops.status import metrics
from tests.support.metrics import scrape
from tests.support.pipelines import wait_for
from tests.support.sinks import both_formats, on_iceberg

THE_ONE_DUMP = "SELECT MAX(id) FROM performance_schema.processlist WHERE command = 'Binlog Dump' HAVING COUNT(*) = 1"
WITHOUT_SPARK = """
import sys
from lakeflow_cdc.cli.main import app

assert not app(["--help"], standalone_mode=False)
assert not app(["capture", sys.argv[1], "--once"], standalone_mode=False)
assert app(["status", sys.argv[1]], standalone_mode=False) == 3
assert "pyspark" not in sys.modules
"""


@on_iceberg
def test_run_follows_writes_new_tables_and_a_killed_connection_and_its_metrics_follow_it(rig, monkeypatch):
    monkeypatch.setattr(metrics, "INSPECTION_SECONDS", 0)
    db, table, later = rig.db, f"{rig.db.name}.t", f"{rig.db.name}.later"
    db.fill("t", 25)
    db.sql("CREATE TABLE bad (_cdc_op INT PRIMARY KEY)")
    file = rig.folder / "pipeline.yaml"
    file.write_text(json.dumps(rig.settings(sources={"main": db.settings | {"server_id": "5400-5402"}}), default=str))
    pipeline = Pipeline(file, rig.spark)

    def until(condition):
        found = wait_for(lambda: run.done() or condition())
        assert not run.done(), run.result()
        return found

    with pipeline.metrics(0) as port:
        with ThreadPoolExecutor(1) as pool:
            run = pool.submit(pipeline.run)
            try:
                until(lambda: rig.has_reached(db.position(), "t"))
                [(dump,)] = until(lambda: db.sql(THE_ONE_DUMP))
                db.sql(f"KILL {dump}; INSERT INTO t VALUES (100, 0), (101, 0)")
                db.fill("later", 3)
                assert rig.catches_up(until, "t", "later")
                until(
                    lambda: all(
                        map(
                            scrape(port).get,
                            [
                                ("applied_rows_total", table),
                                ("batch_seconds_count",),
                                ("binlog_retention_left_seconds",),
                            ],
                        )
                    )
                )
                found = scrape(port)
            finally:
                pipeline.stop()
        assert [table.table for table in run.result().stopped] == [f"{db.name}.bad"]
        with pytest.raises(ConnectionRefusedError):  # another address of this same machine
            socket.create_connection(("127.0.0.2", port))
        with pytest.raises(ConfigError, match="in use"), pipeline.metrics(port):
            pass
        next(Path(rig.status("later").location).rglob("*.parquet")).unlink()
        wait_for(lambda: scrape(port)["table_unreadable", later])
        after = scrape(port)

    [(retention,)] = db.sql("SELECT @@binlog_expire_logs_seconds")
    assert found["binlog_retention_left_seconds",] == pytest.approx(retention - found["capture_lag_seconds",])
    assert found["captured_rows_total", table] == 2
    assert found["copied_rows", table] == 25
    assert found["chunks", table] == found["chunks_done", table] == rig.status("t").chunks
    assert found["stopped_tables",] == found["table_state", f"{db.name}.bad", "stopped"] == 1
    assert found["batch_seconds_sum",] > 0
    for job in ("capture", "snapshot", "apply"):
        assert found["job_state", job, "running"] == found["job_file_is_current", job] == 1
        assert after["job_state", job, "ended"] == 1
    assert after["table_state", later, "live"] == 0
    assert after["table_held_up", table, "capture"] + after["table_held_up", table, "apply"] == 1
    assert found["applied_rows_total", table] == 2

    shown = subprocess.run([sys.executable, "-c", WITHOUT_SPARK, file], capture_output=True, text=True)
    assert shown.returncode == 0, shown.stderr
    assert f"{later}: It cannot be read: Its file " in shown.stdout


@both_formats
def test_bytes_written_are_those_of_the_new_files_on_both_paths(rig):
    vectors = {"delta.enableDeletionVectors": True} if rig.sink == "delta" else {}
    rules = [{"match": "*.*", "table_properties": vectors}, {"match": "*.slow", "mode": "soft_delete"}]
    pipeline = rig.pipeline(rules=rules, snapshot={})

    def files(table):
        folder = Path(rig.target(table).location)
        found = (file for file in folder.rglob("[!.]*") if file.suffix in (".parquet", ".bin", ".puffin"))
        return {file: file.stat().st_size for file in found if "_delta_log" not in file.parts}

    for table in ("fast", "slow"):
        rig.db.fill(table, 1000)
    pipeline.run(once=True)
    before = {table: files(table) for table in ("fast", "slow")}
    rig.db.sql("UPDATE fast SET v = 1 WHERE id < 4; UPDATE slow SET v = 1 WHERE id < 4")
    with pipeline.metrics(0) as port:
        assert [table.merge_path for table in pipeline.run(once=True).tables] == ["fast", "spark"]
        found = scrape(port)
    for table, earlier in before.items():
        name, written = (
            f"{rig.db.name}.{table}",
            sum(size for file, size in files(table).items() if file not in earlier),
        )
        # Delta's log gives the size of a deletion vector without the few bytes that frame it in its file.
        assert found["written_bytes_total", name] == pytest.approx(written, abs=16)
        assert (found["applied_rows_total", name], found["merge_seconds_count", name]) == (6, 1)
