"""Which rows stand for all earlier time under `history_from: beginning`."""

from datetime import UTC, datetime

BEGINNING = datetime(1900, 1, 1, tzinfo=UTC)


def test_only_the_first_copy_of_each_shard_starts_at_the_beginning(rig):
    db = rig.db
    rig.rules = [{"match": "*.t_*", "target": f"{db.name}.t", "mode": "history", "history_from": "beginning"}]
    db.fill("t_1", 1)
    rig.pipeline().run(once=True)
    db.fill("t_2", 1)
    db.sql("UPDATE t_1 SET v = 1; INSERT INTO t_1 VALUES (2, 0)")
    rig.pipeline().run(once=True)
    db.sql("RENAME TABLE t_2 TO t_3; SET sql_log_bin = 0; INSERT INTO t_1 VALUES (3, 0)")
    rig.pipeline().resnapshot(f"{db.name}.t_1")
    assert not rig.pipeline().run(once=True).stopped
    rows = rig.rows("t", "_cdc_source", "id", "v", "_cdc_valid_from")
    assert [(source[-1], key, value, start == BEGINNING) for source, key, value, start in rows] == [
        ("1", 1, 0, True),
        ("1", 1, 1, False),
        ("1", 2, 0, False),
        ("1", 3, 0, False),
        ("2", 1, 0, True),
        ("3", 1, 0, False),
    ]


def test_key_stops_a_new_or_live_table_of_another_mode_and_costs_no_copy(rig):
    rig.db.fill("live", 1)
    rig.pipeline().run(once=True)
    rig.db.fill("new", 1)
    stopped = rig.pipeline(rules=[{"match": "*", "history_from": "beginning"}]).run(once=True).stopped
    assert ["`history_from` is for `mode: history`" in table.reason for table in stopped] == [True, True]
    assert [(table.state, table.copies) for table in rig.pipeline().run(once=True).tables] == [("live", 1)] * 2


def test_refused_rewrite_ends_with_no_copy_when_the_rule_is_put_back(rig):
    rig.db.fill("t", 1)
    rig.rules = [{"match": "*.t", "mode": "history"}]
    rig.pipeline().run(once=True)
    hiding_the_key = [rig.rules[0] | {"columns": {"exclude": "id"}}]
    [stopped] = rig.pipeline(rules=hiding_the_key).run(once=True).stopped
    assert "id is part of its key" in stopped.reason
    rig.db.sql("UPDATE t SET v = 1")
    assert [(table.state, table.copies) for table in rig.pipeline().run(once=True).tables] == [("live", 1)]
    assert rig.rows("t", "v") == [(0,), (1,)]
