"""`schema_changes: keep` and `approve`, and what the log says of each DDL."""

import logging
import re

import pytest

from tests.support.crashes import crash_at
from tests.support.kills import kill_at_each

CONVERT = "ALTER TABLE t MODIFY v VARCHAR(9)"  # which needs a new copy


def start(rig, policy, definition="id INT PRIMARY KEY, x INT, v INT", **rule):
    rig.rules = [{"match": "*.t", "schema_changes": policy, **rule}]
    rig.db.fill("t", 3, definition, "n, n * 10, 0")
    rig.pipeline().run(once=True)


def after(rig, script="DO 0"):
    rig.db.sql(script)
    rig.pipeline().run(once=True)
    return rig.status("t")


def resumed(rig):
    rig.pipeline().resume("*.t")
    return after(rig)


def places_of(name, kind=None, kinds=(), operation=None, **_):
    return [(name, each) for each in kinds or [kind or operation]]


def differences_beside(rig, *kept):
    return rig.db.differences("t", rig.landed("t").drop_columns(list(kept)))


def test_log_says_what_each_ddl_changed(rig, caplog):
    start(rig, "follow")
    caplog.set_level(logging.INFO, "lakeflow_cdc")
    after(
        rig,
        "ALTER TABLE t ADD a INT, ADD b TEXT, DROP x; ALTER TABLE t RENAME COLUMN a TO c, MODIFY v BIGINT; "
        "ALTER TABLE t MODIFY c INT FIRST; ALTER TABLE t PARTITION BY RANGE (id) (PARTITION p VALUES LESS THAN (2), "
        "PARTITION q VALUES LESS THAN MAXVALUE); ALTER TABLE t DROP PARTITION p; TRUNCATE t",
    )
    after(rig, f"{CONVERT}, ADD d INT")
    assert re.findall(
        r"DDL (?:at \d+:\d+ )?((?:added|renamed|reordered|removed|emptied).*)", "\n".join(caplog.messages)
    ) == [
        "added the columns a (int), b (string); dropped the column x.",
        "renamed a to c; widened v from int to bigint.",
        "reordered the columns.",
        "removed the rows of a partition, with DROP PARTITION.",
        "emptied it.",
        "added the column d (int); changed v from bigint to string.",
    ]
    assert rig.differences() == []


def test_each_approval_lets_one_change_pass(rig):
    start(rig, "approve")
    status = after(
        rig,
        "UPDATE t SET v = 1; ALTER TABLE t ADD w INT; ALTER TABLE t DROP x; "
        "TRUNCATE t; INSERT t (id) VALUES (5); TRUNCATE t",
    )
    assert set(rig.rows("t", "v")) == {(1,)}
    waits = [("added the column w (int)", 3), ("dropped the column x", 3), ("emptied it", 3), ("emptied it", 1)]
    for change, rows in waits:
        assert (status.state, len(rig.landed("t"))) == ("stopped", rows)
        assert f"which {change}." in status.reason
        assert status.resume_by > status.complete_through
        assert after(rig).reason.startswith(status.reason.partition("Kafka")[0])
        rig.pipeline().resume("*.t")
        status = resumed(rig)
    assert (rig.differences(), status.copies) == ([], 1)


def test_approval_given_before_the_change_counts_for_nothing(rig):
    start(rig, "approve")
    rig.pipeline().resume("*.t")
    assert (after(rig, "TRUNCATE t").state, len(rig.landed("t"))) == ("stopped", 3)


def test_other_ddl_needs_no_approval(rig):
    start(rig, "approve", columns={"exclude": ["secret"]}, optional=True)
    status = after(
        rig,
        "ALTER TABLE t RENAME COLUMN x TO y, MODIFY v BIGINT; ALTER TABLE t ADD secret INT; "
        "ALTER TABLE t DROP secret; ALTER TABLE t PARTITION BY RANGE (id) (PARTITION p VALUES LESS THAN (2), "
        "PARTITION q VALUES LESS THAN MAXVALUE); ALTER TABLE t DROP PARTITION p",
    )
    assert (rig.differences(), status.copies) == ([], 1)
    assert "with TRUNCATE PARTITION" in after(rig, "ALTER TABLE t TRUNCATE PARTITION q").reason


