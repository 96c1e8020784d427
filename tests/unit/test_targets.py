"""Targets that have many tables or a past."""

from dataclasses import replace
from datetime import timedelta

import pytest

from lakeflow_cdc.apply.steps import Swap
from lakeflow_cdc.model.names import Route, SourceTable
from lakeflow_cdc.model.rules.table_rule import TableRule, TargetSpec
from lakeflow_cdc.model.schema.table import Column
from lakeflow_cdc.model.schema.target import common_type, united
from lakeflow_cdc.model.state.progress import Applied, Copied, Halt, applied_to
from lakeflow_cdc.model.state.route_state import Requests, RouteState
from lakeflow_cdc.publish.status_rows import status_rows
from tests.support.changes import NAME, TIME, at, copy_of
from tests.support.headers import beat, planned, rows, topic


@pytest.mark.parametrize(
    ("first", "second", "common"),
    [
        ("int", "bigint", "bigint"),
        ("bigint", "decimal(20,0)", "decimal(20,0)"),
        ("int", "decimal(5,2)", "decimal(12,2)"),
        ("decimal(38,0)", "decimal(5,2)", None),
        ("float", "double", "double"),
        ("bigint", "double", None),
        ("timestamp", "timestamp_ntz", None),
        ("array<int>", "array<decimal(5,2)>", "array<decimal(12,2)>"),
        ("array<int>", "array<string>", None),
        ("array<int>", "int", None),
    ],
)
def test_common_type(first, second, common):
    assert common_type(first, second) == common_type(second, first) == common


def test_other_shards_columns_keep_their_places():
    route_columns, others = ([Column(name, "int") for name in names] for names in ("aXcd", "zabxd"))
    assert "".join(column.name for column in united(route_columns, others)) == "zabXcd"


def test_copy_for_history_catches_up_exactly_to_its_high_watermark():
    copy = replace(copy_of((5, 10, 10), (None, 20, 20)), spec=TargetSpec(TableRule(mode="history"), target_id="home"))
    messages = topic(beat(10), rows(25), beat(30), rows(35), beat(40))
    first = planned(copy, applied_to(copy, None), messages, 10**6, {})
    assert (first.after.position, first.merge.rows.offsets) == (at(20), (1,))
    swap = planned(copy, first.after, messages, 10**6, {})
    assert swap.work == Swap()
    assert planned(copy, swap.after, messages, 10**6, {}).merge.rows.offsets == (1, 3)
    assert planned(copy, swap.after, messages, 10**6, {}, limit=at(30)).after.position == at(30)


def test_target_is_complete_through_its_slowest_shard_that_the_source_still_has():
    def shard(hours, halt=None):
        applied = Applied("copy", at(20), 0, TIME + timedelta(hours=hours), halt=halt)
        return RouteState.of(TableRule(), Copied(copy_of((None, 10, 10))), applied, Requests())

    shards = [shard(0, Halt("gone", "")), shard(1, Halt("stop", "Why.")), shard(2)]
    [row] = status_rows({Route(SourceTable(f"s{n}", NAME), NAME): shard for n, shard in enumerate(shards)}, TIME)
    assert (row.state, row.complete_through) == ("stopped", TIME + timedelta(hours=1))
    assert row.reason == "s1.shop.t: Why. It keeps the last rows of tables that are gone from the source: s0.shop.t."
