"""The arrangements of servers that are too dear to start for a test."""

from dataclasses import replace
from datetime import timedelta

import pytest

from lakeflow_cdc.sources.mysql.position.freshness import UNKNOWN, Freshness
from lakeflow_cdc.sources.mysql.position.replication import Channel, Role
from tests.support.changes import TIME, at

OWN, SOURCE, FURTHER = 2, 1, 7
HEARD, WRITTEN = TIME - timedelta(seconds=5), TIME - timedelta(seconds=50)
RUNNING = Channel("", SOURCE, receives=True, applies=True, has_applied_all=True, heartbeats=1, idle_at=HEARD)
BEHIND = replace(RUNNING, has_applied_all=False, seconds_behind=99)
STOPPED = replace(RUNNING, receives=False, applies=False)


def through(channel, writers, failed_over=False, has_rival=False, read_to=10, **role):
    freshness = Freshness(failed_over)
    freshness.observe(Role(TIME, OWN, channels=(channel,) if channel else (), **role), at(10), has_rival)
    return freshness.through(at(read_to), dict.fromkeys(writers, WRITTEN))


def test_what_was_seen_counts_only_for_a_reader_that_has_come_so_far():
    assert (through(None, [OWN]), through(None, [OWN], read_to=9)) == (TIME, WRITTEN)
    assert (through(RUNNING, [SOURCE]), through(RUNNING, [SOURCE], read_to=9)) == (HEARD, WRITTEN)


def test_heartbeats_of_a_source_that_is_a_replica_itself_do_not_count():
    assert through(RUNNING, [SOURCE, FURTHER]) == WRITTEN


def test_replica_that_commits_out_of_order_goes_by_its_oldest_open_transaction():
    assert through(BEHIND, [SOURCE], commits_in_order=False) == TIME - timedelta(seconds=100)


def test_replica_that_does_not_log_what_it_applies_is_never_fresh():
    assert through(RUNNING, [SOURCE], logs_replicated=False) == UNKNOWN


def test_primary_with_a_rival_is_not_fresh():
    assert through(None, [OWN], has_rival=True) == WRITTEN


@pytest.mark.parametrize(
    ("channel", "more", "expected"),
    [
        (RUNNING, {}, TIME),  # the active one of two that follow each other
        (RUNNING, {"read_only": True}, HEARD),
        (BEHIND, {}, WRITTEN),
        (STOPPED, {}, WRITTEN),
        (STOPPED, {"failed_over": True}, TIME),
    ],
)
def test_replica_that_is_written_to(channel, more, expected):
    assert through(channel, [SOURCE, OWN], **more) == expected
