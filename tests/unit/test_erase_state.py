"""The decisions of `erase`, and what it does to the control tables."""

from contextlib import nullcontext
from dataclasses import replace

import pytest

from lakeflow_cdc.apply.cascades.store import needed_by_children
from lakeflow_cdc.context import Context
from lakeflow_cdc.control.control import open_control
from lakeflow_cdc.control.runs import RunLog
from lakeflow_cdc.model.log.cascades import ForeignKey
from lakeflow_cdc.model.names import Route, SourceTable, TableName
from lakeflow_cdc.model.rules.masks import Mask
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.state.chunks import Chunk
from lakeflow_cdc.model.state.failures import Failures, Work
from lakeflow_cdc.model.state.progress import Applied, Halt
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.model.state.runs import Run
from lakeflow_cdc.ops.erase import reach, state
from lakeflow_cdc.ops.erase.search import columns_in
from lakeflow_cdc.ops.requests import require_copied
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.rules.routing import rule_of
from tests.stored.samples import IN_JSON
from tests.support.changes import ROUTE, TIME, at, copy_of
from tests.support.traces import files_with

QUOTING = "A rule's expression fails on the row with k = 4242: [CAST_INVALID_INPUT] The value 'Zebedee' is wrong."


def family(*names):
    """Each is the child of the one before it."""
    copies, keys, parent = {}, (), None
    for name in (TableName("shop", table) for table in names):
        keys += (ForeignKey(name, ("v",), parent, ("k",), "cascade", None),) if parent else ()
        copy, parent = copy_of((None, 10, 10)), name
        route = Route(SourceTable("main", name), name)
        copies[name.table] = replace(copy, id=name.table, route=route, schema=replace(copy.schema, foreign_keys=keys))
    return copies


def test_erasure_reaches_descendants_and_knows_which_keys_it_cannot_follow():
    a, b, c, d = family("a", "b", "c", "d").values()
    assert reach.reached([a, b, c, d], {b.route.target}) == [b, c, d]
    assert [(link.child.id, link.parent.id) for link in reach.links([b, c, d])] == [("c", "b"), ("d", "c")]
    assert [reach.unfollowable_parents(copy, [b, c, d]) for copy in (b, c, d)] == [[], [], []]
    assert (reach.reached([a, c], {a.route.target}), reach.unfollowable_parents(c, [a, c])) == ([a, c], [b.table.name])
    hashed = a.with_mask(Mask(hash=("k",)))
    assert (reach.links([hashed, b]), reach.unfollowable_parents(b, [hashed, b])) == ([], [a.table.name])


@pytest.mark.parametrize(
    ("condition", "used"),
    [("ID = 1 AND `a b` = 'name'", ["id", "a b"]), ("id * 2 = 4", ["id"]), ("hash(*) = 1", ["id", "name", "a b"])],
)
def test_columns_of_a_condition(condition, used):
    assert columns_in(condition, ["id", "name", "a b"]) == used


def test_cascades_are_kept_for_a_stopped_child_that_is_behind():
    a, b = family("a", "b").values()
    route_states = {a.route: RouteState(TableRule(), a, Applied("a", at(30), 0))}
    for position, halt, needed in ((20, Halt("stop", ""), at(20)), (20, Halt("recopy", ""), None), (30, None, None)):
        route_states[b.route] = RouteState(TableRule(), b, Applied("b", at(position), 0), halt)
        assert needed_by_children(a, route_states) == needed


def test_cascades_are_kept_while_the_table_catches_up_with_its_copy():
    copy = copy_of((None, 10, 30))
    route_states = {copy.route: RouteState(TableRule(), copy, Applied("copy", at(20), 0))}
    assert needed_by_children(copy, route_states) < copy.replay_after


def test_unfinished_copy_is_not_touched():
    with pytest.raises(Exception, match="is being copied"):
        require_copied([RouteState(TableRule(), copy_of((5, 10, 10)))])


