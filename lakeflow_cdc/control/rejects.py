"""Records where each route's rejected rows are, and how many there are. `status` reads this without Spark."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.stored import stored
from lakeflow_cdc.storage.folder import Folder


@stored("table version rows merges")
@dataclass(frozen=True)
class RejectsVersion:
    """One version of a table that holds a route's rejected rows."""

    table: TableName
    version: int
    rows: int
    merges: int = 0  # how many the table has had since it was written


@stored("route copy_id current step before tables")
@dataclass(frozen=True)
class RejectRecord:
    """The record of one route's rejected rows. A change to them counts once this record names it."""

    route: Route
    copy_id: str  # of the copy whose rule the rows follow
    current: RejectsVersion | None = None  # None if there are no rows
    step: str | None = None  # the step that made `current`, which may yet be repeated
    before: RejectsVersion | None = None  # what that step started from
    tables: tuple[TableName, ...] = ()  # every table that may exist. A name is recorded before its table is created.

    @property
    def rows(self) -> int:
        return self.current.rows if self.current else 0


_RECORD = TypeAdapter(RejectRecord)


@dataclass(frozen=True)
class RejectRecords:
    """One file in the state for each route that has rejected rows. Its writer holds the lock of the route's target."""

    folder: Folder

    @classmethod
    def of(cls, config: PipelineConfig) -> "RejectRecords":
        return cls(Folder.of(config, config.state_location) / "rejects")

    def read(self, routes: Iterable[Route] | None = None) -> dict[Route, RejectRecord]:
        """Return the records of those routes, or of all. This takes one request if there are none."""
        names = {name for name in self.folder.names() if name.endswith(".json")}
        if names and routes is not None:
            names &= set(map(_file_name, routes))
        records = []
        for name in names:
            with suppress(FileNotFoundError):  # Its last row has been settled since the listing.
                records.append(_RECORD.validate_json(self.folder.read_file(name)))
        return {record.route: record for record in sorted(records, key=lambda record: record.route)}

    def counts(self) -> dict[Route, int]:
        """Return the number of rejected rows of each route that has some."""
        return {route: record.rows for route, record in self.read().items() if record.rows}

    def write(self, record: RejectRecord) -> None:
        """Replace the route's record. A record that names no table is removed."""
        if not record.tables:
            self.folder.delete_files([_file_name(record.route)])
            return
        self.folder.make()
        self.folder.replace_file(_file_name(record.route), _RECORD.dump_json(record))

    def clear(self, routes: Iterable[Route], drop: Callable[[TableName], None]) -> None:
        """Delete the routes' rejected rows. `drop` drops a table of the lake. No step of the routes may be running."""
        for record in self.read(routes).values():
            self.write(replace(record, current=None, step=None, before=None))
            for name in record.tables:
                drop(name)
            self.write(replace(record, tables=()))


def _file_name(route: Route) -> str:
    names = "\0".join((route.table.source, route.table.name.quoted, route.target.quoted))
    return f"{hashlib.sha256(names.encode()).hexdigest()[:32]}.json"
