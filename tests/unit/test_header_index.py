"""A table that visits only its own headers plans what it would from all of them."""

import random
from dataclasses import replace

import pytest

from lakeflow_cdc.apply.plan.foreign_keys import Span
from lakeflow_cdc.apply.plan.planner import next_step
from lakeflow_cdc.apply.read.header_index import HeaderIndex, Message, Visit
from lakeflow_cdc.model.log.cascades import ForeignKey
from lakeflow_cdc.model.names import Selection, TableName
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.state.progress import Applied
from lakeflow_cdc.topic.messages import CapturePeriod, Heartbeat
from tests.support.changes import EVERYTHING, NAME, PERIODS, SCHEMA, TIME, at, copy_of
from tests.support.headers import beat, gap, parent_changes, rows, schema_change, topic

OTHER, MIDDLE, TOP = (TableName("shop", name) for name in ("other", "middle", "top"))
KEYS = (
    ForeignKey(NAME, ("v",), MIDDLE, ("k",), "cascade", None),
    ForeignKey(MIDDLE, ("v",), TOP, ("k",), "cascade", None),
)


class EveryHeader:
    """The same questions, answered by going through all messages."""

    def __init__(self, messages):
        self.messages = messages

    def entry(self, position):
        for number in reversed(range(len(self.messages))):
            header = self.messages[number].header
            if (header.index == 0 and header.after <= position) or (
                isinstance(header, Heartbeat) and header.position <= position
            ):
                return number
        return None

    def walk(self, start, _subjects, _marks):
        index = self.messages[start].header.index
        for message in self.messages[start:]:
            yield Visit(message, None, message.header.index == index)
            index = 0 if isinstance(message.header, Heartbeat) else index + 1


def random_topic(dice):
    makers, position, timeline, carried = [], 0, "server", PERIODS
    for _ in range(dice.randint(1, 30)):
        for make, chance in [
            (rows(position), 0.15),
            (rows(position, table=OTHER), 0.5),
            (rows(position, fingerprint="newer"), 0.004),
            (parent_changes(position, MIDDLE), 0.05),
            (parent_changes(position, TOP), 0.05),
            (gap(position, dice.choice(["t", "other", "other"])), 0.02),
            (schema_change(position), 0.01),
        ]:
            makers += [make] * (dice.random() < chance)
        if dice.random() < 0.01:
            timeline = "another" if timeline == "server" else "server"
        if dice.random() < 0.03:
            selection = dice.choice([EVERYTHING, EVERYTHING, Selection(("else.*",))])
            carried = (*carried, CapturePeriod(since=at(position), selection=selection))
        position = max(position + (-6 if dice.random() < 0.01 else dice.choice([0, 2, 2, 3])), 0)
        makers.append(beat(position, timeline, carried))
    messages = [message for message in topic(*makers) if dice.random() > 0.005]
    return messages[dice.randint(0, 3) : len(messages) - dice.randint(0, 2)], position


def random_table(dice, end):
    def somewhere(chance=1.0, start=0):
        return at(dice.randint(min(start, end), end)) if dice.random() < chance else None

    start = dice.randint(0, end // 2)
    schema = replace(SCHEMA, foreign_keys=dice.choice([(), KEYS]))
    copy = copy_of((None, 0, dice.choice([0, start, dice.randint(0, end)])), schema=schema)
    copy = copy.with_rule(TableRule(mode=dice.choice(["mirror", "history"])))
    applied = Applied("copy", at(start), 0, TIME, merging_to=somewhere(0.15, start), replaces=somewhere(0.2))
    spans = {MIDDLE: Span(at(0), somewhere(), "its copy")} if dice.random() < 0.9 else {}
    return copy, applied, (dice.choice([1, 250, 10**6]), spans, somewhere(0.3))


@pytest.mark.parametrize("seed", range(3))
def test_step_is_the_same_as_from_every_header(seed):
    dice, kinds = random.Random(seed), set()
    for _ in range(150):
        messages, end = random_topic(dice)
        index = HeaderIndex(messages[: (part := dice.randint(0, len(messages)))])
        index.extend(messages[part:])
        for _ in range(6):
            copy, applied, more = random_table(dice, end)
            step = next_step(copy, applied, index, *more)
            assert step == next_step(copy, applied, EveryHeader(messages), *more)
            kinds.add(step and (step.kind or ("halt" if step.after.halt else "idle")))
    assert kinds == {None, "merge", "alter", "swap", "halt", "idle"}


def test_table_visits_its_own_messages_and_a_few_heartbeats_however_many_there_are():
    groups = [(rows(n, table=NAME if n == 700 else OTHER), beat(n + 1)) for n in range(1000)]
    index = HeaderIndex(topic(*(make for group in groups for make in group)))
    visited = [visit.message.offset for visit in index.walk(0, [NAME], [at(300)])]
    assert visited == [0, 1, 3, 597, 599, 601, 1399, 1400, 1401, 1997, 1999]


def test_changes_count_once_their_group_is_whole():
    *earlier, last = topic(rows(1), beat(10), rows(11), beat(20))
    index = HeaderIndex(earlier)
    assert (index.has_any([NAME], 0), index.has_any([NAME], 1), index.has_any([OTHER], 0)) == (True, False, False)
    index.extend([Message(last.offset, last.header)])
    assert index.has_any([NAME], 1)
