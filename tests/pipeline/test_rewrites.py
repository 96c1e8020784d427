"""Edits to a rule that are carried out on the rows in the target: hiding more of a history, and `history_from`."""

import hmac
from datetime import UTC, datetime

import pytest

from tests.support.crashes import crash_at
from tests.support.scenarios import SharedPipeline, apply_and_die, by_target, capture, snapshot
from tests.support.traces import files_with

KEY, BEGINNING = "a key", datetime(1900, 1, 1, tzinfo=UTC)
MODES = ("history", "soft_delete", "append")
TYPED = {
    "n": ("INT", "-7 * n"),
    "big": ("BIGINT UNSIGNED", "18446744073709551615"),
    "price": ("DECIMAL(6,2)", "1.5"),
    "ratio": ("FLOAT", "0.1"),
    "flag": ("BIT(1)", "1"),
    "raw": ("VARBINARY(4)", "X'00FF'"),
    "born": ("DATE", "IF(n = 1, '1985-00-00', '1000-03-01')"),
    "seen": ("DATETIME(3)", "'2026-03-01 12:00:00.5'"),
    "stamp": ("TIMESTAMP NULL", "'2026-03-01 12:00:00'"),
    "doc": ("JSON", "JSON_ARRAY(n)"),
    "token": ("CHAR(64)", "REPEAT('a', 64)"),
}

shared = SharedPipeline(sinks=["iceberg"], slow_sinks=["delta"], hash_key=KEY)


def hashed(value):
    return hmac.new(KEY.encode(), str(value).encode(), "sha256").hexdigest()


def traces(rig, text):
    return files_with(text, rig.folder) + [path for path in rig.folder.rglob("*") if text in path.name]


def states(status):
    return {(table.reason if table.state == "stopped" else table.state, table.copies) for table in status.tables}


def die_after_a_rewrite(pipeline):
    with crash_at("apply.rewritten"):
        pipeline.apply(once=True)


@shared.scenario
@pytest.mark.slow
def test_past_is_hidden_as_if_it_always_had_been_through_crashes_and_changes_in_kafka(rig):
    db, secret = rig.db, "s3cr3t"
    columns = ", ".join(f"{name} {kind}" for name, (kind, _) in TYPED.items())
    db.sql("CREATE TABLE t (id INT PRIMARY KEY, `e.mail` VARCHAR(20), ssn VARCHAR(20), " + columns + ")")
    values = ", ".join(value for _, value in TYPED.values())
    db.sql(
        f"SET sql_mode = ''; INSERT INTO t SELECT n, CONCAT('{secret}', n), '{secret}', {values} "
        "FROM (SELECT 1 AS n UNION SELECT 2 UNION SELECT 3) s; ALTER TABLE t ADD loud VARCHAR(30) AS (UPPER(ssn))"
    )
    derive = {"start": "LEFT(`e.mail`, 7)", "twice": "id * 2"}
    hiding = {"columns": {"hash": ["e.mail", *TYPED], "exclude": "ssn"}, "derive": derive}
    showing = {"derive": derive | {"ssn_again": "ssn"}}

    def rules(edited):
        always = [{"target": f"{db.name}.always_{mode}", "mode": mode} | hiding for mode in MODES]
        return [{"match": "*.t", "target": always + [{"target": f"{db.name}.{m}", "mode": m} | edited for m in MODES]}]

    rig.rules = rules(showing)
    yield
    db.sql(f"UPDATE t SET `e.mail` = '{secret}!' WHERE id = 2; DELETE FROM t WHERE id = 3")
    yield capture
    yield apply_and_die
    db.sql("UPDATE t SET n = NULL WHERE id = 2")
    yield capture
    assert "_cdc_text_born" in rig.landed("history").column_names
    rig.rules = rules(hiding)
    fixes = [problem.fix for problem in rig.pipeline().check().problems if db.name in problem.cause]
    assert sum("rewrites its rows" in fix for fix in fixes) == len(MODES)
    yield snapshot
    yield die_after_a_rewrite
    db.sql("UPDATE t SET n = 5 WHERE id = 2")
    assert states((yield)) == {("live", 1)}
    for mode in MODES:
        assert rig.landed(mode).schema == rig.landed(f"always_{mode}").schema
        names = ["id", "e.mail", *TYPED, *derive, "_cdc_op"]
        assert rig.rows(mode, *names) == rig.rows(f"always_{mode}", *names), mode
    first, second, changed = (hashed(secret + end) for end in "12!")
    assert rig.rows("history", "id", "e.mail", "n") == sorted(
        [
            (1, first, hashed(-7)),
            (2, second, hashed(-14)),
            (2, changed, hashed(-14)),
            (2, changed, None),
            (2, changed, hashed(5)),
            (3, hashed(f"{secret}3"), hashed(-21)),
        ],
        key=repr,
    )
    assert [traces(rig, text) for text in (secret, secret.upper(), "1985-00-00")] == [[], [], []]