@pytest.mark.slow
def test_approved_change_survives_a_crash_anywhere_and_the_next_still_waits(rig):
    start(rig, "approve")
    after(rig, "ALTER TABLE t ADD w INT DEFAULT 4; TRUNCATE t")
    rig.pipeline().resume("*.t")
    assert ("apply.written", "alter") in kill_at_each(lambda: rig.pipeline().apply(once=True), places_of)
    assert (rig.rows("t", "w"), "emptied it" in rig.status("t").reason) == ([(4,)] * 3, True)


def test_new_copy_waits_for_the_approval_of_just_the_columns_that_it_has(rig):
    start(rig, "approve")
    version = rig.target("t").version()
    assert "has added the column w (int)." in after(rig, f"{CONVERT}, ADD w INT").reason
    rig.pipeline().resume("*.t")
    assert "added the column w (int) and dropped the column x." in after(rig, "ALTER TABLE t DROP x").reason
    assert rig.target("t").version() == version
    assert (resumed(rig).copies, rig.differences()) == (2, [])


@pytest.mark.parametrize(
    "script", [f"{CONVERT}; TRUNCATE t", "CREATE TABLE u LIKE t; DROP TABLE t; RENAME TABLE u TO t"]
)
def test_new_copy_does_not_empty_the_table_unasked(rig, script):
    start(rig, "approve")
    assert (after(rig, script).state, len(rig.landed("t"))) == ("stopped", 3)
    assert (resumed(rig).state, len(rig.landed("t"))) == ("live", 0)


def test_resnapshot_needs_an_approval_only_while_a_change_waits(rig):
    start(rig, "approve")
    rig.pipeline().resnapshot("*.t")
    assert (after(rig).copies, rig.differences()) == (2, [])
    after(rig, "TRUNCATE t")
    rig.pipeline().resnapshot("*.t")
    assert ("emptied it" in after(rig).reason, len(rig.landed("t"))) == (True, 3)
    assert (resumed(rig).copies, rig.differences()) == (3, [])


def test_waiting_drop_is_kept_once_the_rule_says_so(rig):
    start(rig, "approve")
    assert after(rig, "ALTER TABLE t DROP x").state == "stopped"
    rig.rules[0]["schema_changes"] = "keep"
    assert (after(rig).copies, rig.rows("t", "x")) == (1, [(10,), (20,), (30,)])


@pytest.mark.parametrize(
    "is_plain", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["fast path", "Spark's MERGE"]
)
def test_kept_column_is_null_only_in_rows_that_have_changed_since(rig, is_plain, caplog):
    rig.lake.is_plain = is_plain
    start(rig, "keep")
    caplog.set_level(logging.DEBUG, "lakeflow_cdc")
    rig.db.sql(
        "ALTER TABLE t DROP x; UPDATE t SET v = 1 WHERE id = 1; ALTER TABLE t ADD w INT; INSERT t (id) VALUES (4)"
    )
    rig.pipeline().capture(once=True)
    kill_at_each(lambda: rig.pipeline().apply(once=True), places_of)
    assert rig.rows("t", "id", "x") == [(1, None), (2, 20), (3, 30), (4, None)]
    assert (differences_beside(rig, "x"), rig.status("t").copies) == ([], 1)
    assert "dropped the column x. The lake keeps x." in caplog.text
    assert ("takes Spark's MERGE" in caplog.text) != is_plain


