"""Which copies the snapshot job reads next."""

from dataclasses import replace
from datetime import timedelta

from lakeflow_cdc.model.log.cascades import ForeignKey
from lakeflow_cdc.model.names import Route, SourceTable, TableName
from lakeflow_cdc.model.state.failures import DEATHS_BEFORE_ALONE, Failures, Work
from lakeflow_cdc.snapshot.plan import NextWaves, next_waves
from tests.support.changes import TIME, copy_of

LATER = TIME + timedelta(seconds=5)
FAILING = Failures(Work("t"), TIME, errors=1, cause="No.", retry_at=TIME)
STOPPED = replace(FAILING, is_stopped=True)


def copy(table, *keys):
    name, whole = TableName("shop", table), copy_of()
    schema = replace(whole.schema, foreign_keys=keys)
    return replace(whole, route=Route(SourceTable("main", name), name), id=table, chunks=(), schema=schema)


A, B, C = map(copy, "abc")


def test_one_failing_table_goes_by_itself_in_each_turn_and_the_longest_waiting_first():
    earlier = replace(FAILING, retry_at=TIME - timedelta(seconds=1))
    assert next_waves([(A, FAILING), (B, earlier), (C, None)], TIME, ()) == NextWaves(B, False, [C])


def test_table_goes_alone_only_after_several_deaths():
    died = replace(FAILING, errors=0, deaths=DEATHS_BEFORE_ALONE - 1)
    suspect = replace(died, deaths=DEATHS_BEFORE_ALONE)
    assert next_waves([(A, died), (B, suspect), (C, None)], TIME, ()) == NextWaves(B, True, [A, C])


def test_job_waits_for_a_failing_table_and_not_for_a_stopped_one():
    assert next_waves([(A, replace(FAILING, retry_at=LATER))], TIME, ()) == NextWaves(None, False, [], LATER)
    assert next_waves([(A, replace(STOPPED, retry_at=LATER))], TIME, ()) == NextWaves(None, False, [], None)


def test_stopped_table_is_tried_once_and_again_only_while_others_are_copied():
    assert next_waves([(A, STOPPED)], TIME, ()).apart == A
    assert not next_waves([(A, STOPPED)], TIME, {"a"}).has_work
    assert next_waves([(A, STOPPED), (B, None)], TIME, {"a"}).apart == A


def test_child_waits_for_a_failing_parent_and_not_for_a_stopped_one():
    def key(table, parent):
        return ForeignKey(TableName("shop", table), ("k",), TableName("shop", parent), ("k",), "cascade", "cascade")

    parent, child = copy("p", key("p", "top")), copy("c", key("c", "p"), key("p", "top"))
    assert next_waves([(parent, FAILING), (child, None)], TIME, ()).together == []
    assert next_waves([(parent, STOPPED), (child, None)], TIME, ()).together == [child]
