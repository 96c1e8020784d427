from dataclasses import replace

import pytest

from lakeflow_cdc.apply.read.decode import ChunkFilter
from lakeflow_cdc.apply.steps import Swap
from lakeflow_cdc.model.log.schema_change import Origin
from lakeflow_cdc.model.names import Selection, TableName
from lakeflow_cdc.model.schema.table import Column
from lakeflow_cdc.model.state.progress import Applied, as_applied
from lakeflow_cdc.topic.messages import CapturePeriod
from tests.support.changes import EVERYTHING, SCHEMA, TIME, at, copy_of
from tests.support.headers import beat, gap, planned, rows, schema_change, topic

COPY = copy_of((None, 10, 10))
AT_10 = Applied("copy", at(10), 0, TIME)


def step(messages, applied=AT_10, max_bytes=10**6):
    return planned(COPY, applied, messages, max_bytes, {})


def test_step_ends_at_the_last_heartbeat_and_takes_only_its_own_rows():
    other = rows(12, table=TableName("shop", "other"))
    found = step(topic(rows(5), beat(10), rows(11), other, beat(20), rows(25), beat(30), rows(30)))
    assert (found.merge.rows.offsets, found.merge.bounds) == ((2, 5), {"k": (11, 25)})
    assert (found.after.position, found.after.topic_offset) == (at(30), 6)


def test_part_of_a_transaction_waits():
    assert step(topic(beat(10), rows(10), rows(10))) is None


def test_step_is_capped_by_bytes_but_always_takes_a_whole_group():
    messages = topic(beat(10), rows(11), rows(12), beat(20), rows(21), beat(30))
    assert step(messages, max_bytes=1).merge.rows.offsets == (1, 2)
    assert step(messages, max_bytes=300).merge.rows.offsets == (1, 2, 4)


def test_replay_never_ends_before_the_merge_that_may_have_happened():
    messages = topic(beat(10), rows(11), beat(20), rows(21), beat(30))
    crashed = replace(AT_10, merging_to=at(30))
    assert step(messages[:3], crashed) is None
    assert step(messages, crashed, max_bytes=1).after == Applied("copy", at(30), 4, TIME, changed=at(30))


def test_column_is_unbounded_if_one_message_has_no_bounds():
    assert step(topic(beat(10), rows(11), rows(12, bounds={}), beat(20))).merge.bounds == {}


def test_what_precedes_a_gap_is_applied_and_then_the_table_halts():
    messages = topic(beat(10), rows(11), beat(20), rows(21), gap(22), beat(30))
    first = step(messages)
    assert (first.merge.rows.offsets, first.after.halt) == ((1,), None)
    second = step(messages, first.after)
    assert (second.merge, second.after.position, second.after.halt.reason) == (None, at(20), "DDL")


def test_nothing_before_the_copy_counts_and_nor_does_another_tables_gap():
    found = step(topic(gap(3), rows(4, fingerprint="older"), gap(15, "other"), rows(16), beat(20)))
    assert (found.merge.rows.offsets, found.after.halt) == ((3,), None)


LATER = (
    CapturePeriod(since=at(0), selection=Selection(("else.*",))),
    CapturePeriod(since=at(15), selection=EVERYTHING),
)


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        (topic(beat(10), rows(11), beat(20), beat(30))[2:], "Kafka lacks"),  # expired
        (topic(beat(10), rows(11), rows(12), beat(20))[2:], "Kafka lacks"),  # expired inside a group
        (topic(beat(10), rows(11), beat(20), beat(30))[::3], "Kafka lacks"),  # a group is missing
        (
            [*topic(beat(10), rows(11), rows(12), beat(20))[:2], topic(beat(10), rows(11), rows(12), beat(20))[3]],
            "Kafka lacks",
        ),
        (topic(beat(20, periods=LATER)), "Kafka lacks"),
        (topic(beat(20, periods=LATER[:1])), "Kafka lacks"),
        (topic(beat(20, timeline="another")), "another history"),
        (topic(rows(11, fingerprint="newer"), beat(20)), "columns"),
    ],
)
def test_table_halts_where_the_topic_cannot_be_trusted(messages, reason):
    found = step(messages)
    assert (found.merge, found.after.position) == (None, at(10))
    assert reason in found.after.halt.reason


