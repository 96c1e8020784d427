"""When the gathered events make a segment."""

import pytest

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.table import Column
from lakeflow_cdc.sources.mysql.binlog.event_types import INSERT
from lakeflow_cdc.sources.mysql.binlog.pending import Pending
from lakeflow_cdc.sources.mysql.binlog.rows import decode_events
from lakeflow_cdc.sources.mysql.binlog.table_map import Field, RowLayout

LIMIT = 16 << 20


def bytes_when_full(tables, image_bytes, commits=True, earlier_tables=0):
    pending, images = Pending(), b"\0" + (image_bytes - 3).to_bytes(2, "little") + bytes(image_bytes - 3)
    fields = (Field("blob", 2, variable=True),)
    layouts = [RowLayout(TableName("shop", f"t{number}"), fields) for number in range(tables + earlier_tables)]
    pending.events += [(layout, b"\1", INSERT, 1, 4, 0, 0, False) for layout in layouts[tables:]]
    pending.whole = earlier_tables
    while not pending.is_full(LIMIT):
        for _ in range(100):
            pending.events.append((layouts[len(pending.events) % tables], images, INSERT, 1, 4, 0, 0, False))
        pending.whole = len(pending.events) if commits else pending.whole
    assert commits or pending.has_large_transaction(LIMIT)
    return sum(len(event[1]) for event in pending.events)


@pytest.mark.parametrize(
    ("shape", "limits"),
    [
        ({"tables": 2}, 1),
        ({"tables": 1000}, 3),
        ({"tables": 5000}, 3),
        ({"tables": 1000, "commits": False}, 1),
        ({"tables": 1000, "commits": False, "earlier_tables": 1000}, 1),
        ({"tables": 1, "earlier_tables": 1000}, 1),
    ],
)
def test_segment_grows_only_over_many_tables_and_whole_transactions(shape, limits):
    assert bytes_when_full(image_bytes=8000, **shape) == pytest.approx(limits * LIMIT, rel=0.06)


@pytest.mark.parametrize("commits", [True, False])
def test_small_events_count_for_the_memory_that_they_take(commits):
    assert bytes_when_full(2, 10, commits) < LIMIT / 20


def columns(kind, width, lake_type, **more):
    return tuple(Field(kind, width, column=Column(f"c{number}", lake_type), **more) for number in range(200))


NUMBERS, NO_NULLS, ALL_NULL = columns("bigint", 8, "bigint"), bytes(25), b"\xff" * 25
DENSE = NO_NULLS + bytes(1600)
# The fields, the images of the first event, and those of each later one.
GROWING = {
    "narrow": (columns("int", 4, "int")[:1], bytes(5), bytes(8000)),
    "mostly NULL": (NUMBERS, ALL_NULL, ALL_NULL * 300),
    "NULL after a full event": (NUMBERS, DENSE, ALL_NULL * 300),
    "NULL after a full row": (NUMBERS, DENSE + ALL_NULL * 250, DENSE + ALL_NULL * 250),
    "decimals": (columns("decimal", 4, "decimal(9,0)", precision=9), ALL_NULL, ALL_NULL * 300),
    "labels": (columns("enum", 1, "string", labels=("x" * 60,)), *[(NO_NULLS + b"\1" * 200) * 30] * 2),
    "padding": (columns("char", 1, "binary", variable=True, precision=99), *[(NO_NULLS + bytes(200)) * 30] * 2),
}


@pytest.mark.parametrize("commits", [True, False])
@pytest.mark.parametrize("name", GROWING)
def test_rows_that_grow_when_decoded_count_for_that(name, commits):
    fields, first, later = GROWING[name]
    pending, layout = Pending(), RowLayout(TableName("shop", "t"), fields)
    while not pending.is_full(LIMIT):
        pending.events.append((layout, later if pending.events else first, INSERT, 1, 4, 0, 0, False))
        pending.whole += commits
    decoded, _ = decode_events(layout, pending.events[-1:])
    assert 2 * LIMIT < decoded.rows.nbytes * len(pending.events) < 4.5 * LIMIT
    assert pending.has_large_transaction(LIMIT) != commits


def test_undone_rows_no_longer_count():
    pending, layout = Pending(), RowLayout(TableName("shop", "t"), NUMBERS)
    pending.events += [(layout, DENSE, INSERT, 1, 4, place, 0, False) for place in range(10)]
    assert pending.is_full(10_000)
    pending.undo(1)
    assert not pending.is_full(10_000)
