"""Keeps a change that kills capture from doing so forever. Capture needs no state folder, so the count is local."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.position import Cursor
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.state.failures import DEATHS_BEFORE_ALONE, MAX_DEATHS
from lakeflow_cdc.storage.private import make_private, write_private
from lakeflow_cdc.telemetry.at_work import watcher

_MAX_DEATHS_IN_TABLE = MAX_DEATHS - DEATHS_BEFORE_ALONE
_SKIPPED = (
    f"Capture died {_MAX_DEATHS_IN_TABLE} times while it worked on this change, and has left it out. "
    "It may have run out of memory."
)


@dataclass(frozen=True)
class Crashes:
    """The deaths of the captures that began at one point in the log."""

    position: str = ""
    delivered: int = 0
    count: int = 0
    tables: tuple[str, ...] = ()  # the table that capture was working on, for each death where that is known

    def after_death(self, table: str | None) -> "Crashes":
        return replace(self, count=self.count + 1, tables=(*self.tables, table) if table else self.tables)

    def at(self, cursor: Cursor) -> "Crashes":
        """Return the count at `cursor`.

        Progress resets it, but a fatal table stays skipped until its transaction ends.
        """
        fresh = Crashes(str(cursor.position), cursor.delivered)
        if fresh.position != self.position:
            return fresh
        if fresh.delivered == self.delivered:
            return self
        fatal = tuple(filter(self.is_fatal, self.tables))
        return replace(fresh, count=self.count if fatal else 0, tables=fatal)

    def is_fatal(self, table: str) -> bool:
        return self.tables.count(table) >= _MAX_DEATHS_IN_TABLE

    @property
    def is_suspect(self) -> bool:
        """Whether capture has died here so often that it must record which table it is working on."""
        return self.count >= DEATHS_BEFORE_ALONE


class CrashCounter:
    """Counts deaths in a file, which a healthy capture writes only as it begins and ends. The file is safe to lose."""

    def __init__(self, file: Path) -> None:
        self._file, self._crashes = file, Crashes()

    @contextmanager
    def following(self, cursor: Cursor) -> Iterator[None]:
        """Count a death if the process dies during the block, which reads the log from `cursor` on."""
        self._crashes = self._read().at(cursor)
        token = watcher.set(self._at_work_on if self._crashes.is_suspect else None)
        try:
            with self._marked_open(None, is_open_after=False):
                yield
        finally:
            watcher.reset(token)

    def committed(self, cursor: Cursor) -> None:
        if self._crashes.is_suspect and (now := self._crashes.at(cursor)) != self._crashes:
            self._crashes = now
            self._write(True, None)
            watcher.set(self._at_work_on if now.is_suspect else None)

    @contextmanager
    def _at_work_on(self, table: TableName) -> Iterator[None]:
        if self._crashes.is_fatal(table.quoted):
            raise TableError(_SKIPPED)
        with self._marked_open(table.quoted, is_open_after=True):
            yield

    @contextmanager
    def _marked_open(self, table: str | None, is_open_after: bool) -> Iterator[None]:
        """Mark the file as open during the block. An exception does not count as a death."""
        self._write(True, table)
        try:
            yield
        except Exception:
            self._write(is_open_after, None)
            raise
        self._write(is_open_after, None)

    def _read(self) -> Crashes:
        with suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads(self._file.read_bytes())
            deaths = Crashes(
                record["position"], int(record["delivered"]), int(record["deaths"]), tuple(record["tables"])
            )
            return deaths.after_death(record["table"]) if record["is_open"] else deaths
        return Crashes()

    def _write(self, is_open: bool, table: str | None) -> None:
        deaths = self._crashes
        record = {"position": deaths.position, "delivered": deaths.delivered, "deaths": deaths.count}
        with suppress(OSError):  # saving the log matters more than the count
            make_private(self._file.parent)
            write_private(
                self._file, json.dumps(record | {"tables": deaths.tables, "is_open": is_open, "table": table})
            )
