"""What `check` and `status` say of a table's paths, and that apply decides alike. No Spark may start."""

from dataclasses import replace

import pyarrow as pa
import pytest
from deltalake import write_deltalake

from lakeflow_cdc.apply.merge.choose import MergeHistory, NeedsSpark, choose_path
from lakeflow_cdc.apply.steps import Merge, MessageRefs, Step
from lakeflow_cdc.apply.write.swap import Swapper
from lakeflow_cdc.cli import render
from lakeflow_cdc.context import Context
from lakeflow_cdc.lake.compaction.plan import THOROUGH
from lakeflow_cdc.lake.compaction.run import Compaction
from lakeflow_cdc.lake.files.edits import NeedsSparkError
from lakeflow_cdc.model.names import Route, SourceTable, TableName
from lakeflow_cdc.model.rules.table_rule import TableRule, TargetSpec
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.schema.table import Column, KeyPart, arrow_schema
from lakeflow_cdc.model.state.progress import Applied
from lakeflow_cdc.ops.check.job import Check, Destination
from lakeflow_cdc.ops.paths import Paths, paths_of
from lakeflow_cdc.pipeline_file import load
from tests.support import sinks
from tests.support.changes import NAME, ROUTE, SCHEMA, at, copy_of

COPY = copy_of((None, 1, 1))
FAST = Paths(copy_path="fast", merge_path="fast")


def open_context(sink, folder, writer="auto", rules=()):
    source = {"type": "mysql", "host": "127.0.0.1", "user": "unused", "include": "*"}
    settings = {"version": 1, "name": "paths", "sources": {"main": source}} | sinks.sink_settings(sink, folder)
    settings["sink"]["writer"] = writer
    settings["rules"] = list(rules)
    return Context.open(load(settings), lambda: pytest.fail("Spark was started"))


@pytest.fixture(params=sinks.FORMATS)
def context(request, tmp_path):
    return open_context(request.param, tmp_path)


def paths(context, copy=COPY):
    return paths_of(context, [copy], {NAME})[ROUTE]


def create(context, schema, owner):
    table = context.lake.table(NAME)
    table.create(schema, owner, Layout())
    writes = table.direct_writes()
    writes.append(writes.write([pa.Table.from_pylist([{"k": 1}], arrow_schema(schema.landed_columns))]), "note")


def step_of(copy):
    before = Applied(copy.id, at(10), 0)
    return Step(copy, before, replace(before, position=at(20)), Merge(MessageRefs((1,), 100), {"k": (1, 1)}))


def test_mirror_takes_the_fast_path_before_and_after_its_table_exists(context):
    assert paths(context) == FAST
    create(context, SCHEMA, COPY.id)
    assert paths(context) == FAST


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        ({"spec": TargetSpec(TableRule(mode="history"), target_id="id")}, "Its mode is history."),
        (
            {"spec": TargetSpec(derived=(Column("d", "map<int,int>"),))},
            "Its derived column d has a type that only Spark writes.",
        ),
        ({"schema": replace(SCHEMA, key=())}, "It has no key."),
        ({"schema": replace(SCHEMA, key_is_enforced=False)}, "Its key is not certain to be unique."),
        ({"schema": replace(SCHEMA, columns=(Column("k", "double"),))}, "Its key holds a floating-point number."),
    ],
)
def test_reason_in_the_route_is_the_one_that_apply_acts_on(context, changed, reason):
    copy = replace(COPY, **changed)
    assert paths(context, copy) == replace(FAST, merge_path="spark", merge_path_reason=reason)
    assert choose_path(context.config, {}, [step_of(copy)], table=None) == NeedsSpark(reason)


def test_writer_spark_is_the_reason_for_both(tmp_path):
    found = paths(open_context("delta", tmp_path, "spark"))
    assert (found.copy_path, found.merge_path) == ("spark", "spark")
    assert found.copy_path_reason == found.merge_path_reason == "`sink.writer` is `spark`."


