"""What `adopt` returns. docs/commands.md explains the fields."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class AdoptedTable:
    """The outcome for one route. The texts are whole sentences."""

    table: str
    target: str
    location: str
    # `ready` waits for its comparison, `owned` was the pipeline's before, and `failed` may have some of the changes.
    outcome: Literal["ready", "owned", "refused", "failed"]
    reasons: tuple[str, ...] = ()  # why it is refused or has failed, each with its remedy
    changes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Adoption:
    """The result of `adopt`."""

    tables: tuple[AdoptedTable, ...]
    dry_run: bool = False

    @property
    def ok(self) -> bool:
        return all(table.outcome in ("ready", "owned") for table in self.tables)
