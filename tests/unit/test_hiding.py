"""What capture takes out, and what apply makes of the rest."""

import hmac
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from pydantic import SecretStr

from lakeflow_cdc.apply.altering import obstacle
from lakeflow_cdc.capture.hiding import Hider
from lakeflow_cdc.model.alterations import Alteration, Origin
from lakeflow_cdc.model.cascades import Cause
from lakeflow_cdc.model.changes import Actions, Changes, Segment
from lakeflow_cdc.model.masks import Mask
from lakeflow_cdc.model.position import Cursor
from lakeflow_cdc.model.rules import Landing, TableRule
from lakeflow_cdc.model.schema import Column
from lakeflow_cdc.rules.masking import Masker
from tests.support.changes import NAME, SCHEMA, TIME, at, copy_of, images

MASKER, EMPTY = Masker(SecretStr("k"), lambda rows: rows), Segment((), (), Cursor(at(9)), TIME)


def hider_of(*masks, saved=()):
    return Hider(lambda _: masks, MASKER, str.split, saved)


def sent(hider, *names):
    rows = pa.table({name: [1] for name in names})
    return hider.hide(replace(EMPTY, changes=(Changes(NAME, "", ("k",), rows),))).changes[0].hidden


def alteration(*columns):
    """Each is a name, a type and an origin, and comes after the key."""
    schema = replace(SCHEMA, columns=(SCHEMA.columns[0], *(Column(*column[:2]) for column in columns)))
    return Alteration(at(20), NAME, schema, (Origin("k"), *(column[2] for column in columns)), SCHEMA.fingerprint)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("é", "é"),
        (b"a", "a"),
        (-7, "-7"),
        (True, "1"),
        (0.1, "0.1"),
        (Decimal("0.00000010"), "0.00000010"),
        (date(987, 1, 2), "0987-01-02"),
        (datetime(2026, 3, 1, 12, tzinfo=UTC), "2026-03-01 12:00:00.000000"),
    ],
)
def test_hash_is_of_the_documented_text_and_is_taken_once(value, text):
    once = MASKER.hide(pa.table({"v": [value, None]}), {"v": "hash"})
    assert MASKER.hide(once, {"v": "hash"})["v"].to_pylist() == [
        hmac.new(b"k", text.encode(), "sha256").hexdigest(),
        None,
    ]


def test_column_is_sent_in_the_least_hidden_form_that_a_target_needs():
    masks = [Mask(exclude=("a", "b", "c")), Mask(include=("k", "a", "b"), hash=("b",))]
    assert sent(hider_of(*masks), "k", "a", "b", "c") == "..hx"


@pytest.mark.parametrize("followed", [True, False])
@pytest.mark.parametrize(
    ("later", "letters"),
    [
        (Mask(hash=("v",)), ".h"),
        (Mask(hash=("v", "other")), ".h"),
        (Mask(hash=("v",), exclude=("w",)), ".x"),
        (Mask(hash=("v",), include=("*",)), ".h"),
        (Mask(hash=("v",), include=("*", "w")), ""),
        (Mask(hash=("other",)), ""),
    ],
)
def test_renamed_column_stays_hidden_until_the_rules_say_what_becomes_of_it(followed, later, letters):
    hider = hider_of(Mask(hash=("v",)))
    hider.learn({NAME: "k v"})
    if followed:
        hider.hide(replace(EMPTY, alterations=(alteration(("w", "int", Origin("v"))),)))
    assert sent(hider_of(later, saved=hider.unsaved.values()), "k", "w") == letters


def test_hiding_follows_a_column_whose_name_another_takes():
    hider = hider_of(Mask(hash=("v",)))
    hider.hide(replace(EMPTY, alterations=(alteration(("w", "int", Origin("v")), ("v", "int", Origin())),)))
    assert sent(hider, "k", "w", "v") == ".hh"


def test_dropping_a_hidden_column_hides_no_later_one():
    hider = hider_of(Mask(exclude=("v",)))
    assert sent(hider, "k", "v") == ".x"
    hider.hide(replace(EMPTY, alterations=(alteration(("w", "int", Origin())),)))
    assert sent(hider, "k", "w") == ""


def test_cascades_that_go_by_a_hidden_column_become_a_gap_for_the_children_alone():
    actions = tuple(Actions(Cause(NAME, (name,), "delete"), images((5, "d", 1, 1))) for name in "kv")
    found = hider_of(Mask(hash=("V",))).hide(replace(EMPTY, actions=actions))
    assert ([one.cause.columns for one in found.actions], [(gap.position, gap.direct) for gap in found.gaps]) == (
        [("k",)],
        [(at(5), False)],
    )


@pytest.mark.parametrize(
    ("rule", "column", "halt"),
    [
        (TableRule(mask=Mask(exclude=("v",))), ("v", "string", Origin("v")), None),
        (TableRule(mask=Mask(exclude=("v",))), ("w", "int", Origin("v")), "stop"),
        (TableRule(mask=Mask(exclude=("w",))), ("w", "int", Origin("v")), None),
        (TableRule(mask=Mask(include=("k", "w"))), ("w", "int", Origin("v")), "recopy"),
        (TableRule(mask=Mask(hash=("v",))), ("v", "bigint", Origin("v")), None),
        (TableRule(mask=Mask(hash=("v",))), ("v", "decimal(20,2)", Origin("v")), "recopy"),
        (TableRule(mask=Mask(hash=("w",))), ("w", "int", Origin(value="1")), "recopy"),
        (TableRule(), ("w", "int", Origin(withheld=True)), "recopy"),
        (TableRule(where="k > 0"), ("v", "bigint", Origin("v")), None),
        (TableRule(where="V > 0"), ("v", "bigint", Origin("v")), "recopy"),
        (TableRule(derive=(("d", "hash(*)"),)), ("w", "int", Origin("v")), "recopy"),
    ],
)
def test_which_ddl_a_route_can_follow(rule, column, halt):
    found = obstacle(replace(copy_of((None, 10, 10)), landing=Landing(rule)), alteration(column))
    assert (found and found.kind) == halt
