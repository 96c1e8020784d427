"""Which columns a Relation message lists, and which commits a snapshot sees."""

import random

import numpy as np
import pytest

from lakeflow_cdc.model.log.position import Epoch
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.postgres.position import lsn
from lakeflow_cdc.sources.postgres.position.transactions import sees_all
from lakeflow_cdc.sources.postgres.schema.definition import Partition, PgColumn, PgTable, PgType
from lakeflow_cdc.sources.postgres.stream.batch import Relation, RelationColumn
from lakeflow_cdc.sources.postgres.stream.entries import Entry
from lakeflow_cdc.sources.postgres.stream.matching import match_columns

NAME = TableName("public", "t")
INT, TEXT, DATE = 23, 25, 1082


def table(types, last_number=None, **more):
    """`types` is by the columns' numbers."""
    columns = tuple(PgColumn(number, f"c{number}", PgType("any"), kind, -1, "", 1) for number, kind in types.items())
    return PgTable(1, NAME, columns, last_number or max(types), 1, **more)


def relation(*types, oid=1, names=None):
    columns = (
        RelationColumn(name, kind, -1, False) for name, kind in zip(names or "x" * len(types), types, strict=True)
    )
    return Relation(oid, NAME, "d", tuple(columns))


@pytest.mark.parametrize(
    ("last", "sent", "numbers"),
    [
        (table({1: INT, 2: TEXT}), (INT, TEXT), (1, 2)),
        (table({1: INT, 2: TEXT}), (INT, DATE), None),
        (table({1: INT, 2: TEXT, 3: INT, 4: INT}), (INT, TEXT, INT), (1, 2, 3)),  # 4 cannot have come before 3
        (table({1: INT, 3: DATE}), (INT, DATE), (1, 3)),
        (table({1: INT, 3: TEXT}), (INT, TEXT, TEXT), (1, 2, 3)),
        (table({1: INT, 3: TEXT}), (INT, TEXT), None),  # the dropped column, or the new one
        (table({1: INT, 2: TEXT}, 4), (INT, TEXT, DATE), (1, 2, None)),
        (table({1: INT, 2: TEXT, 4: DATE}), (INT, TEXT, DATE), None),  # 3 came and went, and may have been a date
    ],
)
def test_message_is_matched_by_order_or_not_at_all(last, sent, numbers):
    assert match_columns(relation(*sent), [table({1: INT, 2: TEXT}), last]) == numbers


def test_partition_is_matched_in_its_own_order():
    leaf = Partition(7, TableName("public", "p"), True, 7, 1, order=(2, 1))
    root = table({1: INT, 2: INT}, is_partitioned=True, partitions=(leaf,))
    assert match_columns(relation(INT, INT, oid=7, names=["c2", "c1"]), [root]) == (2, 1)
    assert match_columns(relation(INT, INT, oid=7, names=["c1", "c2"]), [root]) is None


def test_match_is_never_wrong_after_random_ddl():
    dice, matched = random.Random(1), 0
    for _ in range(2000):
        types, last_number, states = {1: INT, 2: dice.choice([INT, TEXT]), 3: TEXT}, 3, []
        states.append(table(types))
        for _ in range(dice.randint(1, 4)):
            if len(types) > 1 and dice.random() < 0.4:
                dropped = dice.choice(list(types)[1:])
                types = {number: kind for number, kind in types.items() if number != dropped}
            else:
                types = types | {(last_number := last_number + 1): dice.choice([INT, TEXT, DATE])}
            states.append(table(types, last_number))
        actual, known = dice.choice(states), states[0].by_number.keys() | states[-1].by_number.keys()
        numbers = match_columns(relation(*(column.type_id for column in actual.columns)), [states[0], states[-1]])
        assert numbers in (None, tuple(number if number in known else None for number in actual.by_number))
        matched += numbers is not None
    assert matched > 1000


@pytest.mark.parametrize(
    ("snapshot", "xid", "is_seen"),
    [
        ("10:20:10,15", 14, True),
        ("10:20:10,15", 15, False),
        ("10:20:", 20, False),
        (f"{2**32 - 5}:{2**32 + 9}:{2**32 - 5},{2**32 + 4}", 2**32 - 2, True),
        (f"{2**32 - 5}:{2**32 + 9}:{2**32 - 5},{2**32 + 4}", 4, False),
        (f"{2**32 - 5}:{2**32 - 2}:", 3, False),  # The ids have wrapped around since the snapshot.
    ],
)
def test_visibility_holds_across_a_wraparound(snapshot, xid, is_seen):
    assert sees_all(snapshot, np.array([xid], np.uint32)) == is_seen


def test_boundary_lies_between_its_two_records():
    end = lsn.parse("1F/0")
    position = lsn.position_at(lsn.boundary(end), Epoch(2, "", ""))
    assert lsn.position_at(end - 24, Epoch(2, "", "")) < position < lsn.position_at(end, Epoch(2, "", ""))
    assert (position.epoch, lsn.printed(lsn.aligned(lsn.lsn_of(position)))) == (2, "1F/0")


@pytest.mark.parametrize(("offset", "end"), [(40, 0), (8192 + 24, 8192), (8192 + 40, 8192 + 40), (64, 64)])
def test_header_is_taken_off_the_insert_position(offset, end):
    assert lsn.without_header((16 << 20) + offset, 8192, 16 << 20) == (16 << 20) + end


def test_entry_of_many_partitions_fits_in_a_message():
    leaves = tuple(Partition(oid, TableName("public", f"events_{oid}"), True, oid, oid) for oid in range(10_000))
    entry = Entry(table({1: INT}, is_partitioned=True, partitions=leaves), 8)
    assert len(entry.encode()) < 300_000
    assert Entry.decode(entry.encode()) == entry
