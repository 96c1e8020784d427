"""Damaged messages of PostgreSQL are refused, or give what a plain reader of one byte at a time finds in them.

The stream has no checksum, so damage within a text or a number can only be passed on.
"""

import io
import os
import random
from collections import Counter

import pytest

from lakeflow_cdc.model.errors import SourceError, TableError
from lakeflow_cdc.model.log import segment
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.table import OP
from lakeflow_cdc.sources.postgres.schema.definition import PgColumn, PgTable, PgType
from lakeflow_cdc.sources.postgres.stream import gathering
from lakeflow_cdc.sources.postgres.stream.batch import Layout
from lakeflow_cdc.sources.postgres.stream.tuples import decode_changes
from tests.support.postgres.messages import UNCHANGED, Played, change, keepalive, relation, transaction, truncate

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300"))
NAMES = ["c0", "c1", "c2"]
COLUMNS = tuple(PgColumn(at + 1, name, PgType("text"), 25, -1, "text", 1) for at, name in enumerate(NAMES))
TABLE = PgTable(1, TableName("s", "t"), COLUMNS, 3, 1, key=(1,))
HEADER = 25


def random_change(dice):
    def row(*more):
        return [str(dice.random()), *dice.choices([None, "", "é", "tnuNKO", "x" * 300, *more], k=2)]

    old = dice.choice([{"K": ["key", None, None]}, {"O": row(UNCHANGED)}])
    new = row(UNCHANGED)
    return dice.choice(
        [change("I", 1, N=row()), change("D", 1, **old), change("U", 1, N=new), change("U", 1, **old, N=new)]
    )


def damaged(message, dice):
    """It keeps its first byte, as libpq gives no empty message."""
    data, at = bytearray(message), dice.randrange(min(HEADER, len(message) - 1), len(message))
    at = min(at, dice.choice([at, HEADER + dice.randrange(16)]))
    noise = bytes([dice.choice([*b"tnubNKOIUDBCRTYM\0\1\x7f\xff", dice.randrange(256)])])
    start, end, inserted = dice.choice(
        [(at, at + 1, noise), (at, at + 4, noise * 4), (at, at, noise), (at, at + 1, b""), (at, len(data), b"")]
    )
    data[start:end] = inserted
    return bytes(data)


def plain_images(message):
    """The op and the values of each image. Raises ValueError if the message is not well formed."""
    reader, tuples = io.BytesIO(message), {}

    def take(count):
        if len(piece := reader.read(count)) < count:
            raise ValueError
        return piece

    def cell():
        if (letter := take(1)) not in b"tnu":
            raise ValueError
        return take(int.from_bytes(take(4))).decode() if letter == b"t" else None if letter == b"n" else UNCHANGED

    form = take(5)[:1]
    while letter := reader.read(1):
        form, tuples[letter] = form + letter, [cell() for _ in range(int.from_bytes(take(2)))]
    if form not in (b"IN", b"DK", b"DO", b"UN", b"UKN", b"UON") or any(len(row) != 3 for row in tuples.values()):
        raise ValueError
    new = tuples.get(b"N")
    if form == b"IN":
        return [("c", new)]
    old = tuples.get(b"O") or [tuples.get(b"K", new)[0], UNCHANGED, UNCHANGED]
    if not new:
        return [("d", old)]
    old = [UNCHANGED if was is None and now is UNCHANGED else was for was, now in zip(old, new, strict=True)]
    return [("b", old), ("u", [was if now is UNCHANGED else now for was, now in zip(old, new, strict=True)])]


def gathered(monkeypatch, blocks):
    monkeypatch.setattr(gathering, "time", stream := Played(blocks, is_full=True))
    return gathering.Gatherer(stream, 8, 0).next().batch


def images(batch):
    rows = decode_changes(batch, TABLE, {0: Layout.of(COLUMNS)}, ["c0"], None, Counter())
    rows.validate(full=True)
    return [
        (row[OP], [UNCHANGED if name in (row.get(segment.UNCHANGED) or ()) else row[name] for name in NAMES])
        for row in rows.to_pylist()
    ]


def test_sound_rows_are_read_as_the_plain_reader_does(monkeypatch):
    dice = random.Random(1)
    changes = [random_change(dice) for _ in range(ROUNDS)]
    batch = gathered(monkeypatch, [transaction(24, relation(1, 3), *changes)])
    assert images(batch) == [image for message in changes for image in plain_images(message[HEADER:])]


@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_row_is_refused_or_read_as_it_stands(monkeypatch, seed):
    dice, outcomes = random.Random(seed), Counter()
    for _ in range(ROUNDS):
        changes = [random_change(dice) for _ in range(dice.randint(1, 3))]
        at = dice.randrange(len(changes))
        changes[at] = damaged(changes[at], dice)
        try:
            found = images(gathered(monkeypatch, [transaction(24, relation(1, 3), *changes)]))
        except (SourceError, TableError) as error:
            outcomes[type(error)] += 1
        else:
            assert found == [image for message in changes for image in plain_images(message[HEADER:])]
            outcomes["read"] += 1
    assert len(outcomes) == 3


@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_frame_is_refused_or_leaves_each_change_in_its_transaction(monkeypatch, seed):
    dice, refused = random.Random(seed), 0
    for _ in range(ROUNDS):
        rows = [random_change(dice) for _ in range(3)]
        messages = [*transaction(32, relation(1, 3), *rows[:2]), keepalive(64)]
        messages += transaction(64, truncate(1, 2), rows[2])
        at = dice.choice([index for index, message in enumerate(messages) if message not in rows])
        is_frame = messages[at][HEADER : HEADER + 1] in (b"B", b"C")
        messages[at : at + 1] = dice.choice([[damaged(messages[at], dice)], [messages[at]] * 2 * dice.randrange(2)])
        cut = dice.randrange(1, len(messages))
        try:
            batch = gathered(monkeypatch, [messages[:cut], messages[cut:]])
        except SourceError:
            refused += 1
            continue
        fields = zip(batch.starts, batch.ends, batch.commit_lsns, strict=True)
        found = [(batch.data[a:b].tobytes(), lsn) for a, b, lsn in fields]
        wanted = [(row[HEADER:], lsn) for row, lsn in zip(rows, (32, 32, 64), strict=True)]
        # A transaction that has lost its Commit stays open.
        assert [each for each in found if each[0][:1] != b"T"] in ([wanted, wanted[:2]] if is_frame else [wanted])
    assert refused > ROUNDS / 2
