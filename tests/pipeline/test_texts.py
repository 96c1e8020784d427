"""Dates that the lake cannot hold keep their text."""

import pytest

from lakeflow_cdc.snapshot.read.wave import Wave
from lakeflow_cdc.topic.messages import RowsHeader, decode_header, decode_rows
from tests.support.crashes import failing_at
from tests.support.scenarios import SharedPipeline
from tests.support.sinks import on_iceberg
from tests.support.topics import records

LAX = "SET sql_mode = 'ALLOW_INVALID_DATES'; "
TEXT = "_cdc_text_d"
shared = SharedPipeline(sinks=["iceberg"], slow_sinks=["delta"])


@shared.scenario
def test_table_gains_a_text_column_by_snapshot_or_stream_also_if_that_fails_halfway(rig):
    def fails_once(point, name):
        sql_name = rig.target(name).sql_name
        return failing_at(point, RuntimeError("interrupted"), lambda table, **_: table == sql_name, times=1)

    db = rig.db
    for table in ("copied", "streamed", "plain"):
        db.fill(table, 25, "id INT PRIMARY KEY, d DATE, t DATETIME(3)", "n, '2020-01-01', NULL")
    db.sql(
        f"{LAX} UPDATE copied SET d = '1985-00-00' WHERE id = 24; UPDATE copied SET t = '2023-02-31' WHERE id = 25; "
        "UPDATE plain SET d = 0; CREATE TABLE keyless (d DATE); INSERT INTO keyless VALUES (NULL), (0)"
    )
    with fails_once("lake.reshape", "copied"):
        yield
    assert rig.differences() == []
    db.sql(
        f"{LAX} UPDATE streamed SET d = '1985-00-00' WHERE id < 3; UPDATE copied SET d = '1985-01-01' WHERE id = 24; "
        "UPDATE keyless SET d = '1985-00-00' WHERE d = 0"
    )
    db.sql(f"{LAX} ALTER TABLE streamed RENAME COLUMN d TO e; ALTER TABLE copied DROP COLUMN t")
    db.sql(f"{LAX} UPDATE streamed SET e = '1986-00-00' WHERE id = 2")
    with fails_once("lake.altered", "streamed"):
        status = yield
    assert {table.copies for table in status.tables} == {1}
    assert rig.differences() == []
    assert [name for name in rig.landed("plain").column_names if "text" in name] == []


@shared.scenario
def test_rows_that_landed_with_no_text_go_on_and_a_repair_brings_it(rig):
    db = rig.db
    db.fill("t", 3, "id INT PRIMARY KEY, d DATE", "n, NULL")
    db.fill("keyless", 3, "d DATE", "NULL")
    yield
    db.sql(
        f"{LAX} SET sql_log_bin = 0; UPDATE t SET d = '1985-00-00' WHERE id = 2; UPDATE keyless SET d = '1985-00-00'"
    )
    db.sql("DELETE FROM keyless LIMIT 1")
    yield
    assert len(rig.landed("keyless")) == 2
    assert [table.repaired for table in rig.pipeline().verify(f"{db.name}.*", repair=True).tables] == [True, True]
    assert rig.differences() == []
    db.sql("UPDATE t SET d = '1985-01-01' WHERE id = 2")
    status = yield
    assert {table.copies for table in status.tables} == {1}
    assert rig.differences() == []


@pytest.mark.slow
@on_iceberg
def test_sparks_writer_history_and_a_merged_target_keep_texts_and_a_mask_hides_them(rig, monkeypatch):
    db = rig.db
    for table in ("s_1", "s_2", "past", "parted"):
        db.fill(table, 2, "id INT PRIMARY KEY, d DATE, secret DATE", "n, '2020-01-01', NULL")
    db.sql(f"{LAX} UPDATE parted SET d = '1985-00-00', secret = '1911-00-00'; UPDATE past SET d = '1985-00-00'")
    rig.rules = [
        {"match": "*.s_*", "target": f"{db.name}.every", "columns": {"include": ["id", "d", "e"]}},
        {"match": "*.past", "mode": "history", "columns": {"hash": ["secret"]}},
        {"match": "*.parted", "partition_by": ["id"], "columns": {"exclude": ["secret"]}},
    ]
    rig.usual = {"hash_key": "a key that is long enough for a test"}
    pipeline, real, by_spark = rig.pipeline(), Wave.rows, []
    monkeypatch.setattr(Wave, "rows", lambda *values: (by_spark.append(True), real(*values))[1])
    pipeline.run(once=True)
    assert (rig.rows("parted", TEXT), len(by_spark)) == ([("1985-00-00",)] * 2, 2)
    db.sql(
        f"{LAX} UPDATE s_1 SET d = '1986-00-00', secret = '1911-00-00' WHERE id = 1; DELETE FROM s_2 WHERE id = 2; "
        "UPDATE past SET d = '2020-01-01', secret = '1911-00-00'"
    )
    pipeline.run(once=True)
    assert rig.rows("every", "id", TEXT) == [(1, "1986-00-00"), (1, None), (2, None)]
    pipeline.resnapshot(f"{db.name}.past")
    pipeline.run(once=True)
    db.sql(f"{LAX} ALTER TABLE past RENAME COLUMN d TO e; ALTER TABLE s_1 DROP COLUMN d")
    assert [table.copies for table in pipeline.run(once=True).tables] == [1, 2, 1, 1]
    assert rig.rows("past", "id", "_cdc_text_e") == [(1, "1985-00-00"), (1, None), (2, "1985-00-00"), (2, None)]
    assert rig.rows("every", TEXT) == [(None,)] * 3
    sent = records(rig.topic.servers, rig.topic.name)
    held = [decode_rows(value) for key, value in sent if isinstance(decode_header(key, ""), RowsHeader)]
    held += map(rig.landed, ("every", "past", "parted"))
    assert not any(
        "1911" in str(rows[name].to_pylist()) for rows in held for name in rows.column_names if "text" in name
    )