@shared.scenario
@pytest.mark.slow
def test_merged_target_is_rewritten_with_its_dropped_and_renamed_shards_and_their_dropped_columns(rig):
    db, phone = rig.db, 987654320
    for table, kind in (("t_1", "DECIMAL(11,1)"), ("t_2", "DECIMAL(12,2)"), ("t_3", "BIGINT"), ("t_4", "BIGINT")):
        db.fill(table, 1, f"id INT PRIMARY KEY, phone {kind}, mail VARCHAR(20)", f"n, {phone}, 'm3rg3d'")
    rule = {"match": "*.t_*", "target": f"{db.name}.t", "mode": "history"}
    rig.rules = [rule]
    yield
    db.sql("DROP TABLE t_3; RENAME TABLE t_4 TO t_5; ALTER TABLE t_1 DROP mail")
    yield
    before = len(rig.landed("t"))
    rig.rules = [rule, {"match": "*.t_1", "columns": {"hash": "phone"}}]
    [stopped] = (yield).stopped
    assert "Give all shards the same rule" in stopped.reason
    rig.rules = [rule | {"columns": {"hash": ["phone", "mail"]}, "history_from": "beginning"}]
    assert states((yield)) == {("live", 1)}
    db.sql("UPDATE t_1 SET id = 2")
    yield
    rows = rig.rows("t", "_cdc_source", "id", "phone", "mail", "_cdc_dropped_mail", "_cdc_valid_from")
    mail = hashed("m3rg3d")
    assert len(rows) == before + 1
    assert [(source[-1], *values, start == BEGINNING) for source, *values, start in rows if source[-1] != "4"] == [
        ("1", 1, hashed(f"{phone}.0"), None, mail, True),
        ("1", 2, hashed(f"{phone}.0"), None, None, False),
        ("2", 1, hashed(f"{phone}.00"), mail, None, True),
        ("3", 1, hashed(phone), mail, None, True),
        ("5", 1, hashed(phone), mail, None, False),
    ]
    assert [(row[3], row[5]) for row in rows if row[0][-1] == "4"] == [(mail, BEGINNING)]
    assert traces(rig, "m3rg3d") + traces(rig, str(phone)) == []


@shared.scenario
@pytest.mark.slow
def test_history_from_covers_the_initial_snapshot_and_can_be_changed_both_ways(rig):
    db = rig.db
    db.fill("t", 2)

    def rules(edited):
        early = {"history_from": "beginning"}
        keys = {"fast": early, "spark": early | {"where": "TRUE"}, "edited": {"history_from": edited}}
        return [{"match": "*.t", "mode": "history", "target": [{"target": f"{db.name}.{t}"} | keys[t] for t in keys]}]

    def early(target):
        return [(key, v) for key, v, start in rig.rows(target, "id", "v", "_cdc_valid_from") if start == BEGINNING]

    rig.rules = rules("copy")
    yield
    db.sql("UPDATE t SET v = 1 WHERE id = 1; INSERT INTO t VALUES (3, 0)")
    yield
    db.sql("SET sql_log_bin = 0; INSERT INTO t VALUES (4, 0)")
    rig.pipeline().resnapshot(f"{db.name}.t")
    yield
    assert [early("fast"), early("spark"), early("edited")] == [[(1, 0), (2, 0)], [(1, 0), (2, 0)], []]
    assert BEGINNING in rig.landed_without_spark("fast")["_cdc_valid_from"].to_pylist()
    spans = ("id", "v", "_cdc_position", "_cdc_valid_from", "_cdc_valid_to")
    before = rig.rows("edited", *spans)
    rig.rules = rules("beginning")
    assert states((yield)) == {("live", 2)}
    assert (early("edited"), len(rig.landed("edited"))) == ([(1, 0), (2, 0)], 5)
    rig.rules = rules("copy")
    assert states((yield)) == {("live", 2)}
    assert rig.rows("edited", *spans) == before


