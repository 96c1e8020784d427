"""What capture takes out, and what apply makes of the rest."""

import hmac
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import pairwise

import pyarrow as pa
import pytest
from pydantic import SecretStr

from lakeflow_cdc.apply.schema.policy import halt_for_schema_change
from lakeflow_cdc.capture.masking import SegmentMasker
from lakeflow_cdc.model.log.cascades import Cause
from lakeflow_cdc.model.log.deletions import ColumnMatch, Deletion
from lakeflow_cdc.model.log.derivations import Derivation
from lakeflow_cdc.model.log.position import Cursor
from lakeflow_cdc.model.log.schema_change import Origin, SchemaChange
from lakeflow_cdc.model.log.segment import Changes, ParentChanges, Segment
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.rules.masks import Mask
from lakeflow_cdc.model.rules.table_rule import TableRule, TargetSpec
from lakeflow_cdc.model.schema.source_types import Declared
from lakeflow_cdc.model.schema.table import Column
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.rules.inheritance import SourceRules
from lakeflow_cdc.rules.masking import Masker
from lakeflow_cdc.topic.messages import DerivedTable, MaskedColumns
from lakeflow_cdc.topic.positions import Positions
from tests.support.changes import NAME, SCHEMA, TIME, at, copy_of, images

MASKER, EMPTY = Masker(SecretStr("k"), lambda rows: rows), Segment((), (), Cursor(at(9)), TIME)


def declared_in(text):
    return Declared(types=dict.fromkeys(text.split()))


def hider_under(*rules, saved=(), exclude=(), include="*", missed_log=False):
    source = {"type": "mysql", "host": "h", "user": "u", "include": include, "exclude": exclude}
    keys = {"version": 1, "name": "p", "sources": {"main": source}, "sink": {"path": "l"}, "hash_key": "k"}
    guarded = tuple(record for record in saved if isinstance(record, MaskedColumns))
    provenance = {record.table: record.origins for record in saved if isinstance(record, DerivedTable)}
    positions = Positions(None, (), {NAME: "k v"}, guarded, provenance=provenance)
    return SegmentMasker(SourceRules(load(keys | {"rules": rules}), "main"), MASKER, declared_in, positions, missed_log)


def hider_of(*masks, saved=()):
    columns = ({key: getattr(mask, key) for key in ("include", "exclude", "hash")} for mask in masks)
    targets = [{"target": f"to.t{number}", "columns": rule} for number, rule in enumerate(columns)]
    return hider_under({"match": "shop.t", "target": targets}, saved=saved)


def sent(segment_masker, *names, table=NAME, generated=()):
    changes = Changes(
        table, "", ("k",), pa.table({name: [1] for name in names}), declared=Declared(generated=generated)
    )
    return segment_masker.hide(replace(EMPTY, changes=(changes,))).changes[0].hidden


def derive(segment_masker, *names):
    """Each table comes from the one before it."""
    tables = [name and TableName("shop", name) for name in names]
    segment_masker.hide(replace(EMPTY, derivations=tuple(Derivation(at(1), new, old) for old, new in pairwise(tables))))
    return tables[-1]


def schema_change(*columns):
    """Each is a name, a type and an origin, and comes after the key."""
    schema = replace(SCHEMA, columns=(SCHEMA.columns[0], *(Column(*column[:2]) for column in columns)))
    return SchemaChange(at(20), NAME, schema, (Origin("k"), *(column[2] for column in columns)), SCHEMA.fingerprint)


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
    segment_masker = hider_of(Mask(hash=("v",)))
    segment_masker.learn({NAME: "k v"})
    if followed:
        segment_masker.hide(replace(EMPTY, schema_changes=(schema_change(("w", "int", Origin("v"))),)))
    assert sent(hider_of(later, saved=segment_masker.unsaved.values()), "k", "w") == letters


def test_hiding_follows_a_column_whose_name_another_takes():
    segment_masker = hider_of(Mask(hash=("v",)))
    segment_masker.hide(
        replace(EMPTY, schema_changes=(schema_change(("w", "int", Origin("v")), ("v", "int", Origin())),))
    )
    assert sent(segment_masker, "k", "w", "v") == ".hh"


