"""The large values that an update leaves out of the WAL: in a live table, and while a copy catches up."""

import os
import random
from itertools import count

import pytest

from lakeflow_cdc.model.errors import TransientError
from lakeflow_cdc.model.state.chunks import Chunk
from lakeflow_cdc.sources.postgres.source import PostgresSource
from tests.support.crashes import at, crash_at
from tests.support.postgres.large_values import large, random_write, table_of_documents


def merges_by_spark(rig, monkeypatch):
    """Gives a list that gets the name of each table that Spark's MERGE writes."""
    kind, names = type(rig.target("t")), []
    merge = kind.merge
    monkeypatch.setattr(kind, "merge", lambda table, *more: names.append(table.sql_name) or merge(table, *more))
    return names


def run(rig, **more):
    return rig.pipeline(**more).run(once=True)


def once(rig, script):
    """An action for a failpoint, which writes to the source the first time."""
    calls = count()
    return lambda **_: next(calls) or rig.db.sql(script)


def copy_around(rig, script):
    """The chunks hold the keys below 11, below 21, and the others. The script is played after the first is read."""
    with at("postgres.selected", lambda **_: rig.db.play(script), when=lambda chunk, **_: chunk == 0):
        rig.pipeline().snapshot()


def test_mirror_is_filled_on_the_fast_path_through_chains_and_swaps_of_keys(rig, monkeypatch):
    table_of_documents(rig.db, 6)
    run(rig)
    by_spark = merges_by_spark(rig, monkeypatch)
    rig.db.play(
        "UPDATE t SET v = 1; UPDATE t SET id = 99 WHERE id = 1; UPDATE t SET id = 1 WHERE id = 2;"
        f"UPDATE t SET id = 2 WHERE id = 99; UPDATE t SET a = {large()} WHERE id = 3; DELETE FROM t WHERE id = 4;"
        f"UPDATE t SET id = 4 WHERE id = 3; INSERT INTO t VALUES (3, 0, {large()}, NULL); UPDATE t SET v = 2"
    )
    run(rig)
    assert rig.differences() == []
    assert "new" in {getattr(header, "lacking", "") for header in rig.headers()}
    assert by_spark == []


def test_old_images_that_have_only_the_key_cost_a_mirror_no_read(rig):
    rig.db.fill("t", 3)
    run(rig)
    rig.db.sql("UPDATE t SET v = 1, id = -id; DELETE FROM t WHERE id = -1")
    versions = []
    with at(
        "apply.begun", lambda **_: versions.extend(row.merging_from for row in rig.control.applied.read().values())
    ):
        run(rig)
    assert versions == [None]
    assert rig.differences() == []


def test_step_that_has_committed_is_repeated_from_the_rows_before_it(rig):
    table_of_documents(rig.db, 3)
    run(rig)
    rig.db.play("UPDATE t SET id = 9 WHERE id = 1; UPDATE t SET id = 1 WHERE id = 2; UPDATE t SET id = 2 WHERE id = 9")
    with crash_at("apply.written"):
        run(rig)
    run(rig)
    assert rig.differences() == []


@pytest.mark.parametrize("mode", ["history", "soft_delete", "append"])
def test_every_stored_image_is_whole(rig, mode):
    table_of_documents(rig.db, 2)
    rig.rules = [{"match": "*.t", "mode": mode}]
    run(rig)
    first, second = rig.db.sql("SELECT a, b FROM t ORDER BY id")
    rig.db.play("UPDATE t SET v = 1; UPDATE t SET id = 3 WHERE id = 1; DELETE FROM t WHERE id = 2")
    run(rig)
    rows = rig.rows("t", "id", "v", "a", "b")
    assert set(rows) >= {(1, 1, *first), (3, 1, *first), (2, 1, *second)}
    assert all(row[1] is not None and row[2:] == (second if row[0] == 2 else first) for row in rows)


MOVES = {
    "into a chunk that has been read": "UPDATE t SET id = -1 WHERE id = 25",
    "from a key that holds a later row": f"UPDATE t SET id = -1 WHERE id = 25; INSERT INTO t VALUES (25, 0, {large()})",
    "and is gone when it is read again": "UPDATE t SET id = -1 WHERE id = 25; UPDATE t SET v = 1 WHERE id = 26;"
    "DELETE FROM t WHERE id = 26",
}