@pytest.mark.slow
def test_kept_column_makes_way_each_time_that_its_name_returns(rig):
    start(rig, "keep")
    rig.db.sql("ALTER TABLE t DROP x; ALTER TABLE t ADD x TEXT; UPDATE t SET x = 'new' WHERE id = 1")
    rig.db.sql("ALTER TABLE t DROP x, ADD x INT DEFAULT 7")
    rig.pipeline().capture(once=True)
    kill_at_each(lambda: rig.pipeline().apply(once=True), places_of)
    assert rig.rows("t", "id", "_cdc_dropped_x", "_cdc_dropped_x_2") == [(1, None, "new"), (2, 20, None), (3, 30, None)]
    assert (rig.differences(), rig.status("t").copies) == ([], 1)


def test_text_of_an_impossible_date_is_kept_with_its_column(rig):
    rig.rules = [{"match": "*.t", "schema_changes": "keep"}]
    rig.db.sql("SET sql_mode = ''; CREATE TABLE t (id INT PRIMARY KEY, d DATE); INSERT t VALUES (1, '1985-00-00')")
    after(rig)
    after(rig, "ALTER TABLE t DROP d; INSERT t VALUES (2)")
    assert rig.rows("t", "id", "_cdc_text_d") == [(1, "1985-00-00"), (2, None)]
    after(rig, "ALTER TABLE t ADD d DATE")
    assert (rig.rows("t", "id", "_cdc_dropped__cdc_text_d"), rig.differences()) == ([(1, "1985-00-00"), (2, None)], [])


@pytest.mark.parametrize(
    ("first", "second", "name"),
    [
        ("ALTER TABLE t DROP x", CONVERT, "x"),
        ("DO 0", f"{CONVERT}, DROP x", "x"),
        ("ALTER TABLE t DROP x", f"{CONVERT}, ADD x INT DEFAULT 7", "_cdc_dropped_x"),
    ],
)
def test_new_copy_takes_the_kept_values_over_also_if_its_swap_is_repeated(rig, first, second, name):
    start(rig, "keep")
    after(rig, first)
    rig.db.sql(f"{second}; DELETE FROM t WHERE id = 3; INSERT t (id) VALUES (4)")
    pipeline = rig.pipeline()
    pipeline.capture(once=True)
    pipeline.apply(once=True)
    pipeline.snapshot()
    pipeline.capture(once=True)
    with crash_at("apply.written", when=lambda kind, **_: kind == "swap"):
        pipeline.apply(once=True)
    after(rig, "INSERT t (id) VALUES (5)")
    assert rig.rows("t", "id", name) == [(1, 10), (2, 20), (4, None), (5, None)]
    assert differences_beside(rig, name) == []


def test_new_table_with_the_same_name_gets_no_values_of_the_dropped_one(rig):
    start(rig, "keep")
    after(rig, "DROP TABLE t; CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT t VALUES (1, 1)")
    assert rig.differences() == []


def test_changes_that_wait_for_an_approval_land_although_the_table_is_dropped(rig):
    start(rig, "approve")
    after(rig, "ALTER TABLE t ADD w INT; UPDATE t SET w = 1")
    assert after(rig, "CREATE TABLE other (id INT PRIMARY KEY); DROP TABLE t").state == "stopped"
    rig.pipeline().resume("*.t")
    assert (len(rig.pipeline().run(once=True).dropped), rig.rows("t", "w")) == (1, [(1,)] * 3)


def test_healing_after_a_gap_leaves_the_kept_values(rig):
    start(rig, "keep")
    after(rig, "ALTER TABLE t DROP x")
    after(
        rig,
        "SET binlog_format = STATEMENT; DELETE FROM t WHERE id = 3; INSERT t VALUES (4, 4); SET binlog_format = ROW",
    )
    assert (rig.status("t").copies, rig.rows("t", "id", "x")) == (2, [(1, 10), (2, 20), (4, None)])
    assert differences_beside(rig, "x") == []


