"""Rules that are wrong, rules that change, and the examples in conf/."""

import json
import logging
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from lakeflow_cdc import Pipeline
from tests.support.database import Database
from tests.support.sinks import on_iceberg

FAULTS = {
    "no included table matches": {"match": "*.absent"},
    "has a column snn": {"columns": {"exclude": "snn"}},
    "cannot be excluded or hashed. ": {"columns": {"exclude": "id"}},
    "id is part of its key": {"columns": {"hash": "ID"}},
    "`derive.d` does not analyse": {"derive": {"d": "absent + 1"}},
    "`where` does not analyse": {"where": "v > 0", "columns": {"exclude": "v"}},
    "does not analyse: [PARSE": {"where": "v >"},
    "does not analyse: [NESTED": {"derive": {"d": "sum(v)"}},
    "`derive.r` is not deterministic": {"derive": {"r": "uuid()"}},
    "`derive.n` is not deterministic": {"derive": {"n": "date_add(current_date, v)"}},
    "`where` is not deterministic": {"where": "DATE 'today' > make_date(v, 1, 1)"},
    "not true or false": {"where": "v + 1"},
    "the name V is taken": {"derive": {"V": "1"}},
    "type void": {"derive": {"d": "NULL"}},
    "`history` needs one": {"mode": "history", "key": []},
    "the keys are (v) and (id)": {"match": "*.k_*", "target": "all.keys"},
    "no type holds v as both string and int": {"match": "*.v_*", "target": "all.types"},
}


def test_check_refuses_each_fault_with_its_line(rig):
    for table in [*(f"t{index}" for index in range(len(FAULTS))), "k_1", "v_1"]:
        rig.db.fill(table, 1)
    rig.db.sql("CREATE TABLE k_2 (id INT, v INT PRIMARY KEY); CREATE TABLE v_2 (id INT PRIMARY KEY, v TEXT)")
    rules = [{"match": f"*.t{index}"} | rule for index, rule in enumerate(FAULTS.values())]
    fine = {"match": "*.t0", "where": "'now()' <> 'today' AND `v` < 5", "derive": {"l": "array(v)", "s": "1S"}}
    view = {"target": "all.view", "sql": f"SELECT absent FROM {rig.db.name}.t0"}
    file = rig.folder / "pipeline.yaml"
    lines = [f"{key}: {json.dumps(value)}" for key, value in rig.settings(hash_key="k").items() if key != "rules"]
    listed = [f"- {json.dumps(rule)}" for rule in [*rules, fine]]
    file.write_text("\n".join([*lines, "rules:", *listed, "views:", f"- {json.dumps(view)}"]))
    problems = [
        f"{problem.cause} {problem.fix}"
        for problem in Pipeline(file, rig.spark).check().problems
        if problem.severity != "warning"
    ]
    for line, text in [*enumerate(FAULTS, len(lines) + 2), (len(lines) + len(listed) + 3, "UNRESOLVED_COLUMN")]:
        assert [text in problem for problem in problems if f"line {line}:" in problem] == [True], (text, problems)
    assert len(problems) == len(FAULTS) + 1
    assert not (rig.folder / "lake").exists()


@on_iceberg
@pytest.mark.slow
def test_expression_that_fails_on_a_row_stops_its_table_and_names_the_key_only_if_asked(rig, caplog):
    db = rig.db
    caplog.set_level(logging.DEBUG, "lakeflow_cdc")
    for table in ("t_1", "t_2", "t_3"):
        db.fill(table, 5, "id INT, part CHAR(3), v INT, PRIMARY KEY (id, part)", "n, 'a''b', 1")
    db.sql("UPDATE t_3 SET v = 0 WHERE id = 2")
    pipeline = rig.pipeline(rules=[{"match": "*", "target": f"{db.name}.every", "derive": {"share": "1 / v"}}])
    pipeline.run(once=True)
    db.sql("UPDATE t_1 SET v = 2; UPDATE t_2 SET v = id - 4")
    reasons = {table.table[-3:]: table.reason for table in pipeline.run(once=True).stopped}
    assert list(reasons) == ["t_2", "t_3"]
    assert all("[DIVIDE_BY_ZERO] on a row at 000:" in reason and "id =" not in reason for reason in reasons.values())
    # A shard is tried with the others and then alone, so its key may come twice.
    assert {
        (record.levelname, record.message.partition("row with ")[2])
        for record in caplog.records
        if "id =" in record.message
    } == {("DEBUG", f'id = {key}, part = "a\'b"') for key in (2, 4)}
    assert set(rig.rows("every", "_cdc_source", "share")) == {
        (f"main.{db.name}.t_1", 0.5),
        (f"main.{db.name}.t_2", 1.0),
    }


