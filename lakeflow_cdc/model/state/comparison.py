"""When a copy compares the source with its target, so that only the difference is written, and what it stages."""

from collections.abc import Sequence
from dataclasses import replace

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.schema.table import TEXT_PREFIX, Column
from lakeflow_cdc.model.state.copy import Copy, Staged
from lakeflow_cdc.model.state.route_state import RouteState

ADOPTING = "It is being adopted."
# The types whose order is the same in the source and in the lake, where the key's part is `ordered`.
_RANGED_TYPES = ("int", "bigint", "decimal(20,0)", "date", "timestamp", "timestamp_ntz", "binary")


def why_not_comparable(copy: Copy) -> str | None:
    """Return why the copy's rows cannot be compared with its target's, or None if they can."""
    if copy.rule.keeps_history:
        return f"Its mode is {copy.rule.mode}, and only a mirror can be compared with its source."
    if copy.spec.target_id:
        return "Its target is for several tables, and only a table's own target can be compared with it."
    if not copy.schema.key:
        return "It has no key by which to compare its rows. Name one with a rule's `key`."
    return None


def staged_by(copy: Copy) -> Staged:
    """Return the least that the staging table of a comparing copy must get."""
    # Expressions are evaluated only on the way into the target. Rows with one key may come in different waves.
    if copy.rule.expressions or not copy.schema.key_is_enforced:
        return "rows"
    masked = copy.masked
    has_ranges = masked.key_is_ordered and all(column.lake_type in _RANGED_TYPES for column in masked.key_columns)
    return "differences" if has_ranges else "keys"


def is_being_adopted(route_state: RouteState) -> bool:
    return bool(route_state.copy and route_state.copy.recopy_history.adopts and route_state.is_staged)


def as_adoption(copy: Copy, route_state: RouteState, mark: str) -> Copy:
    """Return the copy as one that adopts its target, or raise TableError. However often it begins, it is one copy."""
    if reason := why_not_comparable(copy):
        raise TableError(f"It cannot be adopted. {reason}")
    earlier = route_state.copy if is_being_adopted(route_state) else None
    replaces = tuple(dict.fromkeys((mark, *(earlier.owners if earlier else ()))))
    history = replace(copy.recopy_history, reason=ADOPTING, replaces=replaces, adopts=True)
    return replace(copy, number=earlier.number if earlier else copy.number, recopy_history=history)


def may_heal(route_state: RouteState, copy: Copy) -> bool:
    """Return whether the route's next copy should compare, as far as the control tables can tell.

    A comparison that was voided is followed by a full copy, which copes with anything.
    """
    earlier, halt, history = route_state.copy, route_state.halt, copy.recopy_history
    if not earlier or not history.replaces or history.purges or history.renumbered or why_not_comparable(copy):
        return False
    if route_state.rule_change or earlier.spec.target_id or earlier.schema.key_names != copy.schema.key_names:
        return False
    if route_state.is_staged:  # It begins again if a crash has kept its staging table from being created.
        return bool(earlier.recopy_history.compares) and not (halt or route_state.asked)
    # With `on_recopy: stop`, the request only allows the copy that the halt calls for.
    is_asked_for = route_state.asked and not copy.rule.asks_before_recopy
    return earlier.finished and halt is not None and halt.kind == "recopy" and not is_asked_for


def has_columns_of(copy: Copy, columns: Sequence[Column]) -> bool:
    """Return whether a table has the columns that the copy lands. It may lack text columns.

    Only an adopted table may have them in another order.
    """
    wanted, stored = (
        [(column.name, column.lake_type) for column in side] for side in (copy.landed.landed_columns, columns)
    )
    wanted = [column for column in wanted if column in stored or not column[0].startswith(TEXT_PREFIX)]
    return sorted(wanted) == sorted(stored) if copy.recopy_history.adopts else wanted == stored
