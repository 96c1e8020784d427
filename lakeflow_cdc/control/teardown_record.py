"""The record of a `teardown` that has begun. It lets the command finish after a crash, and keeps jobs from starting."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from pydantic import TypeAdapter

from lakeflow_cdc.control.runs import RunLog
from lakeflow_cdc.model.errors import ConfigError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.stored import stored

TableKind = Literal["staging table", "rejected rows", "table", "view"]
_RECORD, _DROPPING = "teardown", "teardown-dropping"


@stored("kind name owners")
@dataclass(frozen=True)
class OwnedTable:
    """A table of the lake, which is the pipeline's if it has one of these owners. With none, its name is proof."""

    kind: TableKind
    name: TableName
    owners: tuple[str, ...]


@stored("tables sources")
@dataclass(frozen=True)
class Inventory:
    """What the control tables said, which a crash may leave half deleted."""

    tables: tuple[OwnedTable, ...]
    sources: tuple[str, ...]  # also those that have left the pipeline file


_INVENTORY = TypeAdapter(Inventory)


@dataclass(frozen=True)
class TeardownRecord:
    """It lies among the records of the runs, which are the part of the state that every job tries to reach."""

    runs: RunLog

    def read(self) -> Inventory | None:
        with suppress(FileNotFoundError):
            return _INVENTORY.validate_json(self.runs.folder.read_file(_RECORD))
        return None

    def write(self, inventory: Inventory) -> None:
        self.runs.folder.make()
        self.runs.folder.replace_file(_RECORD, _INVENTORY.dump_json(inventory))

    def withdraw(self) -> None:
        self.runs.folder.delete_files([_RECORD])

    def dropping(self) -> str | None:
        """Return the display name of the table being dropped. What a crash leaves of it may not show its owner."""
        with suppress(FileNotFoundError):
            return self.runs.folder.read_file(_DROPPING).decode()
        return None

    def set_dropping(self, display_name: str | None) -> None:
        if display_name:
            self.runs.folder.replace_file(_DROPPING, display_name.encode())
        else:
            self.runs.folder.delete_files([_DROPPING])


def require_no_teardown(runs: RunLog) -> None:
    has_begun = False
    with suppress(OSError, ConfigError):  # The job meets the same error, and waits if it is an outage.
        has_begun = TeardownRecord(runs).read() is not None
    if has_begun:
        raise ConfigError("A `teardown` of this pipeline has begun, and has not ended. Run it again to finish it.")
