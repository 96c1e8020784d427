"""What `verify` reports."""

from dataclasses import dataclass
from typing import Literal

from lakeflow_cdc.model.stored import stored


@stored("key kind columns")
@dataclass(frozen=True)
class Difference:
    """One key whose rows differ."""

    key: str  # as JSON. For a table with no key, this is the whole row.
    kind: Literal["missing", "extra", "doubled", "changed"]  # in the lake
    columns: tuple[str, ...]  # the columns that differ


@stored("source table target rows differing examples in_flight repaired unverified stopped rejected")
@dataclass(frozen=True)
class Verified:
    """The result for one route."""

    source: str
    table: str
    target: str
    rows: int = 0  # in the source
    differing: int = 0  # the number of keys that differ
    examples: tuple[Difference, ...] = ()
    in_flight: int = 0  # keys that were skipped, because the log has a change to them that may not have landed
    repaired: bool = False
    unverified: str | None = None  # why it could not be compared
    stopped: bool = False
    rejected: int = 0  # the rows that are in `_cdc_rejects`, and so not in the target

    @property
    def outcome(self) -> Literal["equal", "differs", "repaired", "stopped", "not verified"]:
        if self.unverified:
            return "stopped" if self.stopped else "not verified"
        return "repaired" if self.repaired else "differs" if self.differing else "equal"

    @property
    def ok(self) -> bool:
        return self.outcome in ("equal", "repaired")


@dataclass(frozen=True)
class Verification:
    tables: tuple[Verified, ...]

    @property
    def ok(self) -> bool:
        return all(table.ok for table in self.tables)
