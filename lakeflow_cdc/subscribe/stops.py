"""Decides where `tail` must stop, because its formats have no message for what happened."""

import hashlib
import json
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from lakeflow_cdc.model.errors import ConfigError, LakeflowError
from lakeflow_cdc.model.names import Selection, TableName
from lakeflow_cdc.subscribe.change import Change, is_indirect, name_of

_MAX_NAMED = 10


class GapError(LakeflowError):
    """`tail` has reached a change that no message can express. `gap` is the id for `--pass-gap`."""

    def __init__(self, message: str, gap: str = "") -> None:
        super().__init__(message)
        self.gap = gap


@dataclass(frozen=True)
class Stops:
    """The gaps and cascades that the user has allowed `tail` to pass. It stops at all others."""

    passed: Collection[str]  # the ids of gaps
    without_cascades: Selection

    def goes_without(self, change: Change) -> bool:
        """Return whether the change is a cascade that the user has chosen to go without."""
        return is_indirect(change) and name_of(change) in self.without_cascades

    def check(self, children: Collection[TableName]) -> None:
        """Raise unless the user has accepted all `children`, which are the tables into which foreign keys cascade."""
        if any(name not in self.without_cascades for name in children):
            raise self._refusal(children)

    def first(self, changes: Sequence[Change], children: Collection[TableName]) -> tuple[int, LakeflowError] | None:
        """Return how many of the changes may be sent and the error for the next, or None if all may be sent."""
        for count, change in enumerate(changes):
            name = name_of(change)
            if (name in children or is_indirect(change)) and name not in self.without_cascades:
                return count, self._refusal({*children, name})
            if self._is_gap(change) and (id_ := _id_of(change)) not in self.passed:
                return count, _stopped(id_, [gap for gap in changes if self._is_gap(gap) and _id_of(gap) == id_])
        return None

    def _refusal(self, children: Iterable[TableName]) -> ConfigError:
        names = sorted(name for name in children if name not in self.without_cascades)
        globs = (glob for name in names[:_MAX_NAMED] for glob in Selection.only(name).include)
        flags = " ".join(f"--without-cascades {shlex.quote(glob)}" for glob in globs)
        return ConfigError(
            f"Foreign keys cascade into {_listed(map(str, names))}, and no message tells what they do unless the "
            f"server logs it. Leave such tables out with `--include`, or go without those changes: {flags}"
        )

    def _is_gap(self, change: Change) -> bool:
        return bool(change.reason) and not self.goes_without(change)


def _id_of(gap: Change) -> str:
    """Return an id that is the same for all tables of one transaction, and differs for anything later."""
    return hashlib.sha256(json.dumps([gap.source, gap.transaction]).encode()).hexdigest()[:12]


def _stopped(id_: str, gaps: Sequence[Change]) -> GapError:
    reasons = " ".join(list(dict.fromkeys(gap.reason or "" for gap in gaps))[:_MAX_NAMED])
    return GapError(
        f"{_listed(gap.table for gap in gaps)} changed at {gaps[0].position} in a way that no message tells. {reasons} "
        "All before it has been sent. Put right what your readers hold of those tables, and go on with "
        f"--pass-gap {id_}",
        id_,
    )


def _listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _MAX_NAMED
    return ", ".join(distinct[:_MAX_NAMED]) + (f" and {more} more" if more > 0 else "")
