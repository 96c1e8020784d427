"""The cascades of one step: gathers the parent changes, has them replayed, and stores the cascaded changes."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from pyspark.sql import DataFrame

from lakeflow_cdc.apply.cascades.spark import Cascades, as_changes, referenced
from lakeflow_cdc.apply.cascades.store import CascadeStore
from lakeflow_cdc.apply.steps import MessageRefs, Step
from lakeflow_cdc.control.control import Control
from lakeflow_cdc.model.errors import OutdatedError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.sources.protocol import ChangeSource


def cascaded_changes(
    step: Step,
    control: Control,
    source: ChangeSource,
    read_messages: Callable[[MessageRefs], DataFrame],
    changes: DataFrame,
    landed: DataFrame,
    max_ranges: int,
) -> DataFrame:
    """Return the changes that cascades make. `changes` are the logged ones, and `landed` the rows before them."""
    assert step.merge
    spark, copy = changes.sparkSession, replace(step.copy, schema=step.copy.masked)
    start, end = step.before.position, step.after.position
    route_states = [state for route, state in control.route_states().items() if route.table.source == copy.table.source]
    copies = {state.copy.id: state.copy for state in route_states if state.copy}
    of_parents = {}
    for name, copy_id in step.merge.through.items():
        if copy_id not in copies:
            raise OutdatedError(f"A cascade may have reached it through {name}, which has been copied again since.")
        of_parents[name] = CascadeStore(control.cascades, copies[copy_id]).read(
            spark, start, end, referenced(copy, name)
        )
    logged = {cause: read_messages(values) for cause, values in step.merge.parent_changes.items()}
    store, earlier = CascadeStore(control.cascades, copy), None
    if start < copy.high:
        earlier = store.read(spark, Position(0, 0), start, copy.schema.columns)
    elif needed := _needed_by_children(step, route_states):
        store.trim(needed)
    row_changes = Cascades(source, copy, start, end, max_ranges).replayed(logged, of_parents, changes, landed, earlier)
    return as_changes(store.write(row_changes, start))


def _needed_by_children(step: Step, route_states: Iterable[RouteState]) -> Position | None:
    """Return the earliest position whose cascaded changes a child needs, or None while a child is being copied."""
    children = [state for state in route_states if state.copy and step.copy.table.name in state.copy.schema.ancestors]
    # A child that is stopped counts too, since it may resume.
    positions = [
        child.applied.position if child.applied else None
        for child in children
        if not child.halt or child.halt.kind == "stop"
    ]
    return None if None in positions else min([step.before.position, *filter(None, positions)])
