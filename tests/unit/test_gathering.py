"""How PostgreSQL's messages are cut into stretches."""

import random
from itertools import pairwise

import pytest

from lakeflow_cdc.model.errors import SourceError
from lakeflow_cdc.sources.postgres.stream import gathering
from tests.support.postgres.messages import (
    Played,
    begin,
    commit,
    insert,
    keepalive,
    relation,
    transaction,
    truncate,
    wrapped,
)

ROW = insert(1, "key", "x" * 100)
LIMIT = 2000


@pytest.fixture
def play(monkeypatch):
    monkeypatch.setattr(gathering, "SEGMENT_BYTES", LIMIT)

    def play(blocks, lsn=1, delivered=0, is_full=False):
        monkeypatch.setattr(gathering, "time", stream := Played(blocks, is_full))
        return stream, gathering.Gatherer(stream, lsn, delivered)

    return play


def drained(stream, gatherer):
    stretches = []
    while stream.blocks:
        stretches.append(gatherer.next())
    return stretches + [gatherer.next() for _ in range(3)]


def test_reached_follows_commits_and_keepalives_but_never_goes_back(play):
    steps = [[keepalive(16)], [keepalive(97)], transaction(200), [begin(400), keepalive(400)], [commit(400)]]
    stream, gatherer = play([], lsn=41)
    reached = []
    for messages in steps:
        stream.blocks.append(messages)
        stretch = gatherer.next()
        assert (len(stretch.batch), len(stretch.xids)) == (0, 0)
        reached.append(stretch.reached)
    assert reached == [48, 104, 224, 224, 424]


@pytest.mark.parametrize(("is_full", "sent_at", "seconds"), [(False, 0, 0.15), (True, 0, 3), (False, 10**7, 3)])
def test_it_lingers_only_while_it_is_behind(play, monkeypatch, is_full, sent_at, seconds):
    monkeypatch.setattr(gathering, "SEGMENT_BYTES", 10**6)
    blocks = [transaction(lsn, relation(1), ROW, sent_at=sent_at) for lsn in range(24, 2400, 24)]
    stream, gatherer = play(blocks, is_full=is_full)
    gatherer.next()
    assert stream.monotonic() == pytest.approx(seconds)


def test_a_stretch_is_larger_over_many_tables_and_smaller_for_rows_that_grow(play, monkeypatch):
    monkeypatch.setattr(gathering, "SEGMENT_BYTES", 100_000)

    def changes_in_first(tables, *values):
        described = transaction(24, *(relation(oid, len(values)) for oid in range(tables)))
        rows = [[insert((at + more) % tables, *values) for more in range(100)] for at in range(0, 3000, 100)]
        blocks = [described, *(transaction(48 + 24 * at, *some) for at, some in enumerate(rows))]
        return len(play(blocks, is_full=True)[1].next().batch)

    plain = changes_in_first(1, "key", "x" * 100)
    assert changes_in_first(500, "key", "x" * 100) > 2.5 * plain
    assert changes_in_first(1, "key", *[None] * 100) < plain / 3


def test_a_relation_is_announced_with_the_transaction_that_brought_it(play):
    stream, gatherer = play([[begin(24), relation(1), ROW]])
    assert not len(gatherer.next().batch)
    stream.blocks.append([commit(24)])
    first = gatherer.next()
    stream.blocks.append(transaction(48, ROW))
    second = gatherer.next()
    assert (first.has_relations, second.has_relations) == (True, False)
    assert first.batch.subjects == second.batch.subjects


@pytest.mark.parametrize(
    "messages", [transaction(48, relation(1), ROW, ROW, ROW), transaction(24, relation(1), ROW), [keepalive(48)]]
)
def test_a_transaction_that_does_not_come_again_is_not_skipped_in_silence(play, messages):
    with pytest.raises(SourceError, match="does not send it again"):
        play([messages], lsn=17, delivered=2)[1].next()


def test_origins_types_and_messages_are_passed_over(play):
    others = [b"O" + bytes(8) + b"origin\0", b"Y" + bytes(4) + b"\0text\0", b"M\1" + bytes(8) + b"prefix\0\0\0\0\2\0a"]
    stretch = play([transaction(24, *map(wrapped, others), relation(1), ROW)])[1].next()
    assert stretch.batch.ordinals.tolist() == [0]


def random_log(dice):
    """Messages, and for each change its commit's LSN, its ordinal, its bytes and the name of its subject."""
    messages, changes, names = [], [], {}
    for lsn in range(32, 32 * 20, 32):
        messages += [*[keepalive(lsn)] * dice.randrange(2), begin(lsn)]
        for ordinal in range(dice.choice([0, 1, 1, 2, 5, 40])):
            if (oid := dice.choice([1, 2, 2**32 - 1])) not in names or dice.random() < 0.1:
                names[oid] = f"t{len(messages)}"
                messages.append(relation(oid, name=names[oid]))
            is_row = dice.random() < 0.95
            messages.append(insert(oid, f"{lsn}", "x" * dice.choice([0, 100, 100, 3000])) if is_row else truncate(oid))
            changes.append((lsn, ordinal, messages[-1][25:], names[oid] if is_row else {oid}))
        messages.append(commit(lsn))
    return messages, changes


def in_blocks(messages, dice):
    cuts = sorted({0, len(messages), *dice.choices(range(len(messages)), k=dice.choice([3, 30, 200]))})
    return [messages[start:end] for start, end in pairwise(cuts)]


def changes_of(batch):
    subjects = [each if isinstance(each, frozenset) else each.name.table for each in batch.subjects]
    fields = zip(batch.commit_lsns, batch.ordinals, batch.starts, batch.ends, batch.subject_numbers, strict=True)
    return [(lsn, at, batch.data[start:end].tobytes(), subjects[number]) for lsn, at, start, end, number in fields]


@pytest.mark.parametrize("seed", range(20))
def test_each_change_comes_once_and_a_large_transaction_has_its_stretches_to_itself(play, seed):
    dice = random.Random(seed)
    messages, changes = random_log(dice)
    first_lsn, delivered = changes[0][0], dice.randrange(sum(change[0] == changes[0][0] for change in changes))
    messages = messages[messages.index(begin(first_lsn)) :]
    found, was_reached, was_delivered = changes[:delivered], first_lsn, delivered
    for stretch in drained(*play(in_blocks(messages, dice), first_lsn - 7, delivered, is_full=seed % 2)):
        found += changes_of(stretch.batch)
        lsns = sorted(set(stretch.batch.commit_lsns.tolist()))
        assert stretch.xids.tolist() == [lsn // 8 for lsn in lsns]
        assert stretch.reached >= was_reached
        assert found == [change for change in changes if change[:2] < (stretch.reached, stretch.delivered)]
        if was_delivered:
            assert lsns == [was_reached] or (stretch.delivered, lsns) == (was_delivered, [])
        elif stretch.delivered:
            assert lsns == [stretch.reached]
        was_reached, was_delivered = stretch.reached, stretch.delivered
    assert found == changes


def test_a_large_transaction_is_given_before_its_end(play):
    blocks = [[*transaction(24, relation(1), ROW), begin(48)], *[[ROW]] * 100, [commit(48), *transaction(72, ROW)]]
    first, *parts, rest, last = (each for each in drained(*play(blocks, is_full=True)) if len(each.batch))
    assert [(each.reached, each.delivered) for each in (first, rest, last)] == [(48, 0), (72, 0), (96, 0)]
    assert all(part.reached == 48 and part.delivered and len(part.batch.data) < 2 * LIMIT for part in parts)
    assert sum(len(each.batch) for each in (*parts, rest)) == 100