@pytest.mark.parametrize("sink", sinks.SINKS)
def test_sink_and_layout_tell_the_path_of_a_table_that_is_yet_to_be_made(sink, tmp_path):
    assert paths(open_context(sink, tmp_path, rules=[{"match": "*", "partition_by": ["v"]}])) == FAST
    properties = {"delta.enableChangeDataFeed": "true"} if "delta" in sink else {"write.format.default": "orc"}
    found = paths(open_context(sink, tmp_path, rules=[{"match": "*", "table_properties": properties}]))
    assert found.merge_path == "spark"
    assert found.merge_path_reason


def test_steps_that_are_exceptions_are_named(context):
    copy = replace(COPY, schema=replace(SCHEMA, key=(KeyPart("k", nullable=True),)))
    reason = "A step takes Spark's MERGE if a changed key holds NULL."
    assert paths(context, copy) == replace(FAST, merge_path_reason=reason)


def test_table_that_exists_speaks_for_itself_unless_a_new_copy_is_to_replace_it(context):
    create(context, replace(SCHEMA, columns=(*SCHEMA.columns, Column("w", "int"))), COPY.id)
    assert paths(context).merge_path == "spark"
    assert "columns" in paths(context).merge_path_reason
    assert paths(context, replace(COPY, id="next")) == FAST


def test_only_the_shard_that_lacks_a_column_of_its_target_needs_spark(context):
    narrow = replace(COPY, spec=TargetSpec(merged=True, target_id="target"))
    wider = replace(SCHEMA, columns=(*SCHEMA.columns, Column("w", "int")))
    wide = replace(narrow, route=Route(SourceTable("main", TableName("shop", "u")), NAME), schema=wider)
    wanted = replace(FAST, merge_path="spark", merge_path_reason="Its target has other columns or types than it has.")
    assert paths_of(context, [narrow, wide], {NAME}) == {ROUTE: wanted, wide.route: FAST}
    create(context, wide.shape.stored, "target")
    assert paths_of(context, [narrow, wide], {NAME}) == {ROUTE: wanted, wide.route: FAST}


def test_target_with_a_nested_derived_array_is_left_to_spark_to_fill_and_to_compact(tmp_path):
    context, shard = open_context("delta", tmp_path), replace(COPY, spec=TargetSpec(merged=True, target_id="target"))
    context.lake.table(shard.chunk_table).create(shard.chunk_schema, shard.chunk_owner, Layout())
    target, derived = context.lake.table(NAME), Column("d", "array<array<int>>")  # which another shard's rule has added
    columns = arrow_schema(shard.shape.stored.landed_columns).append(pa.field("d", pa.list_(pa.list_(pa.int32()))))
    write_deltalake(target.location, columns.empty_table())
    shape = replace(shard.shape, values=(*shard.shape.values, derived))

    assert not Swapper(context, [step_of(shard)])._move([shard], shape.values)
    with pytest.raises(NeedsSparkError, match="Its column d has a type that only Spark writes"):
        Compaction(NAME, target, shape.stored, Layout(), THOROUGH).planned_on_files()


def test_reason_that_only_a_merge_can_find_lasts_until_a_merge_is_fast(context):
    steps = [step_of(COPY)]
    MergeHistory(context.config).went_to_spark(steps, "Its file a is missing.")
    assert paths(context).merge_path_reason == "That is how its last merge went. Its file a is missing."
    assert paths(context, replace(COPY, id="next")) == FAST
    restarted = MergeHistory(context.config)
    assert restarted.may_share(steps)
    assert paths(context).merge_path == "spark"
    restarted.went_fast(NAME)
    assert paths(context) == FAST


def test_text_has_one_line_for_each_reason():
    slow = vars(replace(FAST, merge_path="spark", merge_path_reason="Its mode is history."))
    routes = [Destination("main", f"t{n}", f"t{n}", "/lake", **(slow if n else vars(FAST))) for n in range(1000)]
    text = render.check(Check((), tuple(routes))).splitlines()
    assert [line.split("/lake")[1].strip() for line in text[2:4]] == ["fast", "fast copy, spark merge"]
    assert text[1002:] == [
        "",
        "Spark merges t1, t2, t3, t4, t5 and 994 more. Its mode is history.",
        "",
        "Ready to run.",
    ]
