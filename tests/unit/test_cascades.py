"""The planning and the simulation of cascades, for a table `t` below `middle` below `top`."""

from dataclasses import replace

import pytest

from lakeflow_cdc.apply.cascades.replay import CascadeReplay, RowChange
from lakeflow_cdc.apply.plan.foreign_keys import Span
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.cascades import Comparison, ForeignKey
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.schema.table import Column
from lakeflow_cdc.model.state.progress import Applied
from lakeflow_cdc.snapshot.plan import ready
from lakeflow_cdc.topic.messages import CascadeTrackingHeader
from tests.support.changes import NAME, SCHEMA, TABLE, TIME, at, copy_of
from tests.support.headers import beat, gap, parent_changes, planned, rows, topic

MIDDLE, TOP = TableName("shop", "middle"), TableName("shop", "top")
OWN = ForeignKey(NAME, ("v",), MIDDLE, ("k",), "cascade", "cascade", (Comparison(),))
ABOVE = ForeignKey(MIDDLE, ("v",), TOP, ("k",), "cascade", "cascade", (Comparison(),))
CHILD = replace(SCHEMA, foreign_keys=(OWN, ABOVE))
COPY = copy_of((None, 10, 10), schema=CHILD)


def step(messages, middle=None, copy=COPY):
    spans = {MIDDLE: Span(*map(at, middle), "its copy")} if middle else {}
    return planned(copy, Applied("copy", at(10), 0, TIME), topic(beat(10), *messages), 10**6, spans)


def test_parents_actions_are_read_whether_or_not_it_is_landed():
    merge = step([parent_changes(11, MIDDLE), beat(20)]).merge
    assert ([values.offsets for values in merge.parent_changes.values()], merge.through) == ([(1,)], {})


def test_step_through_a_middle_table_goes_no_further_than_that_table():
    messages = [beat(15), parent_changes(16, TOP), beat(20), beat(30)]
    assert (step(messages, (5, 15)).after.position, step(messages, (5, 15)).merge) == (at(15), None)
    assert (step(messages, (5, 20)).after.position, step(messages, (5, 20)).merge.through) == (
        at(20),
        {MIDDLE: "its copy"},
    )


@pytest.mark.parametrize("middle", [None, (17, 30)], ids=["not landed", "copied later"])
def test_table_halts_if_the_middle_cannot_tell(middle):
    assert "through shop.middle" in step([parent_changes(16, TOP), beat(20)], middle).after.halt.reason


def test_change_that_cannot_reach_the_table_needs_no_middle():
    assert (found := step([parent_changes(16, TOP, "update"), beat(20)])).merge is None
    assert found.after.position == at(20)


def test_tables_that_would_wait_for_each_other_halt():
    back = ForeignKey(MIDDLE, ("w",), NAME, ("k",), "set null", None)
    ring = copy_of((None, 10, 10), schema=replace(SCHEMA, foreign_keys=(OWN, ABOVE, back)))
    assert "ring" in step([parent_changes(16, TOP), beat(20)], (5, 10), ring).after.halt.reason


def test_child_catches_up_with_its_copy_within_the_budget_unless_its_keys_may_collide():
    messages = topic(beat(10), rows(11), beat(20), parent_changes(21, MIDDLE), beat(30), rows(31), beat(40))

    def end(schema):
        return planned(
            copy_of((None, 10, 40), schema=schema), Applied("copy", at(10), 0), messages, 150, {}
        ).after.position

    assert (end(CHILD), end(replace(CHILD, key_is_enforced=False))) == (at(30), at(40))


def test_step_holds_a_bounded_number_of_actions():
    assert step(
        [parent_changes(11, MIDDLE, rows=10**5), beat(20), parent_changes(21, MIDDLE), beat(30)]
    ).after.position == at(20)


@pytest.mark.parametrize(("since", "stops"), [(10, False), (11, True)])
def test_table_halts_if_it_was_not_tracked_from_its_copy_on(since, stops):
    found = step([lambda **place: CascadeTrackingHeader(**place, table=NAME, since=at(since)), beat(20)])
    assert bool(found.after.halt) == stops


def test_table_in_which_a_cascade_can_run_on_is_read_whole():
    manager = ForeignKey(NAME, ("w",), NAME, ("k",), "set null", None)
    assert not replace(SCHEMA, foreign_keys=(manager,)).is_read_whole(NAME)
    assert replace(SCHEMA, foreign_keys=(manager, OWN)).is_read_whole(NAME)


def test_gap_in_an_ancestor_halts_the_table():
    assert "shop.top cascade" in step([gap(16, "top"), beat(20)]).after.halt.reason


def test_middle_table_is_copied_before_its_child():
    middle = replace(
        COPY, route=Route(replace(TABLE, name=MIDDLE), MIDDLE), schema=replace(SCHEMA, foreign_keys=(ABOVE,))
    )
    top = replace(COPY, route=Route(replace(TABLE, name=TOP), TOP), schema=SCHEMA)
    assert (ready([COPY, middle, top]), ready([COPY, top])) == ([middle, top], [COPY, top])


def simulate(settled, *moves, schema=CHILD):
    """The row (1, 3) is there from the start. Each move is a parent's old and new key."""
    effects = [
        RowChange(str(n), None, {"v": old}, new and {"v": new}, 0) for n, (old, new) in enumerate(moves, start=1)
    ]
    done = CascadeReplay(NAME, schema, settled).run([*reversed(effects), RowChange("0", None, None, {"k": 1, "v": 3})])
    return [effect.new["v"] for effect in done]


def test_row_follows_only_the_moves_that_come_after_it_has_the_value():
    assert simulate("", (1, 2), (3, 1), (1, 4)) == [1, 4]


def test_row_that_one_change_reaches_by_two_ways_changes_in_order():
    cause = at(5).sortable
    moves = [
        RowChange(cause, None, {"v": 3}, {"v": 4}, 0),
        RowChange(f"{cause}:0000000000", None, {"v": 4}, {"v": 5}, 0),
    ]
    first, second = CascadeReplay(NAME, CHILD, "").run([RowChange("", None, None, {"k": 1, "v": 3}), *moves])
    assert cause < first.position < second.position < at(6).sortable


def test_value_that_is_used_again_during_the_copy_cannot_be_followed():
    assert simulate("9", (3, 1), (1, 4)) == [1, 4]
    with pytest.raises(TableError, match="while it was being copied"):
        simulate("9", (1, 2), (3, 1))
    with pytest.raises(TableError, match="while it was being copied"):
        simulate("9", (1, None), (3, 1))


def test_generated_column_cannot_be_worked_out():
    with pytest.raises(TableError, match="generated"):
        simulate("", (3, 1), schema=replace(SCHEMA, foreign_keys=(replace(OWN, feeds_generated=True),)))


def test_cascade_through_a_date_that_landed_as_null_cannot_be_followed():
    dated = replace(CHILD, columns=(Column("k", "int"), Column("v", "date")))
    assert simulate("", (None, None)) == []
    with pytest.raises(TableError, match="zero date"):
        simulate("", (None, None), schema=dated)
