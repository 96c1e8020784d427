"""Describes a cascade to a subscriber. MySQL logs only the change to the parent's row."""

from collections.abc import Iterable

from lakeflow_cdc.model.log.cascades import Cause
from lakeflow_cdc.model.log.children import Reached
from lakeflow_cdc.subscribe.change import Cascade, Row

_VERBS = {"delete": "delete", "set null": "set NULL in", "update": "update"}


def reason_for(cause: Cause, names: Iterable[str], reached: Reached) -> str:
    """Return a sentence about the cascade. It contains no value, since reasons end up in logs."""
    key, listed = reached.key, ", ".join(names)
    did = f"was deleted, and with it its key ({listed})" if cause.event == "delete" else f"got another key ({listed})"
    them = "it" if reached.is_direct else f"the rows of {key.parent} which that reached"
    return (
        f"A row of {cause.table} {did}. A foreign key made MySQL {_VERBS[reached.effect]} any rows of {key.table} "
        f"that referred to {them} by ({', '.join(key.columns)}), which the log does not tell."
    )


def cascade_of(cause: Cause, old: Row, new: Row | None, reached: Reached, referred: Iterable[str]) -> Cascade:
    """Return what the parent's change did to a child.

    `referred` are the referenced columns, as their table spells them.
    """
    key, where, values = reached.key, None, None
    if _is_exact(reached, old):
        where = dict(zip(key.columns, old.values(), strict=True))
        if reached.effect == "set null":
            values = dict.fromkeys(key.columns)
        elif new:
            values = dict(zip(key.columns, new.values(), strict=True))
    through = None if reached.is_direct else str(key.parent)
    columns = dict(zip(key.columns, referred, strict=True))
    return Cascade(str(cause.table), old, new, reached.effect, through, columns, where, values)


def _is_exact(reached: Reached, old: Row) -> bool:
    """Return whether `==` finds the same rows as MySQL did, and nothing else in them changed. Text has a collation."""
    is_comparable = not any(value is None or isinstance(value, str) for value in old.values())
    return reached.is_direct and is_comparable and (reached.effect == "delete" or not reached.key.feeds_generated)