@pytest.mark.parametrize("script", MOVES.values(), ids=MOVES)
@pytest.mark.slow
def test_row_that_moves_during_its_copy(rig, script):
    table_of_documents(rig.db, 30)
    copy_around(rig, script)
    run(rig)
    assert rig.differences() == []
    assert rig.copy("t").number == 1


def test_only_the_rows_in_doubt_are_read_again(rig, monkeypatch):
    table_of_documents(rig.db, 30)
    copy_around(rig, "UPDATE t SET v = 1; UPDATE t SET id = -1 WHERE id = 25")
    with rig.db.source.connect() as session:
        kind, read = type(session.table(rig.copy("t").table.name)), []
    real = kind.read_keys
    monkeypatch.setattr(kind, "read_keys", lambda table, keys: read.extend(keys.to_pylist()) or real(table, keys))
    run(rig)
    assert read == [{"id": -1}]
    assert rig.differences() == []


def test_row_that_was_read_again_is_a_later_row_until_the_stream_has_passed_that_read(rig):
    table_of_documents(rig.db, 30)
    copy_around(rig, "UPDATE t SET id = -1 WHERE id = 25")
    rig.pipeline().capture(once=True)
    rig.db.play("UPDATE t SET v = 1 WHERE id = -1")
    rig.db.play("UPDATE t SET id = -2 WHERE id = -1; UPDATE t SET id = -1 WHERE id = 3")
    rig.pipeline().apply(once=True)
    assert rig.status("t").state == "copying"
    run(rig)
    assert rig.differences() == []


@pytest.mark.slow
def test_update_in_place_keeps_a_later_row_in_doubt(rig):
    table_of_documents(rig.db, 30)
    copy_around(rig, "UPDATE t SET id = -1 WHERE id = 25")
    rig.pipeline().capture(once=True)
    rig.db.play("UPDATE t SET v = 1 WHERE id = -1")
    rig.pipeline().capture(once=True)
    moves = "UPDATE t SET id = -2 WHERE id = -1; UPDATE t SET id = -1 WHERE id = 3"
    with at("apply.reread", once(rig, moves)):
        rig.pipeline(apply={"max_batch_bytes": 1}).apply(once=True)
    run(rig)
    assert rig.differences() == []


@pytest.mark.parametrize("point", ["apply.reread", "apply.reread_rows", "apply.written", "apply.recorded"])
@pytest.mark.slow
def test_crash_around_a_second_read(rig, point):
    table_of_documents(rig.db, 30)
    copy_around(rig, "UPDATE t SET id = -1 WHERE id = 25")
    rig.pipeline().capture(once=True)
    rig.db.play("UPDATE t SET id = -2 WHERE id = -1; UPDATE t SET id = -1 WHERE id = 3")
    with crash_at(point):
        rig.pipeline().apply(once=True)
    assert rig.status("t").state == "copying"
    run(rig)
    assert rig.differences() == []


@pytest.mark.slow
def test_new_copy_stays_in_its_staging_table_until_it_has_passed_the_read(rig):
    table_of_documents(rig.db, 30)
    run(rig)
    before = rig.rows("t", "id", "a")
    rig.pipeline().resnapshot(f"{rig.db.name}.t")
    copy_around(rig, "UPDATE t SET id = -1 WHERE id = 25")
    rig.pipeline().capture(once=True)
    rig.db.sql(f"UPDATE t SET a = {large()} WHERE id = -1")
    rig.pipeline().apply(once=True)
    assert rig.rows("t", "id", "a") == before
    run(rig)
    assert rig.differences() == []


@pytest.mark.parametrize(("key_type", "staged"), [("int", "differences"), ("text", "keys")])
@pytest.mark.slow
def test_comparing_copy_takes_values_from_the_target_and_reads_a_moved_row_again(rig, key_type, staged):
    table_of_documents(rig.db, 30)
    rig.db.sql(f"ALTER TABLE t ALTER id TYPE {key_type}")
    run(rig)
    rig.db.sql("ALTER TABLE t ALTER v TYPE int USING (id = '5')::int")
    rig.pipeline().capture(once=True)
    rig.pipeline().apply(once=True)
    copy_around(rig, "UPDATE t SET id = '-1' WHERE id = '25'; UPDATE t SET v = 2 WHERE id = '1'")
    run(rig)
    assert rig.copy("t").recopy_history.compares == staged
    assert rig.differences() == []


