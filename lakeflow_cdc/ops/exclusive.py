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

_PATIENCE_SECONDS = 600


def require_copied(route_states: Iterable[RouteState]) -> None:
    """An unfinished copy has files that are written and not yet committed, and notes that it may need."""
    for one in route_states:
        if one.copy and one.is_active and (one.is_staged or not one.copy.finished):
            raise LakeflowError(f"{one.copy.route} is being copied. Try again when it is live.")


@contextmanager
def between_batches(context: Context, targets: Sequence[TableName]) -> Iterator[list[Copy]]:
    """Gives the targets' copies, once no step is under way that may need an earlier version. Apply waits meanwhile."""
    control = context.control
    locks, deadline = control.locks, time.monotonic() + _PATIENCE_SECONDS
    with ExitStack() as stack:
        alone = stack.enter_context(locks.job("apply", Event(), wait=False))
        if not (alone or locks.cover_every_job):
            raise LakeflowError(
                "With its state in an object store or a volume, a pipeline must not apply meanwhile. Stop it first."
            )
        while True:
            with locks.named("batch"):
                route_states = [one for route, one in control.all_route_states().items() if route.target in targets]
                require_copied(route_states)
                if not any(one.applied and one.applied.merging_to and one.is_active for one in route_states):
                    yield [one.copy for one in route_states if one.copy]
                    record_cut(context)
                    control.hurry.ask()  # a target whose changes are held back is not in that cut
                    return
            if alone or time.monotonic() > deadline:
                raise LakeflowError("A commit to the table has not ended. Run `apply --once`, and try again.")
            time.sleep(0.2)
