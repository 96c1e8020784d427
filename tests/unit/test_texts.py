"""The planning of text columns, for a table whose `v` has had a value that its type cannot hold."""

from dataclasses import replace

import pyarrow as pa
import pytest
from pydantic import SecretStr

from lakeflow_cdc.apply.schema.policy import halt_for_schema_change, schema_diff
from lakeflow_cdc.model.log.schema_change import Origin, SchemaChange
from lakeflow_cdc.model.rules.masks import Mask
from lakeflow_cdc.model.schema.table import Column
from lakeflow_cdc.model.state.progress import Applied
from lakeflow_cdc.rules.masking import Masker
from tests.support.changes import NAME, SCHEMA, TIME, at, copy_of, images
from tests.support.headers import beat, planned, rows, schema_change, topic

COPY = copy_of((None, 10, 10))
WIDE = COPY.with_texts(["v"])
RENAMED = replace(SCHEMA, columns=(Column("k", "int"), Column("w", "int")))
KEPT = (Origin("k"), Origin("v"))


def step(copy, *messages):
    return planned(copy, Applied("copy", at(10), 0, TIME), topic(beat(10), *messages), 10**6, {})


def test_text_column_is_recorded_before_the_merge_that_first_needs_it():
    found = step(COPY, rows(11, texts=("v",)), beat(20))
    assert (found.before.schema.texts, found.after.schema.texts) == (("v",), ("v",))
    assert [column.name for column in found.copy.landed.columns] == ["k", "v", "_cdc_text_v"]
    assert step(COPY, rows(11), beat(20), rows(21, texts=("v",))).after.schema is None


@pytest.mark.parametrize("mask", [Mask(exclude=("v",)), Mask(hash=("v",)), Mask(include=("k",))], ids=repr)
def test_text_of_a_hidden_column_is_neither_sent_nor_landed(mask):
    changes = images((11, "c", 1, None)).append_column("_cdc_text_v", pa.array(["1985-00-00"]))
    assert "_cdc_text_v" not in Masker(SecretStr("key"), lambda rows: rows).masked(changes, mask, "kv").column_names
    assert step(COPY.with_mask(mask), rows(11, texts=("v",)), beat(20)).after.schema is None


def test_text_of_an_included_column_lands():
    assert WIDE.with_mask(Mask(include=("k", "v"))).landed == WIDE.landed


def test_text_column_follows_a_rename_and_a_drop():
    renaming = step(WIDE, schema_change(11, schema=RENAMED, origins=KEPT), beat(20))
    assert renaming.after.schema.texts == ("w",)
    assert schema_diff(WIDE, renaming.work).renamed == {"v": "w", "_cdc_text_v": "_cdc_text_w"}
    added_again = SchemaChange(at(11), NAME, SCHEMA, (Origin("k"), Origin()))
    assert schema_diff(WIDE, added_again).dropped == ["v", "_cdc_text_v"]


@pytest.mark.parametrize("how", [{"reprinted": ("v",)}, {"rows": 5}], ids=["more digits", "a shadow table"])
def test_ddl_that_may_change_a_text_costs_a_copy_only_where_one_is_kept(how):
    change = SchemaChange(at(11), NAME, SCHEMA, KEPT, **how)
    assert (halt_for_schema_change(COPY, change), halt_for_schema_change(WIDE, change).kind) == (None, "recopy")


def test_ddl_that_can_change_only_texts_is_nothing_to_a_table_with_none():
    change = schema_change(11, schema=SCHEMA, origins=KEPT, reprinted=("v",))
    during_a_copy = copy_of((None, 10, 15))
    assert step(during_a_copy, change, beat(20)).after.position == at(20)
    assert step(WIDE, change, beat(20)).after.halt.kind == "recopy"


def test_changes_to_a_key_that_may_collide_are_judged_together_up_to_the_high_watermark():
    copy = copy_of((None, 10, 30), schema=replace(SCHEMA, key_is_enforced=False))
    messages = topic(beat(10), rows(11), beat(20), rows(21), beat(30))
    assert planned(copy, Applied("copy", at(10), 0), messages, 1, {}).after.position == at(30)
