"""Which headers apply keeps from one batch to the next."""

import pytest

from lakeflow_cdc.apply.read.header_index import HeaderIndex
from lakeflow_cdc.apply.read.kept_headers import extended, trimmed
from tests.support.changes import at
from tests.support.headers import beat, rows, topic

MESSAGES = topic(beat(10), rows(11), beat(20), rows(21), beat(30), rows(31), beat(40), rows(41))


def offsets(index):
    return [message.offset for message in index.messages]


def test_batch_follows_the_kept_headers_unless_its_topic_was_made_anew():
    assert offsets(extended(HeaderIndex(MESSAGES[:3]), MESSAGES[3:5])) == [0, 1, 2, 3, 4]
    assert offsets(extended(HeaderIndex(MESSAGES[:3]), [])) == [0, 1, 2]
    assert offsets(extended(HeaderIndex(MESSAGES[:3]), MESSAGES[2:4])) == [2, 3]


@pytest.mark.parametrize(
    ("positions", "most", "kept"),
    [
        ([], 100, [7]),
        ([30, 40], 100, [5, 6, 7]),
        ([10, 40], 100, list(range(8))),
        ([10, 20], 5, [3, 4, 5, 6, 7]),
        ([40], 0, []),
    ],
)
def test_headers_stay_for_the_table_that_is_furthest_back_within_the_bound(positions, most, kept):
    assert offsets(trimmed(HeaderIndex(MESSAGES), map(at, positions), most)) == kept


def test_table_that_stands_before_all_the_headers_keeps_none():
    assert offsets(trimmed(HeaderIndex(MESSAGES[3:]), [at(10)], 100)) == [7]