@pytest.mark.slow
@on_iceberg
def test_changed_rule_costs_a_mirror_a_copy_and_stops_a_table_with_history(rig):
    db = rig.db
    for table in ("mirror", "past", "same"):
        db.fill(
            table,
            2,
            "id INT PRIMARY KEY, v INT, w INT" if table != "same" else "id INT PRIMARY KEY, x INT, y INT",
            "n, n, n",
        )
    history = {"match": "*.past", "mode": "history"}
    rig.pipeline(rules=[history]).run(once=True)
    changed = rig.pipeline(
        rules=[history, {"match": "*", "columns": {"exclude": "w"}}, {"match": "*.mirror", "where": "v > 1"}]
    )
    db.sql("UPDATE mirror SET w = 0; UPDATE past SET v = -v WHERE id = 1")
    changed.capture(once=True)
    assert [table.state for table in changed.apply(once=True).tables] == ["recopying", "stopped", "live"]
    assert rig.rows("mirror", "w") == [(1,), (2,)]
    changed.resnapshot(f"{db.name}.past")
    assert [(table.state, table.copies) for table in changed.run(once=True).tables] == [
        ("live", 2),
        ("stopped", 1),
        ("live", 1),
    ]
    assert (rig.landed("mirror").column_names[:3], rig.rows("mirror", "v")) == (["id", "v", "_cdc_position"], [(2,)])
    # With the rule put back, Kafka lacks the column, so the difference is found by a copy.
    restored = rig.pipeline(rules=[history, {"match": "*.mirror", "mode": "soft_delete"}])
    assert [(table.state, table.copies) for table in restored.run(once=True).tables] == [
        ("live", 3),
        ("live", 2),
        ("live", 1),
    ]
    assert rig.rows("past", "v", "w") == [(-1, 1), (1, 1), (2, 2)]
    assert rig.rows("mirror", "w", "_cdc_deleted") == [(0, False)] * 2


ORDERS = "id INT PRIMARY KEY, customer_id INT, total DECIMAL(9,2), status CHAR(9), created_at DATETIME"
ORDER = "n, 1, 5, IF(n = 1, 'test', 'paid'), '2026-03-01 12:00'"
EXAMPLES = {
    "whole-database": ("SELECT orders, revenue FROM reports.daily_revenue", [(2, 10)]),
    "shards": ("SELECT region, COUNT(*) FROM sales.orders GROUP BY 1 ORDER BY 1", [("eu", 2), ("us", 2)]),
    "history-with-masking": ("SELECT length(email), _cdc_valid_to FROM history.customers", [(64, None)]),
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_example(rig, example, monkeypatch):
    server = rig.db.server
    for name in ("shop", "shop_0", "shop_1"):
        server.sql(f"DROP DATABASE IF EXISTS {name}")
        db = Database.create(server, name)
        db.fill("orders", 2, ORDERS, ORDER)
        db.fill(
            "customers", 1, "id INT PRIMARY KEY, email TEXT, password_hash TEXT, country CHAR(2)", "n, 'a', 'b', 'NO'"
        )
    monkeypatch.setenv("HASH_KEY", "a key")
    settings = YAML(typ="safe").load(Path(__file__).parents[2] / "conf" / f"{example}.yaml")
    for source in settings["sources"].values():
        source |= {key: value for key, value in rig.db.settings.items() if key != "include"}
    here = rig.settings()
    pipeline = Pipeline(
        settings
        | {key: here[key] for key in ("name", "kafka")}
        | {"sink": settings["sink"] | {"path": here["sink"]["path"]}},
        rig.spark,
    )
    assert pipeline.check().problems == ()
    assert {table.state for table in pipeline.run(once=True).tables} == {"live"}
    query, answer = EXAMPLES[example]
    assert [tuple(row.values()) for row in pipeline.sql(query).to_pylist()] == answer
