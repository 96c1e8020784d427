"""Which messages of the topic tell a table's changes between two positions."""

import pytest

from lakeflow_cdc.apply.plan.log_search import messages_between
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.names import TableName
from tests.support.changes import at, copy_of
from tests.support.headers import beat, gap, rows, schema_change, topic

OTHER = TableName("shop", "other")
LOG = topic(rows(4), rows(5), beat(10), rows(11), rows(12, table=OTHER), beat(20), rows(25), beat(30))


def search(messages, start=10):
    wanted, has_ddl = messages_between(messages, copy_of((None, 1, 1)), at(start), at(30))
    return [offset for offset, _ in wanted], has_ddl


@pytest.mark.parametrize("expired", range(4))
def test_what_the_lake_has_may_have_expired(expired):
    assert search(LOG[expired:]) == ([3, 6], False)


@pytest.mark.parametrize("kept", [*(LOG[first:] for first in range(4, 9)), LOG[:3] + LOG[4:], LOG[:6] + LOG[7:]])
def test_any_later_message_is_missed(kept):
    with pytest.raises(TableError, match="further behind than Kafka reaches"):
        search(kept)


def test_search_may_begin_inside_a_group():
    assert search(LOG, start=12) == ([6], False)


def test_only_the_tables_own_ddl_since_the_start_counts():
    log = topic(gap(3), schema_change(5), beat(10), gap(11, "other"), beat(20), schema_change(21), beat(30))
    assert (search(log), search(log, start=22)) == (([], True), ([], False))
    with pytest.raises(TableError, match="needs a new copy"):
        search(log, start=2)
