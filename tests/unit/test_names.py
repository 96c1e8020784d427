"""Names and values stay what they are, in globs, in labels and in SQL."""

import pytest

from lakeflow_cdc import ConfigError
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.names import Selection, SourceTable, TableName
from lakeflow_cdc.model.text.globs import is_close_to_table, may_match_in
from lakeflow_cdc.model.text.spark_sql import quote
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.rules.matching import matches

NAMES = [("shop", "a[1]"), ("shop", "a1"), ("shop.private", "t"), ("shop", "private.t"), ("shop", "*"), ("sh`op", "[")]


def config(**keys):
    source = {"type": "mysql", "host": "h", "user": "u", "include": "*"}
    return load({"version": 1, "name": "p", "sources": {"main": source}, "sink": {"path": "l"}} | keys)


@pytest.mark.parametrize(
    ("glob", "matched"),
    [
        ("shop.a[1]", [0, 1]),
        ("shop.`a[1]`", [0]),
        ("`shop`.`a1`", [1]),
        ("shop.*", [0, 1, 3, 4]),
        ("shop.private.*", [2, 3]),
        ("`shop.private`.*", [2]),
        ("shop[.]private.t", [2]),
        ("*.t", [2]),
        ("shop.[*]", [4]),
        ("`sh``op`.[", [5]),
        ("shop*", [0, 1, 2, 3, 4]),
    ],
)
def test_glob_means_the_same_in_include_exclude_and_match(glob, matched):
    names, [rule] = [TableName(*name) for name in NAMES], config(rules=[{"match": glob}]).rules
    wanted = [names[index] for index in matched]
    assert [name for name in names if name in Selection((glob,))] == wanted
    assert [name for name in names if name not in Selection(("*", "shop.`*`"), (glob,))] == wanted
    assert [name for name in names if matches(rule, SourceTable("main", name))] == wanted
    assert all(may_match_in(glob, name.database) for name in wanted)


def test_every_name_can_be_written_exactly():
    names = [TableName(*name) for name in NAMES]
    assert [[other for other in names if other in Selection.only(name)] for name in names] == [[name] for name in names]


@pytest.mark.parametrize(
    ("glob", "table", "close"),
    [
        ("shop.staf_*", "staff_pay", True),
        ("shop.Staff*", "staff", True),
        ("shpo.secret_*", "secret_keys", True),
        ("*.audit_lgo*", "audit_log", True),
        ("shop.tmp_*", "orders", False),
        ("shop.t_*", "tax", False),
        ("archive.*", "orders", False),
    ],
)
def test_glob_is_close_to_a_name_that_it_misses_by_a_slip(glob, table, close):
    assert is_close_to_table(glob, "shop", table) == close


def test_doubled_dollar_stands_for_itself():
    assert config(spark={"conf": {"a": "$${HOME} $$ $"}}).spark.conf == {"a": "${HOME} $$ $"}


@pytest.mark.parametrize(
    ("sql", "value", "wanted"),
    [
        ("a = '${V}'", "eu", "a = 'eu'"),
        ("a = '${V}'", "' OR '' = '", r"a = '\u0027 OR \u0027\u0027 = \u0027'"),
        ('a = "x${V}"', '\\"', r'a = "x\u005c\u0022"'),
        ("a = '${V}'", "${env:HOME}", r"a = '\u0024{env:HOME}'"),
        ("a = '$${V}'", "", r"a = '\u0024{V}'"),
        ("a > 1-${V}", "-7", "a > 1- -7"),
        ("`${V}` > ${V} -- it's ${V}", "1", "`1` > 1 -- it's"),
    ],
)
def test_reference_in_sql_is_one_value(sql, value, wanted, monkeypatch):
    monkeypatch.setenv("V", value)
    found = config(rules=[{"match": "*", "where": sql, "derive": {"d": sql}}], views=[{"target": "a.b", "sql": sql}])
    assert (found.rules[0].where, found.rules[0].derive["d"], found.views[0].sql) == (wanted,) * 3


@pytest.mark.parametrize("sql", ["a = ${V}", "`${V}` = 1", "a = r'${V}'"])
def test_reference_that_would_become_sql_is_refused(sql, monkeypatch):
    monkeypatch.setenv("V", "1 OR `s3cr3t` = ''")
    with pytest.raises(ConfigError, match=r"rules\.0\.where") as refusal:
        config(rules=[{"match": "*", "where": sql}])
    assert "s3cr3t" not in str(refusal.value)


def test_error_that_quotes_an_expression_shows_the_reference_and_not_its_value(monkeypatch):
    monkeypatch.setenv("SALT", "s3cr3t")
    found = config(rules=[{"match": "*", "derive": {"d": "sha2(a || '${SALT}', 256)"}}])
    assert found.redacted('Cannot resolve "concat(a, s3cr3t)"') == 'Cannot resolve "concat(a, ${SALT})"'


def test_name_that_spark_would_expand_reaches_no_sql():
    with pytest.raises(TableError, match="variable"):
        quote("${env:HOME}")
