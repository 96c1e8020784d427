"""Patterns that are to hide something and match nothing, and a file that comes to hide more."""

import pytest

from lakeflow_cdc.config.watch import HidesMoreError, require_current
from lakeflow_cdc.model.errors import TransientError
from lakeflow_cdc.model.names import SourceTable, TableName
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.rules.unmatched import hiding_keys, matched_keys, misses

CATALOG = {
    SourceTable("main", TableName("shop", table)): ["id", "email", "password_hash"]
    for table in ("customer", "orders", "staff", "staff_pay")
}
FILE = """\
version: 1
name: p
sources: {main: {type: mysql, host: h, user: u, include: shop.*, exclude: [shop.tmp]}}
sink: {path: l}
rules:
  - {match: shop.a, columns: {exclude: [x, y]}}
"""


def config(exclude=(), rules=()):
    source = {"type": "mysql", "host": "h", "user": "u", "include": "shop.*", "exclude": exclude}
    keys = {"version": 1, "name": "p", "sources": {"main": source}, "sink": {"path": "l"}}
    return load(keys | {"rules": rules, "hash_key": "k"})


def refusals(**keys):
    return [miss.cause.partition(". ")[2] for miss in misses(config(**keys), CATALOG) if miss.key and miss.is_error]


@pytest.mark.parametrize(
    ("entry", "nearest"),
    [
        ("shop.staf", "shop.staff"),
        ("shop.Orders", "shop.orders"),
        ("shop.staf_p*", "shop.staff_pay"),
        ("shop.staff", None),
        ("shop.tmp_*", None),
        ({"match": "shop.staf", "optional": "true"}, None),
    ],
)
def test_exclusion_that_matches_nothing_is_refused_if_it_is_exact_or_close(entry, nearest):
    assert refusals(exclude=[entry]) == ([f"The nearest table is {nearest}."] if nearest else [])


@pytest.mark.parametrize(
    ("rule", "nearest"),
    [
        ({"match": "shop.customers", "columns": {"hash": "email"}}, "table is shop.customer"),
        ({"match": r"re:shop\.order", "where": "id > 1"}, "table is shop.orders"),
        (
            {"match": "main:shop.staf", "target": [{"target": "a.b", "columns": {"include": "id"}}]},
            "table is shop.staff",
        ),
        ({"match": "shop.*", "columns": {"hash": "e_mail"}}, "column is email"),
        ({"match": "shop.*", "columns": {"exclude": "pasword*"}}, "column is password_hash"),
        ({"match": "shop.*", "columns": {"exclude": "card_*"}}, None),
        ({"match": "shop.customers", "columns": {"hash": "email"}, "optional": True}, None),
        ({"match": "shop.customers", "mode": "history"}, None),
    ],
)
def test_rule_that_hides_and_matches_nothing_is_refused(rule, nearest):
    assert refusals(rules=[rule]) == ([f"The nearest {nearest}."] if nearest else [])


def test_only_what_has_matched_is_remembered():
    right = {"match": "shop.orders", "columns": {"exclude": "email"}}
    wrong = [{"match": "shop.absent", "columns": {"exclude": "email"}}, right | {"columns": {"exclude": "card_*"}}]
    found = matched_keys(config(["shop.staff", "shop.tmp_*"], [right, *wrong]), CATALOG)
    assert found == hiding_keys(config(["shop.staff"], [right]))


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("[x, y]", "[x, y, z]", HidesMoreError),
        ("[x, y]}", "[x, y]}, where: x > 1", HidesMoreError),
        ("shop.a", "shop.*", HidesMoreError),
        ("[shop.tmp]", "[shop.tmp, shop.a]", HidesMoreError),
        ("[x, y]}", "[x, y], hash: z}", TransientError),  # with no key for it
        ("[x, y]", "[x, y, z", TransientError),
        (FILE, "", TransientError),
        ("[x, y]", "[x]", None),
        ("[x, y]}", "[x, y]}, mode: history", None),
        ("user: u", "usr: u", None),
        ("[x, y]}", "[x, y]}, mode: histroy", None),
        ("[x, y]}", "[x, y]}, were: x > 1", TransientError),
        ("[x, y]}", "[x, y]}, target: [{target: a.b, colums: {hash: z}}]", TransientError),
        ("version: 1", "version: [1", None),
    ],
)
def test_job_goes_on_only_while_its_file_hides_no_more_than_it_does(old, new, error, tmp_path):
    (file := tmp_path / "pipeline.yaml").write_text(FILE)
    running = load(file)
    file.write_text(FILE.replace(old, new))
    if error:
        with pytest.raises(error):
            require_current(running)
    else:
        assert require_current(running) is None