@shared.scenario
@pytest.mark.slow
def test_partition_column_and_kept_column_are_hidden_and_views_follow(rig):
    db = rig.db
    db.fill("t", 2, "id INT PRIMARY KEY, zip INT, old VARCHAR(9), gone VARCHAR(9)", "n, 76543210, 'k3pt', 'k3pt'")
    rule = {"match": "*.t", "mode": "soft_delete", "schema_changes": "keep"}
    rig.rules = [rule | {"partition_by": ["zip"]}]
    rig.views = [{"target": f"{db.name}.v", "sql": f"SELECT * FROM {db.name}.t"}]
    yield
    db.sql("DELETE FROM t WHERE id = 1; ALTER TABLE t DROP old, DROP gone")
    yield
    rig.rules = [rule | {"columns": {"hash": "old", "exclude": ["zip", "gone"]}, "optional": True}]
    assert states((yield)) == {("live", 1)}
    db.sql("INSERT INTO t VALUES (3, 76543210)")
    assert states((yield)) == {("live", 1)}
    wanted = [(1, hashed("k3pt"), True), (2, hashed("k3pt"), False), (3, None, False)]
    assert rig.rows("t", "id", "old", "_cdc_deleted") == rig.rows("v", "id", "old", "_cdc_deleted") == wanted
    assert traces(rig, "76543210") + traces(rig, "k3pt") == []


@shared.scenario
@pytest.mark.slow
def test_column_that_was_hashed_once_is_not_hashed_again_and_can_be_excluded(rig):
    db, rule = rig.db, {"match": "*.t", "mode": "history"}
    db.fill("t", 1, "id INT PRIMARY KEY, mail VARCHAR(9)", "n, 'tw1c3'")
    rig.rules = [rule | {"columns": {"hash": "mail"}}]
    yield
    rig.rules = [rule]
    rig.pipeline().resume(f"{db.name}.t")
    yield
    rig.rules = [rule | {"columns": {"hash": "mail"}}]
    [stopped] = (yield).stopped
    assert "Some values of mail look like hashes" in stopped.reason
    rig.rules = [rule | {"columns": {"exclude": "mail"}}]
    rig.pipeline().resume(f"{db.name}.t")
    assert states((yield)) == {("live", 2)}
    assert (rig.rows("t", "id"), traces(rig, "tw1c3")) == ([(1,), (1,)], [])


@shared.scenario
@pytest.mark.needs("silent-cascades")
def test_cascaded_changes_go_and_a_gap_waits_for_the_rewrite(rig):
    db, rule = rig.db, {"match": "*.c", "mode": "history"}
    db.fill("p", 2)
    key = "FOREIGN KEY (v) REFERENCES p (id) ON DELETE CASCADE"
    db.fill("c", 2, f"id INT PRIMARY KEY, v INT, mail VARCHAR(9), {key}", "n, n, 'c4sc4d3'")
    rig.rules = [rule]
    yield
    db.sql("DELETE FROM p WHERE id = 1")
    yield
    db.sql("SET sql_log_bin = 0; UPDATE c SET mail = 'new'")
    rig.pipeline().resnapshot(f"{db.name}.c")
    rig.rules = [rule | {"columns": {"hash": "mail"}}]
    assert by_target((yield), "copies") == {"p": 1, "c": 2}
    assert {*rig.rows("c", "id", "mail")} == {(1, hashed("c4sc4d3")), (2, hashed("c4sc4d3")), (2, hashed("new"))}
    assert traces(rig, "c4sc4d3") == []
