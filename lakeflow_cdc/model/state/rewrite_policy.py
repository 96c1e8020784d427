"""Which edits to a rule are carried out on the rows in the target, with no new copy.

The snapshot job gives the route's copy a new spec, which lists a `Rewrite`. The copy keeps its id and its position.
Apply then rewrites the rows in one step, and records that in `Applied.rewritten`. A rule may be edited again before
that, so a spec can list several rewrites, which apply does together.
"""

from collections.abc import Collection
from dataclasses import replace
from datetime import datetime

from lakeflow_cdc.model.rules.masks import Mask, hides_more
from lakeflow_cdc.model.rules.rewrite import Rewrite
from lakeflow_cdc.model.rules.table_rule import TableRule, TargetSpec, may_use
from lakeflow_cdc.model.schema.target import VALID_FROM
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.progress import Applied, is_rewrite_due

CANNOT_REWRITE = "The rows that its target keeps cannot be rewritten."
_REWRITABLE_KEYS = {"columns", "derive", "history_from"}


def changed_keys(rule: TableRule, copy: Copy, is_staged: bool) -> list[str]:
    """Return the keys in which the rule differs from the copy's. A change of `history_from` can wait for the swap."""
    moves_start = rule.history_from != copy.rule.history_from and not is_staged
    return [*rule.changes_from(copy.rule, copy.schema), *["history_from"] * moves_start]


def calls_for_rewrite(rule: TableRule, copy: Copy, is_staged: bool, gets_a_copy: bool) -> bool:
    """Return whether the edit is for a rewrite, given that the route has rows in its target.

    If the route gets a new copy anyway, that carries out an edit to `derive`, which may use columns that are new.
    """
    old, keys = copy.rule, changed_keys(rule, copy, is_staged)
    if keys == ["derive"] and rule.rejects_bad_rows and old.expressions:
        return not (is_staged or gets_a_copy)
    if not old.keeps_history or rule.mode != old.mode:
        return False
    return keys == ["history_from"] or rule.hides_more_than(old, copy.schema)


def why_not_rewritable(rule: TableRule, copy: Copy, is_staged: bool, is_rewriting: bool) -> str | None:
    """Return why a rewrite would not bring the rows under the rule, with the remedy, or None if it would."""
    # Until a rewrite is done, its edit can be taken back.
    stored = copy.spec.rewrites[0].earlier_mask if is_rewriting else copy.rule.mask
    if is_staged:
        return "It is being copied again. Put the rules back until it is live, and then make the edit again."
    if others := [key for key in changed_keys(rule, copy, is_staged) if key not in _REWRITABLE_KEYS]:
        return f"The edit to `{others[0]}` needs a new copy. Take it back until the table is live, and make it then."
    for name in (column.name for column in copy.schema.columns):
        if hides_more(stored.hiding(name), rule.mask.hiding(name)):
            return f"Only a new copy can show more of {name}. Take that back until the table is live, and do it then."
        if rule.where and may_use(rule.where, name) and hides_more(rule.mask.hiding(name), stored.hiding(name)):
            return f"Its `where` may use {name}. Change that first, and hide the column once the table is live."
    return None


def with_rewrite(copy: Copy, edited: TargetSpec, is_rewriting: bool, unused_id: str, now: datetime) -> Copy:
    """Return the copy under the edited rule. Only the rule, the derived columns and the settings of `edited` count."""
    old, new = copy.rule, edited.rule
    changed = [column.name for column in copy.schema.columns if _is_changed(column.name, old.mask, new.mask)]
    stale = {name for name, _ in {*old.derive} ^ {*new.derive}}
    stale |= {name for name, expression in new.derive if any(may_use(expression, column) for column in changed)}
    stale |= {VALID_FROM} if new.history_from != old.history_from else set()
    spec = replace(
        copy.spec,
        rule=new,
        derived=edited.derived,
        settings=edited.settings and (copy.spec.settings or edited.settings),
        purged_at=now if new.hides_more_than(old, copy.schema) else copy.spec.purged_at,
        rewrites=(*(copy.spec.rewrites if is_rewriting else ()), Rewrite(unused_id, old.mask, tuple(sorted(stale)))),
    )
    return replace(copy, spec=spec)


def _is_changed(name: str, old: Mask, new: Mask) -> bool:
    return old.hiding(name) != new.hiding(name)


def with_kept_hidden(copy: Copy) -> Copy:
    """Return the copy with its kept columns and its text columns as its mask leaves them."""
    forms = ((kept, copy.rule.mask.hiding(kept.origin)) for kept in copy.schema.kept)
    kept = (
        replace(kept, lake_type="string") if form else kept
        for kept, form in forms
        if not form or (form == "hash" and kept.first_name == kept.origin)
    )
    return replace(copy, schema=replace(copy.schema, kept=tuple(kept), texts=())).with_texts(copy.schema.texts)


def left_to_do(copy: Copy, applied: Applied, marked: Collection[str] = ()) -> tuple[Mask, set[str]]:
    """Return the mask that the route's rows in the target are under, and their stale columns.

    `marked` has the rewrites that the target shows as done, which a crash may have kept apply from recording.
    """
    rewrites = copy.spec.rewrites
    recorded = max((number for number, done in enumerate(rewrites, 1) if done.id == applied.rewritten), default=0)
    committed = max((number for number, done in enumerate(rewrites, 1) if done.id in marked), default=0)
    if not (left := rewrites[max(recorded, committed) :]):
        return copy.rule.mask, set()
    # Apply may have followed DDL, and with it a wider mask, since the snapshot job read the route's state.
    mask = applied.mask if applied.mask and committed <= recorded else left[0].earlier_mask
    return mask, {name for rewrite in left for name in rewrite.stale}


def before_rewrite(copy: Copy, applied: Applied, marked: Collection[str] = ()) -> Copy:
    """Return the copy as its rows in the target have it, without the derived columns that are to be computed again."""
    if not is_rewrite_due(copy, applied):
        return copy
    mask, stale = left_to_do(copy, applied, marked)
    rule = replace(copy.rule, mask=mask, derive=tuple(pair for pair in copy.rule.derive if pair[0] not in stale))
    derived = tuple(column for column in copy.spec.derived if column.name not in stale)
    return replace(copy, spec=replace(copy.spec, rule=rule, derived=derived))