@pytest.mark.parametrize("edit", [{"schema_changes": "follow"}, {"columns": {"exclude": ["x"]}, "optional": True}])
def test_kept_column_goes_with_the_next_copy_under_follow_and_at_once_if_it_is_hidden(rig, edit):
    start(rig, "keep")
    after(rig, "ALTER TABLE t DROP x")
    rig.rules[0] |= edit
    if "columns" not in edit:
        assert (after(rig, "INSERT t VALUES (4, 4)").copies, "x" in rig.landed("t").column_names) == (1, True)
        rig.pipeline().resnapshot("*.t")
    assert (after(rig).copies, rig.differences()) == (2, [])
    assert ("purge" in [version.operation for version in rig.target("t").history]) == ("columns" in edit)


def test_hashed_column_stays_kept_when_its_rule_is_removed(rig):
    rig.usual = {"hash_key": "a key that is long enough to be taken"}
    start(rig, "keep", columns={"hash": ["x"]})
    after(rig, "ALTER TABLE t DROP x")
    hashes = rig.rows("t", "id", "x")
    del rig.rules[0]["columns"]
    assert (after(rig).state, rig.rows("t", "id", "x")) == ("live", hashes)
    assert [len(digest) for _, digest in hashes] == [64] * 3


@pytest.mark.parametrize(
    "mode", ["history", *(pytest.param(mode, marks=pytest.mark.slow) for mode in ("soft_delete", "append"))]
)
def test_history_keeps_the_name_and_a_new_copy_adds_no_version(rig, mode):
    start(rig, "keep", mode=mode)
    after(rig, "ALTER TABLE t DROP x; UPDATE t SET v = 1 WHERE id = 1")
    rows = rig.rows("t", "id", "x", "v")
    assert rows == [*[(1, 10, 0)] * (mode != "soft_delete"), (1, None, 1), (2, 20, 0), (3, 30, 0)]
    rig.pipeline().resnapshot("*.t")
    assert (after(rig).copies, rig.rows("t", "id", "x", "v")) == (2, rows)
    status = after(rig, "ALTER TABLE t ADD x INT DEFAULT 7")
    assert (status.state, set(rig.rows("t", "id", "x")) >= {(1, 7), (2, 7), (3, 7)}) == ("live", True)
    assert ((2, 20) in rig.rows("t", "id", "x")) == (mode != "soft_delete")


def test_merged_target_keeps_the_values_of_every_shard(rig):
    rig.rules = [{"match": "*.s*", "target": f"{rig.db.name}.shards", "schema_changes": "keep"}]
    for number in (1, 2):
        rig.db.fill(f"s{number}", 1, "id INT PRIMARY KEY, x INT", f"n, {number}")
    rig.pipeline().run(once=True)
    for script in ("ALTER TABLE s1 DROP x; UPDATE s2 SET x = 3", "ALTER TABLE s2 DROP x; INSERT s1 VALUES (2)"):
        rig.db.sql(script)
        rig.pipeline().run(once=True)
    assert rig.rows("shards", "id", "x") == [(1, 1), (1, 3), (2, None)]
    rig.pipeline().resnapshot("*.shards")
    assert {(table.state, table.copies) for table in rig.pipeline().run(once=True).tables} == {("live", 2)}
    assert rig.rows("shards", "id", "x") == [(1, 1), (1, 3), (2, None)]


@pytest.mark.parametrize(
    ("columns", "script", "cause"),
    [
        ("id INT, x INT, v INT", "ALTER TABLE t DROP x", "with no key"),
        (
            "id INT PRIMARY KEY, x INT, v INT",
            "ALTER TABLE t DROP x, DROP PRIMARY KEY, ADD PRIMARY KEY (id, v)",
            "keys are",
        ),
    ],
)
def test_table_stops_sooner_than_lose_values_that_it_cannot_match_to_rows(rig, columns, script, cause):
    start(rig, "keep", columns)
    status = after(rig, script)
    assert (status.state, cause in status.reason, len(set(rig.rows("t", "x")))) == ("stopped", True, 3)
    rig.rules[0]["schema_changes"] = "follow"
    assert (resumed(rig).state, rig.differences()) == ("live", [])
