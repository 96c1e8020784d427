"""Makes a wave durable: each table's files in one commit, then all the chunks in one control commit."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from pydantic import TypeAdapter

from lakeflow_cdc.control.copies import CopyLog
from lakeflow_cdc.control.locks import table_lock
from lakeflow_cdc.lake.claims import require_own
from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.model.chunks import CopiedChunk, Copy
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.state import recopy_advice
from lakeflow_cdc.snapshot.wave import Outcome
from lakeflow_cdc.telemetry.logs import warn_of_stop, warn_of_zero_dates

_NOTE = TypeAdapter(list[CopiedChunk])


class Committer:
    def __init__(self, state: Path, lake: Lake, copies: CopyLog) -> None:
        self._state, self._lake, self._copies = state, lake, copies
        self.stopped: set[str] = set()  # the ids of copies that must not be read further

    def commit(self, wave: Sequence[tuple[Copy, Sequence[Outcome]]]) -> None:
        chunks: list[tuple[Copy, CopiedChunk]] = []
        stopped = []
        for copy, outcomes in wave:
            # Only an unbroken run, so that the copy always resumes at one key.
            done = list(takewhile(lambda outcome: outcome.copied, outcomes))
            try:
                chunks += [(copy, copied) for copied in self._append(copy, done)]
                if reason := next((outcome.stopped for outcome in outcomes if outcome.stopped), None):
                    raise TableError(reason)
            except TableError as error:
                stopped.append((copy, str(error)))
        self._copies.record(chunks=chunks)
        for copy, cause in stopped:
            self.stop(copy, cause)

    def stop(self, copy: Copy, cause: str) -> None:
        reason = recopy_advice(cause, self._lake.table(copy.table.name).location)
        warn_of_stop(copy.table, reason)
        self._copies.record(stopped=[(copy.table, reason)])
        self.stopped.add(copy.id)

    def recover(self, copy: Copy) -> Copy:
        """Record the chunks of a wave whose data was committed just before a crash."""
        target = self._lake.table(copy.table.name)
        require_own(target, copy)
        noted = _NOTE.validate_json(target.last_note() or "[]")
        missing = tuple(copied for copied in noted if copied.chunk.number >= len(copy.chunks))
        self._copies.record(chunks=[(copy, copied) for copied in missing])
        return replace(copy, chunks=copy.chunks + missing)

    def _append(self, copy: Copy, done: Sequence[Outcome]) -> list[CopiedChunk]:
        copied = [outcome.copied for outcome in done if outcome.copied]
        if files := [outcome.file for outcome in done if outcome.file]:
            target = self._lake.table(copy.table.name)
            with table_lock(self._state, copy.table):
                require_own(target, copy)
                target.append(files, _NOTE.dump_json(copied).decode())
        for outcome in done:
            warn_of_zero_dates(copy.table, outcome.zero_dates)
        return copied
