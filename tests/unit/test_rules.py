"""What the rules come to for a table."""

import pytest

from lakeflow_cdc import ConfigError
from lakeflow_cdc.model.names import SourceTable, TableName
from lakeflow_cdc.model.schema.layout import Layout, Partition
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.rules.matching import matches
from lakeflow_cdc.rules.routing import layout_of, may_merge, routes_of, rule_of
from tests.support.changes import ROUTE, TABLE


def config(*rules, include="*", sources=("main",), **more):
    source = {"type": "mysql", "host": "h", "user": "u", "include": include}
    return load(
        {"version": 1, "name": "p", "sources": dict.fromkeys(sources, source), "sink": {"path": "l"}, "rules": rules}
        | more
    )


@pytest.mark.parametrize(
    ("match", "matched"),
    [
        ("shop.t", True),
        ("main:shop.*", True),
        ("other:shop.*", False),
        ("main*", False),
        (r"re:shop\.[st]", True),
        ("re:shop", False),
        (r"re:main:.*", True),
    ],
)
def test_match(match, matched):
    assert matches(config({"match": match}).rules[0], TABLE) == matched


def test_later_rules_override_key_by_key():
    rules = config(
        {"match": "*", "table_properties": {"a": 1, "b": 1}, "partition_by": "k", "cluster_by": ["k"]},
        {"match": "shop.t", "table_properties": {"b": 2}, "cluster_by": []},
        {"match": "shop.other", "partition_by": ["v"]},
    )
    assert layout_of(rules, ROUTE) == Layout({"a": "1", "b": "2"}, (Partition("k"),), ())


def test_entry_comes_between_its_rule_and_later_ones_and_hiding_adds_up():
    entry = {"target": "x.b", "mode": "append", "where": "2", "columns": {"exclude": "b"}}
    rules = config(
        {
            "match": "*",
            "target": "ignored.{table}",
            "columns": {"exclude": "a", "hash": "h*"},
            "derive": {"d": "1", "e": "1"},
        },
        {"match": "shop.t", "target": ["x.a", entry], "mode": "history", "columns": {"include": ["a", "b", "H1"]}},
        {"match": "shop.*", "where": "3", "derive": {"d": "2"}},
        hash_key="k",
    )
    first, second = (rule_of(rules, route) for route in routes_of(rules, TABLE))
    assert [(rule.mode, rule.where, dict(rule.derive)) for rule in (first, second)] == [
        (mode, "3", {"d": "2", "e": "1"}) for mode in ("history", "append")
    ]
    assert [[rule.mask.hiding(name) for name in ("A", "b", "h1", "h2")] for rule in (first, second)] == [
        ["exclude", None, "hash", "exclude"],
        ["exclude", "exclude", "hash", "exclude"],
    ]
    assert rule_of(rules, ROUTE) is None


def test_later_rule_that_names_the_same_target_keeps_what_an_entry_hides():
    entry = {"target": "x.t", "columns": {"exclude": "v"}}
    rules = config({"match": "shop.t", "target": [entry]}, {"match": "shop.*", "target": "x.{table}"})
    assert [rule_of(rules, route).mask.hiding("v") for route in routes_of(rules, TABLE)] == ["exclude"]


def test_names_that_fill_a_target_stay_text():
    rules = config({"match": r"re:(?P<kind>[a-z]+)_\d+\..*", "target": "{source}_{kind}.{database}_{table}"})
    [route] = routes_of(rules, SourceTable("main", TableName("shop_7", "a.{kind}\\1")))
    assert route.target == TableName("main_shop", "shop_7_a.{kind}\\1")


@pytest.mark.parametrize(
    ("match", "target", "settings", "merged"),
    [
        ("shop.t", "x.y", {}, False),
        ("shop.t", "x.y", {"sources": ("main", "other")}, True),
        ("main:shop.t", "x.y", {"sources": ("main", "other")}, False),
        ("shop.t", "{source}.y", {"sources": ("main", "other")}, False),
        ("shop*.t", "x.y", {}, True),
        ("shop.*", "x.{table}", {}, False),
        ("*", "x.{table}", {}, True),
        ("*", "x.{table}", {"include": "shop.*"}, False),
        ("*", "x.{table}", {"include": ["shop.*", "other.*"]}, True),
        ("*", "{database}.y", {"include": "shop.*"}, True),
        (r"re:shop\.t", "x.y", {}, False),
        (r"re:shop\d*\.t", "x.y", {}, True),
        (r"re:shop\.t|other\.t", "x.y", {}, True),
        (r"re:(?P<d>sh(op|ip))\.(?P<t>[^)]+)", "{d}.{t}", {}, False),
        (r"re:(?P<d>sh(op|ip))\.(?P<t>.+)", "x.{t}", {}, True),
        (r"re:shop\.(?P<t>[a-z]+)(_\d+)?", "x.{t}", {}, True),
    ],
)
def test_target_is_merged_from_the_start_if_another_table_could_come(match, target, settings, merged):
    rules = config({"match": match, "target": target}, **settings)
    assert [may_merge(rules, route) for route in routes_of(rules, TABLE)] == [merged]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"target": "orders"}, "with one dot"),
        ({"target": "a.{shard}"}, r"\{shard\}, which is no placeholder"),
        ({"target": "a._cdc_status"}, "own"),
        ({"target": []}, "empty"),
        ({"target": ["a.b", "A.b"]}, "twice"),
        ({"target": [{"target": "a.b", "key": "id"}]}, "Move it up"),
        ({"target": [{"target": "a.b", "mod": "append"}]}, "nearest known key is `mode`"),
        ({"columns": {"exlude": "a"}}, "nearest known key is `exclude`"),
        ({"columns": {"hash": "a"}}, "hash_key"),
        ({"mode": "scd2"}, "'history'"),
    ],
)
def test_refusals(rule, message):
    with pytest.raises(ConfigError, match=message):
        config({"match": "*"} | rule)
