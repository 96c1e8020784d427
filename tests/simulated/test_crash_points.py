"""A pipeline with a target of each kind dies at every failpoint, and around every commit to each of its tables."""

import random
from collections import Counter
from functools import partial

import pytest

from tests.support import books
from tests.support.kills import kill_at_each

MODES = ("mirror", "soft_delete", "history", "append")
TARGETS = (*MODES, "keyless", "shards")


def places_of(name, table=None, kind=None, kinds=(), operation=None, **_):
    if operation:
        return [(name, operation, "staging" if "staging" in table.table else table.table)]
    return [(name, each_kind) for each_kind in kinds or [kind]]


def around(operation, tables):
    return {(name, operation, table) for name in ("lake.commit", "lake.committed") for table in tables}


def of_step(kind):
    points = ("intent", "begun", "write", "written", "record", "recorded")
    return {(f"apply.{point}", kind) for point in points}


class Scene:
    def __init__(self, rig):
        self.rig, self.db, self.book = rig, rig.db, books.Book(rig.db, "t", random.Random(8))
        rig.db.fill("keyless", 4, "v INT", "n DIV 2")
        for shard in ("s1", "s2"):
            rig.db.fill(shard, 2)
        rules = [
            {"match": "*.t", "target": [{"target": f"{rig.db.name}.{mode}", "mode": mode} for mode in MODES]},
            {"match": "*.s*", "target": f"{rig.db.name}.shards", "on_drop": "drop"},
        ]
        self.pipeline = rig.pipeline(rules=rules)
        self.capture, self.apply = (partial(job, once=True) for job in (self.pipeline.capture, self.pipeline.apply))

    def write(self):
        self.book.write(2)
        self.db.sql(
            "INSERT INTO keyless (v) VALUES (1), (1); DELETE FROM keyless WHERE v = 1 LIMIT 1; "
            "UPDATE s1 SET v = v + 1 WHERE id = 1"
        )

    def write_and_capture(self):
        self.write()
        self.capture()

    def assert_equal(self, copies=1):
        """With no further run, which could mend a table by a new copy."""
        assert {(table.state, table.copies) for table in self.pipeline.status().tables} == {("live", copies)}
        assert self.db.differences("keyless", self.rig.landed("keyless")) == []
        assert self.db.differences("t", self.rig.landed("mirror")) == []
        for mode in MODES:
            assert books.landed(self.rig.landed(mode).to_pylist(), mode) == self.book.expected(mode), mode
        shards = [name for name in self.db.tables() if name.startswith("s")]
        rows = [
            (f"main.{self.db.name}.{shard}", *row)
            for shard in shards
            for row in self.db.sql(f"SELECT id, v FROM {shard}")
        ]
        assert Counter(self.rig.rows("shards", "_cdc_source", "id", "v")) == Counter(rows)
        assert [name for name in self.rig.lake.histories if "staging" in name.table] == []


@pytest.fixture
def scene(rig):
    return Scene(rig)


@pytest.fixture
def live(scene):
    scene.pipeline.run(once=True)
    return scene


@pytest.mark.parametrize("is_plain", [True, False], ids=["files from tasks", "Spark's writer"])
def test_copy(scene, is_plain):
    scene.rig.lake.is_plain = is_plain
    places = kill_at_each(scene.pipeline.snapshot, places_of)
    points = ("begin", "create", "created", "recover", "plan", "read", "commit", "committed", "record", "recorded")
    assert places >= {(f"snapshot.{point}", None) for point in points}
    assert places >= around("create", ["mirror", "keyless", "staging"]) | around("append", ["mirror", "keyless"])
    scene.write_and_capture()
    scene.apply()
    scene.assert_equal()


def test_capture(live):
    live.write()
    live.db.sql("ALTER TABLE keyless ADD a INT FIRST")
    places = kill_at_each(live.capture, places_of, between=live.write)
    points = ("capture.ddl", "capture.rows", "capture.commit", "kafka.commit", "capture.committed")
    assert places >= {(point, None) for point in points}
    live.apply()
    live.assert_equal()


def test_first_swap(scene):
    scene.pipeline.snapshot()
    scene.capture()
    places = kill_at_each(scene.apply, places_of)
    assert places >= of_step("swap") | around("overwrite", [*MODES[1:], "shards"]) | around("drop", ["staging"])
    scene.assert_equal()


def test_merge_while_more_changes_come(live):
    live.write_and_capture()
    places = kill_at_each(live.apply, places_of, between=live.write_and_capture)
    assert places >= of_step("merge") | around("merge", TARGETS) | {("apply.task", None), ("apply.merged", "merge")}
    live.assert_equal()


def test_schema_change(live):
    live.db.sql(
        "ALTER TABLE t ADD x INT DEFAULT 7 INVISIBLE; ALTER TABLE keyless ADD a INT FIRST, ADD b INT; "
        "ALTER TABLE s1 ADD y INT DEFAULT 8"
    )
    live.capture()
    places = kill_at_each(live.apply, places_of)
    assert places >= of_step("alter") | around("rewrite", ["mirror"]) | around("update", [*MODES[1:], "shards"])
    assert places >= around("alter", TARGETS[1:])
    live.write_and_capture()
    live.apply()
    live.assert_equal()
    assert {row for mode in MODES for row in live.rig.rows(mode, "x")} == {(7,)}
    assert live.rig.rows("shards", "y") == [(8,), (8,), (None,), (None,)]


def test_columns_that_trade_names_are_traded_once(rig):
    rig.db.fill("t", 2, "id INT PRIMARY KEY, a INT, b INT", "n, 1, 2")
    pipeline = rig.pipeline()
    pipeline.run(once=True)
    rig.db.sql("ALTER TABLE t CHANGE a b INT, CHANGE b a INT")
    pipeline.capture(once=True)
    assert kill_at_each(partial(pipeline.apply, once=True), places_of) >= around("rewrite", ["t"])
    assert rig.differences() == []
    assert rig.status("t").copies == 1


def test_truncate_and_the_drop_of_a_shard(live):
    live.book.truncate()
    live.db.sql("TRUNCATE keyless; DROP TABLE s2")
    live.capture()
    assert kill_at_each(live.apply, places_of) >= around("delete", ["mirror", "keyless"]) | around("merge", MODES[1:])
    assert ("snapshot.depart", None) in kill_at_each(live.pipeline.snapshot, places_of)
    live.write_and_capture()
    assert kill_at_each(live.apply, lambda name, **facts: set(places_of(name, **facts)) & of_step("remove"))
    live.pipeline.snapshot()
    live.assert_equal()


def test_swap_of_a_new_copy(live):
    live.book.write_unlogged()
    live.db.sql("SET sql_log_bin = 0; UPDATE keyless SET v = 5 LIMIT 1; UPDATE s2 SET v = 5")
    live.pipeline.resnapshot("*")
    live.pipeline.snapshot()
    live.capture()
    places = kill_at_each(live.apply, places_of)
    assert places >= of_step("swap") | around("overwrite", ["mirror", "keyless"]) | around(
        "merge", [*MODES[1:], "shards"]
    )
    live.assert_equal(copies=2)
