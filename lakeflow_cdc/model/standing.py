"""All that the control tables say of a table, and what follows from that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal

from lakeflow_cdc.model.chunks import Copy, Succession
from lakeflow_cdc.model.state import Applied, Copied, Halt, applied_to, as_applied, is_live
from lakeflow_cdc.model.tables import TableRule

State = Literal["copying", "live", "recopying", "stopped"]
RECOPIES_A_DAY, MOST_RESTARTS = 3, 10
ASKED, REPLACED = "A new copy was asked for.", "A new table has taken its name."
_RESUME = "Run `resume` to have it copied again."


@dataclass(frozen=True)
class Requests:
    """What people have asked for, by the id of the copy that they meant. So a request lapses with its copy."""

    recopies: frozenset[str] = frozenset()
    resumes: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Standing:
    copy: Copy | None  # with what DDL has made of it
    applied: Applied | None = None  # None until the copy is finished
    halt: Halt | None = None
    refused: str | None = None
    asked: bool = False  # for a new copy
    shown_through: datetime | None = None  # how complete the table is that readers see

    @classmethod
    def of(cls, known: Copied, recorded: Applied | None, requests: Requests) -> "Standing":
        copy = known.copy
        if copy is None:
            return cls(None, refused=known.refused)
        applied = applied_to(copy, recorded) if copy.finished else None
        halts = (halt for halt in (known.halt, applied and applied.halt) if halt)
        halt = next(
            (one for one in halts if one.kind != "stop" or one.resumes >= requests.resumes.get(copy.id, 0)), None
        )
        shown = applied or (recorded if copy.staging else None)
        copy = as_applied(copy, applied) if applied else copy
        return cls(
            copy, applied, halt, known.refused, copy.id in requests.recopies, shown.complete_through if shown else None
        )

    @property
    def is_dropped(self) -> bool:
        return bool(self.halt and self.halt.kind in ("dropped", "gone") and not self.refused)

    @property
    def is_staged(self) -> bool:
        return bool(self.copy and self.copy.staging and (self.applied is None or self.applied.replaces))

    def held_back(self, rule: TableRule) -> str | None:
        """Why the new copy that it needs waits for a person."""
        copy, halt = self.copy, self.halt
        if not copy or not halt or halt.kind == "stop" or self.asked:
            return None
        if not copy.finished:
            tired = copy.succession.restarts + 1 >= MOST_RESTARTS
            return (
                f"{halt.reason} Its copy has been voided {MOST_RESTARTS} times in a row. {_RESUME}" if tired else None
            )
        if rule.asks_before_recopy:
            return f"{halt.reason} It needs a new copy, and its rule has `on_recopy: stop`. {_RESUME}"
        recent = [time for time in copy.succession.recopies if not halt.at or time > halt.at - timedelta(days=1)]
        if halt.kind == "recopy" and len(recent) >= RECOPIES_A_DAY:
            return (
                f"{halt.reason} It has been copied again {RECOPIES_A_DAY} times in a day. Remove the cause. {_RESUME}"
            )
        return None

    def needs_copy(self, rule: TableRule) -> bool:
        """If the source has the table."""
        outdated = bool(self.halt and self.halt.kind != "stop" and not self.held_back(rule))
        return not self.copy or self.asked or bool(self.refused) or outdated

    def awaits_snapshot(self, rule: TableRule) -> bool:
        kind = self.halt.kind if self.halt else None
        return not self.refused and kind != "gone" and (kind == "dropped" or self.needs_copy(rule))

    def state(self, rule: TableRule) -> tuple[State, str | None]:
        if reason := self.refused or self.held_back(rule):
            return "stopped", reason
        if self.asked:
            return "recopying", ASKED
        if self.halt:
            return "stopped" if self.halt.kind == "stop" else "recopying", self.halt.reason
        assert self.copy
        if self.is_staged:
            return "recopying", self.copy.succession.reason
        return "live" if self.applied and is_live(self.copy, self.applied) else "copying", None

    def successor(self, target_exists: bool, now: datetime) -> tuple[int, Succession]:
        """The number of the next copy, and its relation to this one."""
        copy, halt = self.copy, None if self.asked else self.halt
        if copy is None:
            return 1, Succession()
        replaces = (copy.owners if self.is_staged else (copy.id,)) if target_exists else ()
        if halt and halt.kind in ("replaced", "dropped", "gone"):  # another table, which has had no copy yet
            return 1, Succession(REPLACED, replaces)
        number, earlier = copy.number + copy.finished, copy.succession
        if not halt or halt.kind == "stop":
            return number, Succession(ASKED if self.asked else "Its table in the lake was removed.", replaces)
        if not copy.finished:
            return number, Succession(halt.reason, replaces, earlier.recopies, earlier.restarts + 1)
        return number, Succession(halt.reason, replaces, (*earlier.recopies, now)[-RECOPIES_A_DAY:])
