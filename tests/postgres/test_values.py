"""Values of every type land the same through COPY and through the stream, and equal what SELECT gives."""

import os
import random
import shutil
import subprocess

import pytest
from psycopg.sql import Identifier

from lakeflow_cdc.local.postgres import server_folder
from lakeflow_cdc.model.schema.table import TEXT_PREFIX
from tests.support.in_memory.rig import in_memory
from tests.support.postgres import oracle, random_values, servers
from tests.support.postgres.schema import PostgresSchema

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))


def assert_copy_and_stream_agree(rig, makers, seed):
    db, makers = rig.db, random_values.with_arrays(makers)
    for table in ("copied", "streamed"):
        random_values.create(db, table, makers)
    random_values.fill(db, "copied", makers, random.Random(seed), range(100))
    rig.pipeline().run(once=True)
    copy = rig.copy("streamed").id
    db.sql("INSERT INTO streamed SELECT * FROM copied")
    rig.pipeline().run(once=True)
    assert rig.differences() == []
    assert rig.copy("streamed").id == copy

    copied, streamed = (rig.landed(table).sort_by("id") for table in ("copied", "streamed"))
    texts = sorted(name for name in copied.column_names if name.startswith(TEXT_PREFIX))
    assert texts
    assert copied.select(texts).equals(streamed.select(texts))
    for name in (text.removeprefix(TEXT_PREFIX) for text in texts):
        printed = db.sql(f"{oracle.PRINTING}; SELECT {Identifier(name).as_string()}::text FROM copied ORDER BY id")
        for (text,), value, kept in zip(
            printed, *copied.select([name, TEXT_PREFIX + name]).to_pydict().values(), strict=True
        ):
            assert kept in (None, text)
            assert kept or value is not None or text is None


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_copy_stream_and_select_agree_on_random_values(rig, seed):
    rig.db.sql(random_values.TYPES)
    assert_copy_and_stream_agree(rig, random_values.BUILT_IN, seed)


@pytest.mark.slow
def test_copy_stream_and_select_agree_on_vectors_and_shapes(tmp_path):
    with servers.start(extensions=["pgvector", "postgis"]) as server:
        server.sql("CREATE EXTENSION vector; CREATE EXTENSION postgis", user="postgres")
        with in_memory(PostgresSchema.create(server, "shapes"), tmp_path) as rig:
            assert_copy_and_stream_agree(rig, random_values.OF_EXTENSIONS, 0)


def test_value_that_does_not_fit_is_counted_and_keeps_its_text(rig, caplog):
    rig.db.sql("CREATE TABLE t (id int PRIMARY KEY, at timestamptz, n numeric(3,1), a int[])")
    rig.db.sql("INSERT INTO t VALUES (1, '0044-03-15 12:00+00 BC', 1, '{1}')")
    rig.pipeline().run(once=True)
    rig.db.sql("INSERT INTO t VALUES (2, 'infinity', 'NaN', '{{1},{2}}'), (3, NULL, 'NaN', '{}')")
    rig.pipeline().run(once=True)
    assert rig.differences() == []
    assert sorted(rig.rows("t", "id", "_cdc_text_at", "_cdc_text_n", "_cdc_text_a")) == [
        (1, "0044-03-15 12:00:00+00 BC", None, None),
        (2, None, "NaN", "{{1},{2}}"),
        (3, None, "NaN", None),
    ]
    assert "1 values of column at do not fit" in caplog.text
    assert "2 values of column n do not fit" in caplog.text
    assert "1 values of column a are arrays with several dimensions" in caplog.text


def test_keys_that_land_alike_stop_their_table(rig):
    twins = {"endless": ("infinity", "9999-12-31"), "ancient": ("0001-01-01 BC", "0002-01-01 BC")}
    for table, (first, _) in twins.items():
        rig.db.sql(f"CREATE TABLE {table} (day date PRIMARY KEY); INSERT INTO {table} VALUES ('{first}')")
    rig.pipeline().run(once=True)
    assert rig.differences() == []
    for table, (_, second) in twins.items():
        rig.db.sql(f"INSERT INTO {table} VALUES ('{second}')")
    status = rig.pipeline().run(once=True)
    assert [(table.state, "had the same day" in table.reason) for table in status.tables] == [("stopped", True)] * 2


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("localedef"), reason="needs localedef")
def test_money_stops_its_table_if_the_currency_has_no_decimals(tmp_path, monkeypatch):
    with server_folder() as locales:
        subprocess.run(["localedef", "-i", "ja_JP", "-f", "UTF-8", locales / "ja_JP.UTF-8"], check=True)
        monkeypatch.setenv("LOCPATH", str(locales))
        with servers.start() as server, in_memory(PostgresSchema.create(server, "yen"), tmp_path) as rig:
            server.sql("ALTER DATABASE app SET lc_monetary = 'ja_JP.UTF-8'", user="postgres")
            rig.db.sql("CREATE TABLE t (id int PRIMARY KEY, m money); INSERT INTO t VALUES (1, 100)")
            [table] = rig.pipeline().run(once=True).tables
            assert table.state == "stopped"
            assert "has 0 decimals" in table.reason
            rig.db.sql(table.reason.partition("run: ")[2])
            rig.pipeline().run(once=True)
            assert rig.rows("t", "m") == [("100",)]