@pytest.fixture
def config(tmp_path):
    source = {"type": "mysql", "host": "127.0.0.1", "user": "unused", "include": "*"}
    sink = {"format": "delta", "path": str(tmp_path)}
    return load({"version": 1, "name": "shop", "sources": {"main": source}, "sink": sink})


def test_failed_attempts_lose_what_their_errors_quoted_and_keep_their_counts(config, tmp_path):
    control = open_control(config, None, rule_of)
    for attempts in control.attempts.values():
        attempts.attempt("copy", "shop.t", lambda: int("Zebedee"))
    assert len(files_with("Zebedee", tmp_path)) == len(control.attempts)
    with state.control_cleared(Context.open(config, None), [ROUTE], nullcontext):
        pass
    assert files_with("Zebedee", tmp_path) == []
    failures = control.attempts["apply"].failures()["copy"]
    assert failures.errors == 1
    assert failures.cause.startswith("ValueError (")


def test_record_of_a_job_loses_what_its_error_quoted(config, tmp_path):
    runs, run = RunLog.of(config), next(sample for sample in IN_JSON.values() if isinstance(sample, Run))
    runs.write("apply-1", replace(run, state="failed", error="KeyError: Zebedee."))
    with state.control_cleared(Context.open(config, None), [ROUTE], nullcontext):
        pass
    assert files_with("Zebedee", tmp_path) == []
    assert runs.read()["apply-1"].error.startswith("KeyError (")


@pytest.mark.parametrize("is_stopped", [False, True])
def test_reason_of_a_failing_table_loses_what_its_error_quoted(is_stopped):
    reason = Failures(Work("shop.t"), TIME, cause="KeyError: Zebedee.", is_stopped=is_stopped).reason
    assert "Zebedee" in reason
    assert "Zebedee" not in state.unquoted(reason)


def test_halt_in_a_row_that_has_been_superseded_goes_too(config, tmp_path):
    control, going = open_control(config, None, rule_of), Applied("copy", at(40), 0)
    rows = {replace(ROUTE, target=TableName("shop", f"t{number}")): going for number in range(50)}
    control.applied.write(rows | {ROUTE: replace(going, halt=Halt("stop", QUOTING))})
    control.applied.update({ROUTE: going}, {}, [*rows, ROUTE])
    assert files_with("Zebedee", tmp_path)
    with state.control_cleared(Context.open(config, None), [ROUTE], nullcontext):
        pass
    assert files_with("Zebedee", tmp_path) == []


def test_control_tables_and_logs_lose_every_key_and_quotation(config, tmp_path):
    control, copy = open_control(config, None, rule_of), copy_of((987654321987, 10, 10), (None, 20, 30))
    control.copies.record(begun=[copy], chunks=[(copy, copied) for copied in copy.chunks], refused=[(ROUTE, QUOTING)])
    control.copies.record(partial=[copy])
    control.applied.write({ROUTE: Applied(copy.id, at(40), 0, halt=Halt("stop", QUOTING))})
    (logs := config.local_folder / "logs").mkdir()
    for name in ("spark.log", "spark.old"):
        (logs / name).write_text(QUOTING)
    with state.control_cleared(Context.open(config, None), [ROUTE], nullcontext) as left:
        left += state.clear_logs(config)
    assert (
        left == [file for text in ("987654321987", "k = 4242", "Zebedee") for file in files_with(text, tmp_path)] == []
    )
    after = open_control(config, None, rule_of).all_route_states()[ROUTE]
    assert [copied.chunk for copied in after.copy.chunks] == [Chunk(0, None, None)]
    assert (after.copy.id, after.copy.replay_after, after.copy.high) == (copy.id, copy.replay_after, copy.high)
    assert (after.applied.position, after.halt.kind) == (at(40), "stop")
    assert control.copies.read()[ROUTE].is_partial
    assert after.halt.reason.startswith("A rule's expression fails (")
