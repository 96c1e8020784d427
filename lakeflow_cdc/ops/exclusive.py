"""Lets a command write to landed tables beside a running apply."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from threading import Event

from lakeflow_cdc.apply.cuts.cutter import record_cut
from lakeflow_cdc.context import Context
from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.route_state import RouteState

_TIMEOUT_SECONDS = 600


def require_copied(route_states: Iterable[RouteState]) -> None:
    """Refuse a route that is being copied, since it has uncommitted files, and commit metadata that it may need."""
    for route_state in route_states:
        if route_state.copy and route_state.is_active and (route_state.is_staged or not route_state.copy.finished):
            raise LakeflowError(f"{route_state.copy.route} is being copied. Try again when it is live.")


@contextmanager
def between_batches(context: Context, targets: Sequence[TableName]) -> Iterator[list[Copy]]:
    """Make apply wait for the block, and yield the targets' copies. A consistent cut is recorded afterwards.

    The block begins once no step is under way that may need an earlier version of a target.
    """
    control = context.control
    locks, deadline = control.locks, time.monotonic() + _TIMEOUT_SECONDS
    with ExitStack() as stack:
        apply_is_idle = stack.enter_context(locks.job("apply", Event(), wait=False))
        if not (apply_is_idle or locks.cover_every_job):
            raise LakeflowError(
                "With its state in an object store or a volume, a pipeline must not apply meanwhile. Stop it first."
            )
        while True:
            with locks.named("batch"):
                route_states = [state for route, state in control.all_route_states().items() if route.target in targets]
                require_copied(route_states)
                if not any(state.applied and state.applied.merging_to and state.is_active for state in route_states):
                    yield [state.copy for state in route_states if state.copy]
                    record_cut(context)
                    control.hurry.ask()  # A target whose changes wait for its `freshness` is not in that cut.
                    return
            if apply_is_idle or time.monotonic() > deadline:
                raise LakeflowError("A commit to the table has not ended. Run `apply --once`, and try again.")
            time.sleep(0.2)
