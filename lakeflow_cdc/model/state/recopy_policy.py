"""When a route may get a new copy without a person's approval, and what that copy remembers of the earlier ones."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.state.copy import Copy, RecopyHistory
from lakeflow_cdc.model.state.progress import Halt
from lakeflow_cdc.model.state.rewrite_policy import CANNOT_REWRITE, calls_for_rewrite, changed_keys, why_not_rewritable
from lakeflow_cdc.model.state.states import Stopped

RECOPIES_A_DAY = 3  # that nobody asked for
MAX_RESTARTS = 10  # of a copy that is voided before its end, in a row
ASKED, REPLACED = "A new copy was asked for.", "A new table has taken its name."
START_OVER = "Give it another `target`, or remove the table from the lake to start it over."
REWRITING = "Its rows in the lake are being rewritten under its new rules."
_RESUME = "Run `resume` to have it copied again."


@dataclass(frozen=True)
class RecopyCase:
    """What the policy needs to know about a route that has a copy and is still in the pipeline file."""

    copy: Copy
    rule: TableRule  # as the pipeline file has it now
    rule_change: str | None  # from `describe_rule_change`
    halt: Halt | None
    asked: bool  # whether a person has asked for a new copy
    has_target_rows: bool
    has_orphaned_rows: bool
    is_staged: bool = False
    is_rewriting: bool = False


def describe_rule_change(rule: TableRule, copy: Copy, is_staged: bool = False) -> str | None:
    """Return a sentence that names the keys in which the rule differs from the copy's, or None if there are none."""
    keys = changed_keys(rule, copy, is_staged)
    return f"Its rules have changed since its copy: {', '.join(f'`{key}`' for key in keys)}." if keys else None


def find_obstacle(case: RecopyCase) -> Stopped | None:
    """Return why the new copy that the route needs must wait for a person, or None if nothing prevents one."""
    if misplaced := case.rule_change and why_history_from_is_misplaced(case.rule):
        return Stopped("rules_conflict", f"{case.rule_change} {misplaced}")
    if _is_for_rewrite(case):
        reason = why_not_rewritable(case.rule, case.copy, case.is_staged, case.is_rewriting)
        return Stopped("rules_conflict", f"{case.rule_change} {CANNOT_REWRITE} {reason}") if reason else None
    if case.has_orphaned_rows:
        remedy = "Put them back, or remove its rows with `on_drop: drop`."
        return Stopped("rules_conflict", f"{case.rule_change} The source no longer has it. {remedy}")
    if kept_rows_break_rules(case):
        conflict = "The rows that its target keeps do not follow them."
        return Stopped("rules_conflict", f"{case.rule_change} {conflict} {START_OVER}")
    reason = None if case.asked else _why_approval_is_needed(case)
    return Stopped("needs_approval", reason) if reason else None


def is_rewritable(case: RecopyCase) -> bool:
    """Return whether the rule has been edited, and a rewrite of the target's rows carries out the whole edit."""
    return _is_for_rewrite(case) and not find_obstacle(case)


def _is_for_rewrite(case: RecopyCase) -> bool:
    if not (case.rule_change and case.has_target_rows):
        return False
    gets_a_copy = case.asked or bool(case.halt and case.halt.kind in ("recopy", "replaced"))
    return case.is_rewriting or calls_for_rewrite(case.rule, case.copy, case.is_staged, gets_a_copy)


def why_history_from_is_misplaced(rule: TableRule) -> str | None:
    """Return why the rule cannot have its `history_from`, with the remedy, or None if it can."""
    if rule.history_from == "copy" or rule.mode == "history":
        return None
    return f"`history_from` is for `mode: history`, and its mode is `{rule.mode}`. Move the key to a history target."


def kept_rows_break_rules(case: RecopyCase) -> bool:
    """Return whether the rows that stay in the target would break the new rules, whatever a new copy added."""
    if not (case.copy.spec.target_id and case.has_target_rows):
        return False
    new, old = case.rule, case.copy.rule
    history_shows_hidden = old.keeps_history and new.hides_more_than(old, case.copy.schema)
    return case.has_orphaned_rows or new.mode != old.mode or history_shows_hidden


def _why_approval_is_needed(case: RecopyCase) -> str | None:
    copy, halt, change = case.copy, case.halt, case.rule_change
    if change and copy.spec.target_id and case.has_target_rows:
        rest = "past as it is" if copy.rule.keeps_history else "other tables as they are"
        return f"{change} A new copy leaves the target's {rest}. {_RESUME}"
    reason = change or (halt.reason if halt and halt.kind != "stop" else None)
    if not reason:
        return None
    if not copy.finished:
        gives_up = not change and copy.recopy_history.restarts + 1 >= MAX_RESTARTS
        return f"{reason} Its copy has been voided {MAX_RESTARTS} times in a row. {_RESUME}" if gives_up else None
    if case.rule.asks_before_recopy:
        return f"{reason} It needs a new copy, and its rule has `on_recopy: stop`. {_RESUME}"
    if change or not halt or halt.kind != "recopy":
        return None
    recent = [time for time in copy.recopy_history.recopies if not halt.at or time > halt.at - timedelta(days=1)]
    if len(recent) >= RECOPIES_A_DAY:
        return f"{reason} It has been copied again {RECOPIES_A_DAY} times in a day. Remove the cause. {_RESUME}"
    return None


def successor_of(
    copy: Copy | None, halt: Halt | None, request: str | None, cause: str, now: datetime
) -> tuple[int, RecopyHistory]:
    """Return the number and the recopy history of the copy that comes after `copy`.

    The reason is a person's `request` if there is one, else the halt's, else `cause`. Only a halt counts towards
    `RECOPIES_A_DAY` and `MAX_RESTARTS`.
    """
    if copy is None:
        return 1, RecopyHistory()
    number, earlier = copy.number + copy.finished, copy.recopy_history
    if request or not halt or halt.kind == "stop":
        return number, RecopyHistory(request or cause)
    if halt.kind in ("replaced", "dropped", "gone"):  # the name belongs to another table, which has had no copy
        return 1, RecopyHistory(REPLACED)
    if not copy.finished:
        return number, RecopyHistory(halt.reason, recopies=earlier.recopies, restarts=earlier.restarts + 1)
    return number, RecopyHistory(halt.reason, recopies=(*earlier.recopies, now)[-RECOPIES_A_DAY:])
