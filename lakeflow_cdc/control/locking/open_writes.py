"""Notes each write to the lake while it is under way, and watches for those that a replaced job left open.

Nothing tells a job that is dead from one that is paused, and a paused one may commit at any time. So its successor
notes where the table's history stands, and from then on looks for a commit that bears the old job's signature.
"""

import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Protocol

from pydantic import TypeAdapter, ValidationError

from lakeflow_cdc.model.error_policy import is_retryable
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.stored import stored
from lakeflow_cdc.storage.folder import Folder

_WATCHED = "watched"
# The longer a job has been silent, the less likely it is to wake.
_PAUSE_SHARE, _LONGEST_PAUSE = 0.05, timedelta(minutes=10)

Mark = Mapping[str, int]  # a place in a table's history. An empty one lies before every commit.


class History(Protocol):
    """Of the lake's tables."""

    def own(self) -> Collection[str]:
        """The signatures that this process cannot keep from its own commits."""

    def mark(self, table: TableName, signatures: Sequence[str]) -> Mark | None:
        """None if there is no such table."""

    def is_signed_since(self, table: TableName, signatures: Sequence[str], mark: Mark, now: Mark) -> bool: ...

    def is_overwritten(self, table: TableName, signatures: Sequence[str], mark: Mark) -> bool:
        """Whether a signed commit has taken the place of the one that followed the mark."""


@stored("table signatures since seen left_at has_landed")
@dataclass(frozen=True)
class OpenWrite:
    table: TableName
    signatures: tuple[str, ...]
    since: datetime
    seen: Mark = field(default_factory=dict)  # up to where its table has been looked at
    left_at: Mark = field(default_factory=dict)  # where its table stood at the takeover
    has_landed: bool = False


_OPEN_WRITE = TypeAdapter(OpenWrite)


class OpenWrites:
    """A file for each. None is ever changed, so two jobs can work here at once."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._known: dict[str, OpenWrite] = {}
        self._looked_at: dict[TableName, datetime] = {}

    def open(self, job: str, table: TableName, signatures: Sequence[str]) -> str:
        return self._add(job, OpenWrite(table, tuple(signatures), datetime.now(UTC)))

    def close(self, job: str, name: str) -> None:
        (self._folder / job).delete_files([name])

    def adopt(self, job: str, history: History) -> None:
        """Once the job's fencing token is stale, and before its successor writes."""
        for name, write in self._read(job).items():
            if write:  # else the job has yet to learn that its fencing token is stale, which it does before it writes
                signatures = _others(write.signatures, history)
                try:
                    mark = history.mark(write.table, signatures) or {}
                except Exception as error:  # a damaged table must not keep the job from starting
                    if is_retryable(error):
                        raise
                    mark = {}
                self._add(_WATCHED, OpenWrite(write.table, signatures, datetime.now(UTC), mark, mark))
            self.close(job, name)

    def watched(self, due_only: bool) -> list[TableName]:
        now, due = datetime.now(UTC), set()
        for write in filter(None, self._read(_WATCHED).values()):
            pause, last = min((now - write.since) * _PAUSE_SHARE, _LONGEST_PAUSE), self._looked_at.get(write.table)
            if not due_only or not last or not last <= now < last + pause:
                due.add(write.table)
        return sorted(due)

    def look(self, table: TableName, history: History, is_in_use: bool, on_late: Callable[[], None]) -> bool:
        """Whether a late write has ever landed. For a new one it calls `on_late`, and only then notes it as seen."""
        if not (
            writes := {name: write for name, write in self._read(_WATCHED).items() if write and write.table == table}
        ):
            return False
        self._looked_at[table] = datetime.now(UTC)
        signatures = _others([signature for write in writes.values() for signature in write.signatures], history)
        if (now := history.mark(table, signatures)) is None:
            if not is_in_use:
                (self._folder / _WATCHED).delete_files(list(writes))
            return False
        newest = max(writes.values(), key=lambda write: write.since)
        joined = replace(
            newest, signatures=signatures, seen=now, has_landed=any(write.has_landed for write in writes.values())
        )
        if any(_is_late(write, history, now) for write in writes.values()):
            on_late()
            joined = replace(joined, left_at={}, has_landed=True)
        if list(writes.values()) != [joined]:
            self._add(_WATCHED, joined)
            (self._folder / _WATCHED).delete_files(list(writes))
        return joined.has_landed

    def _add(self, part: str, write: OpenWrite) -> str:
        folder, name = self._folder / part, uuid.uuid4().hex
        folder.make()
        with folder.create_file(name) as file:
            file.write(_OPEN_WRITE.dump_json(write))
        return name

    def _read(self, part: str) -> dict[str, OpenWrite | None]:
        """None for a file that is not whole."""
        folder, known = self._folder / part, self._known
        found = {name: known.get(name) for name in folder.names()}
        for name in (name for name, write in found.items() if not write):
            try:
                with suppress(ValidationError), folder.open_file(name) as file:
                    found[name] = _OPEN_WRITE.validate_json(file.read())
            except FileNotFoundError:
                if name not in folder.names():  # another file has its content now
                    return self._read(part)
        self._known = {name: write for name, write in found.items() if write}
        return found


def _others(signatures: Sequence[str], history: History) -> tuple[str, ...]:
    return tuple(sorted(set(signatures) - set(history.own())))


def _is_late(write: OpenWrite, history: History, now: Mark) -> bool:
    table, signatures = write.table, _others(write.signatures, history)
    return history.is_signed_since(table, signatures, write.seen, now) or history.is_overwritten(
        table, signatures, write.left_at
    )
