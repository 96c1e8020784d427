"""What `schema_changes` asks of a new copy. The log does not show what became of the table since the earlier copy."""

from dataclasses import replace

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.rules.masks import hides_more
from lakeflow_cdc.model.schema.column_changes import ColumnChanges
from lakeflow_cdc.model.schema.kept_columns import beside, newly_kept
from lakeflow_cdc.model.schema.table import KeptColumn
from lakeflow_cdc.model.schema.target import key_mismatch
from lakeflow_cdc.model.state.approval import approval_of, asking, asks_for_approval, what_waits
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.route_state import RouteState

_UNSEEN = "It needs a new copy, which would show its rows as they are now, even after a TRUNCATE."


def under_schema_policy(route_state: RouteState, copy: Copy) -> Copy:
    """Return the new copy with the columns that it is to keep, or raise TableError if it must wait for a person.

    A copy that begins empty, as a feed's does, meets each schema change in the log, so the policy applies there.
    """
    earlier = route_state.copy
    if not (earlier and copy.number and route_state.shown_through):
        return copy
    if copy.rule.schema_changes == "approve":
        _require_approval(route_state, earlier, copy)
    is_another_table = bool(route_state.halt and route_state.halt.kind in ("replaced", "dropped", "gone"))
    if copy.rule.schema_changes == "follow" or is_another_table or not copy.recopy_history.has_earlier_rows:
        return copy
    return replace(copy, schema=replace(copy.schema, kept=_kept(earlier, copy)))


def changes_since(earlier: Copy, copy: Copy) -> ColumnChanges:
    return ColumnChanges.by_name(earlier.schema.columns, copy.schema.columns)


def _require_approval(route_state: RouteState, earlier: Copy, copy: Copy) -> None:
    """Raise TableError unless the copy is approved. `resnapshot` approves of any rows, but of no other columns."""
    halt, mask = route_state.halt, copy.rule.mask
    phrases = changes_since(earlier, copy).arrivals_and_departures(lambda name: mask.hiding(name) != "exclude")
    was_waiting = bool(halt and asks_for_approval(halt.reason))
    # The earlier copy was approved, and has only failed to start.
    is_repeated = not (earlier.finished or halt or route_state.rule_change)
    if not (phrases or was_waiting) and (route_state.asked or is_repeated):
        return
    causes = [route_state.recopy_request, what_waits(halt.reason) if halt else None]
    changed = [f"Since its last copy, the source has {' and '.join(phrases)}."] if phrases else []
    reason = asking([*filter(None, causes), _UNSEEN, *changed])
    if approval_of(reason) not in route_state.approvals:
        raise TableError(reason)


def _kept(earlier: Copy, copy: Copy) -> tuple[KeptColumn, ...]:
    """Return the columns whose values the swap is to take over from the target. What the rules now hide is let go."""
    dropped = changes_since(earlier, copy).dropped if copy.rule.schema_changes == "keep" else ()
    old_mask, mask = earlier.rule.mask, copy.rule.mask
    kept = [
        column
        for column in (*earlier.schema.kept, *newly_kept(earlier.masked, (column.name for column in dropped)))
        if not hides_more(mask.hiding(column.origin), old_mask.hiding(column.origin))
        and (mask.hiding(column.origin) != "hash" or mask.key_id == old_mask.key_id)
    ]
    keeping = beside(kept, copy.landed.columns, may_set_aside=not copy.spec.target_id)
    if not keeping or (copy.rule.keeps_history and not copy.schema.key):  # A history sets the values aside itself.
        return ()
    if mismatch := key_mismatch(earlier.landed, copy.landed) if copy.schema.key else "it has no key":
        raise TableError(
            f"Its new copy cannot keep the values of {', '.join(keeping)}, which the source has dropped: {mismatch}. "
            "Save those values if you need them, and give its rule `schema_changes: follow`."
        )
    return tuple(keeping.values())