def test_shards_with_the_same_keys_keep_their_own_values(rig, monkeypatch):
    table_of_documents(rig.db, 30, "t1")
    table_of_documents(rig.db, 30, "t2")
    rig.rules = [{"match": "*.t?", "target": f"{rig.db.name}.t"}]

    def move(table, **_):
        rig.db.sql(f"UPDATE {table.table} SET id = -1 WHERE id = 25")

    with at("postgres.selected", move, when=lambda chunk, **_: chunk == 0):
        run(rig)
    by_spark = merges_by_spark(rig, monkeypatch)
    rig.db.sql("UPDATE t1 SET id = id + 100; UPDATE t2 SET v = 1")
    run(rig)
    assert rig.rows("t", "id", "a") == sorted(
        rig.db.sql("SELECT id, a FROM t1 UNION ALL SELECT id, a FROM t2"), key=repr
    )
    assert by_spark == []


@pytest.mark.slow
def test_hashed_and_excluded_columns(rig):
    table_of_documents(rig.db, 30)
    rig.rules = [{"match": "*.t", "columns": {"hash": ["a"], "exclude": ["b"]}}]
    rig.usual = {"hash_key": "k" * 32}
    copy_around(rig, "UPDATE t SET id = -1 WHERE id = 25")
    run(rig)
    rig.db.sql("UPDATE t SET id = id + 100")
    run(rig)
    filled = rig.rows("t", "id", "v", "a")
    rig.pipeline().resnapshot(f"{rig.db.name}.t")
    run(rig)
    assert rig.copy("t").number == 2
    assert filled == rig.rows("t", "id", "v", "a")


@pytest.mark.slow
def test_source_that_is_out_of_reach_fails_only_the_table_that_needs_it(rig, monkeypatch):
    table_of_documents(rig.db, 30)
    rig.db.fill("u", 1)
    with at(
        "postgres.selected", once(rig, "UPDATE t SET id = -1 WHERE id = 25"), lambda table, **_: table.table == "t"
    ):
        rig.pipeline().snapshot()
    rig.db.sql("UPDATE u SET v = 1")
    rig.pipeline().capture(once=True)
    calls, connect = count(), PostgresSource.connect

    def fail_once(source):
        if not next(calls):
            raise TransientError("No route.")
        return connect(source)

    with at("apply.reread", lambda **_: monkeypatch.setattr(PostgresSource, "connect", fail_once)) as reads:
        rig.pipeline().apply(once=True)
    assert len(reads) == 2
    run(rig)
    assert rig.differences() == []


@pytest.mark.parametrize("seed", range(3 * int(os.environ.get("FUZZ_ROUNDS", "1"))))
@pytest.mark.slow
def test_random_writes_between_chunks_and_reads(rig, seed):
    dice, writes_left = random.Random(seed), iter(range(12))
    table_of_documents(rig.db, 30)
    rig.lake.is_plain, small_steps = seed % 3 > 0, {"apply": {"max_batch_bytes": dice.choice([1, 1 << 20])}}

    def write(**_):
        if next(writes_left, None) is not None:
            for _ in range(6):
                random_write(rig.db, dice, range(-5, 36))

    def write_and_capture(**_):
        write()
        if dice.random() < 0.7:  # The next chunk then has a later low watermark.
            rig.pipeline().capture(once=True)

    with at("postgres.select", write), at("postgres.selected", write_and_capture):
        rig.pipeline().snapshot()
    with at("apply.reread", write), at("apply.reread_rows", write):
        run(rig, **small_steps)
    run(rig)
    assert rig.differences() == []
    assert rig.copy("t").number == 1


def without_a_copy(rig, mode="mirror"):
    table_of_documents(rig.db, 3)
    rig.db.keys, rig.rules = {"start": "latest"}, [{"match": "*.t", "mode": mode}]
    run(rig)