def test_expiry_of_what_was_already_applied_costs_nothing():
    assert step(topic(beat(10), rows(11), beat(20))[1:]).merge.rows.offsets == (1,)


WIDER = replace(SCHEMA, columns=(*SCHEMA.columns, Column("w", "int")))
ADDED = {"schema": WIDER, "origins": (Origin("k"), Origin("v"), Origin()), "before": SCHEMA.fingerprint}


def test_schema_change_is_a_step_of_its_own_between_the_rows_of_either_shape():
    later = rows(25, fingerprint=WIDER.fingerprint)
    messages = topic(beat(10), rows(11), beat(20), schema_change(20, **ADDED), beat(21), later, beat(30))
    first = step(messages)
    second = step(messages, first.after)
    third = planned(as_applied(COPY, second.after), second.after, messages, 10**6, {})
    assert (first.merge.rows.offsets, second.work.schema, third.merge.rows.offsets) == ((1,), WIDER, (5,))
    assert (second.after.position, third.after.schema) == (at(21), WIDER)


@pytest.mark.parametrize(
    ("details", "high", "reason"),
    [
        (ADDED, 30, "during its copy"),
        (ADDED | {"before": "other"}, 10, "no longer those"),
        (ADDED | {"origins": (Origin("v"), Origin("k"), Origin())}, 10, "key"),
    ],
)
def test_schema_change_that_needs_a_new_copy(details, high, reason):
    found = planned(copy_of((None, 10, high)), AT_10, topic(beat(20), schema_change(20, **details), beat(21)), 1, {})
    assert (found.work, found.after.halt.kind, reason in found.after.halt.reason) == (None, "recopy", True)


def test_truncate_during_the_copy_makes_every_later_change_count():
    copy = copy_of((5, 10, 10), (None, 40, 40))
    found = planned(copy, AT_10, topic(beat(20), schema_change(20), beat(21)), 1, {})
    assert ChunkFilter.of(as_applied(copy, found.after), found.after.position, at(99)) == ChunkFilter(
        (), (at(21),), at(99)
    )


def test_staged_copy_is_swapped_in_only_once_no_row_can_go_back():
    messages, staged = topic(beat(10), beat(20), beat(30)), replace(AT_10, replaces=at(25))
    behind = step(messages[:2], staged)
    assert (behind.work, step(messages[:2], behind.after)) == (None, None)
    swap = step(messages, step(messages, behind.after).after)
    assert (swap.work, swap.after.replaces) == (Swap(), None)


REFRESH = topic(
    *(beat(20), rows(25), schema_change(25, sequence=3), schema_change(25, sequence=5)),
    *(rows(25), schema_change(25, sequence=9), rows(25), beat(30), rows(31), beat(40)),
)


def with_mode(copy, mode):
    return copy.with_rule(replace(copy.rule, mode=mode))


@pytest.mark.parametrize(
    ("mode", "offsets", "sequences"),
    [("mirror", (6,), [9]), ("history", (6,), [9]), ("soft_delete", (1, 4, 6), [3, 9]), ("append", (1, 4, 6), [3, 9])],
)
def test_truncates_and_the_rows_of_their_transaction_are_one_step(mode, offsets, sequences):
    found = planned(with_mode(COPY, mode), AT_10, REFRESH, 1, {})
    assert (found.merge.rows.offsets, [truncate.sequence for truncate in found.truncates]) == (offsets, sequences)
    assert (found.after.position, found.after.emptied_at) == (at(30), None)
    assert planned(with_mode(COPY, mode), replace(AT_10, merging_to=at(30)), REFRESH, 1, {}).merge == found.merge


def test_truncate_with_no_later_rows_only_empties_a_mirror():
    found = step(topic(beat(20), rows(25), schema_change(25, sequence=3), beat(30)))
    assert (found.merge, found.work.empties) == (None, True)


def test_no_chunk_hides_the_rows_after_a_truncate():
    found = planned(copy_of((5, 10, 10), (None, 35, 35)), AT_10, REFRESH, 1, {})
    assert found.after.emptied_at == at(25)
    assert set(ChunkFilter.of(found.copy, found.before.position, found.after.position).positions) == {at(25)}


def test_truncate_after_a_new_copy_waits_for_the_swap_into_a_history():
    found = planned(with_mode(COPY, "append"), replace(AT_10, replaces=at(22)), REFRESH, 1, {})
    assert (found.work, found.after.position) == (None, at(22))