def test_dropping_a_hidden_column_hides_no_later_one():
    segment_masker = hider_of(Mask(exclude=("v",)))
    assert sent(segment_masker, "k", "v") == ".x"
    segment_masker.hide(replace(EMPTY, schema_changes=(schema_change(("w", "int", Origin())),)))
    assert sent(segment_masker, "k", "w") == ""


@pytest.mark.parametrize(
    ("mask", "letters"),
    [
        (Mask(hash=("v",)), ".hxx."),
        (Mask(hash=("v", "low")), ".hhx."),
        (Mask(exclude=("v",), include=("*", "low")), ".x..."),
        (Mask(include=("k", "lo*", "twice")), ".xx.x"),
    ],
)
def test_column_that_is_generated_from_a_hidden_one_is_left_out_unless_a_rule_names_it(mask, letters):
    generated = (("low", ("v",)), ("twice", ("low",)), ("next", ("k",)))
    assert sent(hider_of(mask), "k", "v", "low", "twice", "next", generated=generated) == letters


@pytest.mark.parametrize(
    ("names", "old_columns", "letters"),
    [
        (("t", "old"), {}, ".h."),
        (("t", "_t_del", "old"), {}, ".h."),
        ((None, "old"), {}, ".h."),
        (("other", "old"), {}, ""),
        (("t", "old"), {"exclude": "v"}, ".x."),
        (("t", "old"), {"include": ["*", "v"]}, ""),
    ],
)
def test_hidden_column_stays_hidden_in_a_table_that_comes_from_its_own(names, old_columns, letters):
    rules = {"match": "shop.t", "columns": {"hash": "v"}}, {"match": "shop.old", "columns": old_columns}
    table = derive(first := hider_under(*rules), *names)
    for segment_masker in (first, hider_under(*rules, saved=first.unsaved.values())):
        assert sent(segment_masker, "k", "v", "w", table=table) == letters


def test_hidden_column_stays_hidden_when_it_and_its_table_are_both_renamed():
    segment_masker = hider_under({"match": "shop.t", "columns": {"hash": "v"}})
    segment_masker.learn({NAME: "k v"})
    assert sent(segment_masker, "k", "w", table=derive(segment_masker, "t", "old")) == ".x"


@pytest.mark.parametrize(
    ("exclude", "include", "letters"), [("shop.t", "*", "xx"), ("shop.t*", "*", ""), ("shop.t", ["*", "shop.old"], "")]
)
def test_table_that_is_excluded_by_name_stays_out_under_another(exclude, include, letters):
    segment_masker = hider_under(exclude=exclude, include=include)
    assert sent(segment_masker, "k", "v", table=derive(segment_masker, "t", "old")) == letters


def test_table_that_came_while_the_log_was_missed_may_come_from_any():
    segment_masker, old = (
        hider_under({"match": "shop.t", "columns": {"hash": "v"}}, missed_log=True),
        TableName("shop", "old"),
    )
    segment_masker.hide(replace(EMPTY, definitions={old: "k v"}))
    assert sent(segment_masker, "k", "v", table=old) == ".h"


def test_cascades_that_go_by_a_hidden_column_become_a_gap_for_the_children_alone():
    parent_changes = tuple(ParentChanges(Cause(NAME, (name,), "delete"), images((5, "d", 1, 1))) for name in "kv")
    found = hider_of(Mask(hash=("V",))).hide(replace(EMPTY, parent_changes=parent_changes))
    assert (
        [change.cause.columns for change in found.parent_changes],
        [(gap.position, gap.direct) for gap in found.gaps],
    ) == (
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
    found = halt_for_schema_change(replace(copy_of((None, 10, 10)), spec=TargetSpec(rule)), schema_change(column))
    assert (found and found.kind) == halt


@pytest.mark.parametrize(("hidden", "is_sent"), [("v", False), ("other", True)])
def test_bounds_of_a_dropped_partition_are_withheld_if_their_column_is_hidden(hidden, is_sent):
    dropped = SchemaChange(at(20), NAME, deleted=Deletion("DROP PARTITION", ((ColumnMatch("V", values=("secret",)),),)))
    segment = hider_of(Mask(hash=(hidden,))).hide(replace(EMPTY, schema_changes=(dropped,)))
    assert (segment.schema_changes, len(segment.gaps)) == (((dropped,), 0) if is_sent else ((), 1))
    assert "secret" not in repr(segment.gaps)