def test_table_that_began_with_no_copy_reads_a_row_at_its_first_update(rig):
    without_a_copy(rig)
    rig.db.play("UPDATE t SET v = 1 WHERE id = 1; UPDATE t SET id = 4 WHERE id = 2; DELETE FROM t WHERE id = 3")
    with at("apply.reread", once(rig, "UPDATE t SET v = 2")):  # This leaves the large values as they are.
        run(rig)
    assert rig.rows("t", "id", "v") == [(1, 1), (4, 0)]
    run(rig)
    assert rig.differences() == []


LATER = {
    "written": f"UPDATE t SET a = {large()}, v = 2 WHERE id = 1",
    "deleted": "DELETE FROM t WHERE id = 1",
    "replaced": f"DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (1, 2, {large()}, {large()})",
    "swapped": "UPDATE t SET id = 9 WHERE id = 1; UPDATE t SET id = 1, v = 2 WHERE id = 2",
}


@pytest.mark.parametrize("script", LATER.values(), ids=LATER)
@pytest.mark.slow
def test_live_table_gets_no_value_from_the_future(rig, script):
    without_a_copy(rig)
    states = set(rig.db.sql("UPDATE t SET v = 1 WHERE id = 1 RETURNING id, v, a, b"))
    with at("apply.reread", once(rig, script)):
        run(rig)
    changed = rig.db.sql("SELECT id, v, a, b FROM t WHERE v > 0")
    assert rig.status("t").state == "live"
    assert rig.rows("t", "id", "v", "a", "b") == sorted(changed)
    for version in rig.versions("t"):
        rows = rig.landed("t", version).select(["id", "v", "a", "b"]).to_pylist()
        assert {tuple(row.values()) for row in rows} <= states | set(changed)


@pytest.mark.slow
def test_history_that_began_with_no_copy_gets_each_version(rig):
    without_a_copy(rig, "history")
    [(a,)] = rig.db.sql("UPDATE t SET v = 1 WHERE id = 1 RETURNING a")
    rig.db.play("UPDATE t SET v = 2 WHERE id = 1; DELETE FROM t WHERE id = 2")
    with at("apply.reread", once(rig, "UPDATE t SET id = 9 WHERE id = 1")):
        run(rig)
    assert rig.rows("t", "id", "v", "a") == [(1, 1, a), (1, 2, a), (9, 2, a)]


def test_history_stops_at_a_version_whose_value_is_lost(rig):
    without_a_copy(rig, "history")
    rig.db.play(f"UPDATE t SET v = 1 WHERE id = 1; UPDATE t SET a = {large()} WHERE id = 1")
    run(rig)
    assert (status := rig.status("t")).state == "stopped"
    assert "left a out of a row" in status.reason
    assert "REPLICA IDENTITY FULL" in status.reason
    assert rig.rows("t", "id") == []


@pytest.mark.parametrize(
    ("kind", "key", "other"),
    [
        ('text COLLATE "C"', r"E'it''s \\ %s'", "'x'"),
        ("bytea", r"'\x00ff'", r"'\x01'"),
        ("numeric(9,3)", "-0.001", "5"),
        ("numeric", "1e30", "5"),
        ("timestamptz", "'2020-01-01 01:02:03.000004+05'", "'2000-01-01'"),
        ("date", "'infinity'", "'2000-01-01'"),
        ("uuid", "md5('a')::uuid", "md5('b')::uuid"),
        ("bool", "true", "false"),
        ("real", "0.1", "2"),
        ("char(4)", "'a'", "'b'"),
    ],
)
def test_row_is_found_by_its_key_as_it_lands(db, kind, key, other):
    db.sql(f'CREATE TABLE t ("k.1" {kind}, n int, PRIMARY KEY ("k.1", n)); INSERT INTO t VALUES ({key}, 1)')
    db.sql(f"INSERT INTO t VALUES ({other}, 1), ({key}, 2)")
    with db.source.sampled(10).connect() as session:
        table = session.table(session.tables()[0])
        [block] = table.read(Chunk(0, None, None))
        wanted = block.rows.select(["k.1", "n"]).slice(0, 1)
        found = [row for block in table.read_keys(wanted) for row in block.rows.select(["k.1", "n"]).to_pylist()]
    assert wanted.to_pylist()[0] in found
    assert len(found) == (3 if "infinity" in key else 1)
