"""Makes a wave durable: each table's rows in one commit, then all the chunks in one control commit.

A data commit carries a note of its chunks. So whatever is unknown after a crash or an error, the table can tell.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

from pydantic import TypeAdapter

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.config.watch import require_current
from lakeflow_cdc.control.control import Control
from lakeflow_cdc.control.locking.fence import Fence
from lakeflow_cdc.lake.ownership import require_own
from lakeflow_cdc.lake.protocol import DirectWrites, Lake
from lakeflow_cdc.lake.text_columns import add_text_columns
from lakeflow_cdc.model.error_policy import blame, cause_of
from lakeflow_cdc.model.errors import LakeflowError, OutdatedError, TableError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.schema.table import POSITION
from lakeflow_cdc.model.schema.text_columns import lacking_room
from lakeflow_cdc.model.spark_errors import table_errors
from lakeflow_cdc.model.state.chunks import CopiedChunk
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.stored import stored
from lakeflow_cdc.snapshot.faults import Faults
from lakeflow_cdc.snapshot.log_fingerprints import LogFingerprints
from lakeflow_cdc.snapshot.read.wave import Outcome, Wave
from lakeflow_cdc.sources.protocol import TableSession
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log, warn_of_zero_dates


@stored("chunks planned", token="tenure")
@dataclass(frozen=True)
class CommitMetadata:
    chunks: list[CopiedChunk]
    # Spark's writer takes the note before it has read a row. Every watermark is then a position from before the
    # wave. With any position from after it as the high one, the stream replays more, and the chunks converge.
    planned: bool
    token: str = ""  # of the job that wrote it


_NOTE = TypeAdapter(CommitMetadata)
_LANDED_LATE = "A commit that seemed to have failed landed late, after its rows had been read again."


class Committer:
    def __init__(
        self,
        config: PipelineConfig,
        lake: Lake,
        control: Control,
        sessions: Mapping[str, TableSession],
        log_fingerprints: LogFingerprints,
        fence: Fence,
        faults: Faults,
    ) -> None:
        self._config, self._log_fingerprints, self._fence, self._faults = config, log_fingerprints, fence, faults
        self._lake, self._control, self._sessions = lake, control, sessions

    def land(self, wave: Wave, copies: Mapping[Route, Copy]) -> int:
        """Return the number of rows. A table that turns out to need a text column gets it, and is read again."""
        wave, widened = wave.of_copies(copies), dict[Route, Copy]()
        members = [copies[route] for route in dict.fromkeys(task.route for task in wave.tasks)]
        direct: dict[Route, DirectWrites] = {}
        for copy in members:
            with self._faults.of(copy):
                numbers = [task.chunk.number for task in wave.tasks if task.route == copy.route]
                failpoint("snapshot.read", table=copy.route, chunks=numbers)
                if writes := self._lake.table(copy.filled).direct_writes():
                    direct[copy.route] = writes
        outcomes = self._write_files(wave, [copy for copy in members if copy.route in direct], direct)
        chunks: list[tuple[Copy, CopiedChunk]] = []
        for copy in self._sound(members):
            with self._faults.of(copy):
                try:
                    done = self._append(copy, wave, direct.get(copy.route), outcomes.get(copy.route, []))
                    chunks += [(copy, copied) for copied in done]
                except TableError as error:
                    if not (names := lacking_room(error)):
                        raise
                    widened[copy.route] = copy.with_texts(names)
        # Recorded first: `recover` adds a column that a crash has kept from the table.
        failpoint("snapshot.record", tables=[copy.route for copy in members])
        self._control.copies.record(chunks=chunks, widened=widened.values())
        failpoint("snapshot.recorded", tables=[copy.route for copy in members])
        # Only now, so that an outage does not cost the chunks that were read before it.
        for copy in self._sound(members):
            with self._faults.of(copy):
                if copy.route in widened:
                    self._add_text_columns(widened[copy.route])
                elif failure := next((read.failure for read in outcomes.get(copy.route, []) if read.failure), None):
                    with self._faults.reading(copy):
                        raise failure.error()
        again = {copy.route: copy for copy in self._sound(widened.values())}
        return sum(copied.rows for _, copied in chunks) + (self.land(wave, again) if again else 0)

    def _sound(self, copies: Iterable[Copy]) -> list[Copy]:
        return [copy for copy in copies if copy.id not in self._faults.failed]

    def _write_files(
        self, wave: Wave, copies: Sequence[Copy], direct: Mapping[Route, DirectWrites]
    ) -> dict[Route, list[Outcome]]:
        """A task that dies fails the Spark job with no table's name. Each table is then read by a job of its own."""
        outcomes: dict[Route, list[Outcome]] = {}

        def write(routes: Sequence[Route]) -> None:
            part = wave.of(routes)
            for outcome in part.write_files(self._lake.session(), {route: direct[route].write for route in routes}):
                outcomes.setdefault(part.tasks[outcome.index].route, []).append(outcome)

        if len(copies) > 1:
            try:
                write([copy.route for copy in copies])
                return outcomes
            except Exception as error:
                if blame(error) != "table":
                    raise
                log.info("A wave failed, so its tables are read one by one: %s", cause_of(error))
        for copy in copies:
            with self._faults.of(copy):
                write([copy.route])
        return outcomes

    def _append(
        self, copy: Copy, wave: Wave, writes: DirectWrites | None, outcomes: Sequence[Outcome]
    ) -> list[CopiedChunk]:
        with self._control.locks.table(copy.filled):
            require_own(self._lake.table(copy.filled), copy.id)
            done = (
                self._append_files(copy, writes, outcomes) if writes else self._append_rows(copy, wave.of([copy.route]))
            )
        if done and done[-1].chunk.end is None:
            self._noted(copy, done[-1].rows)
        return done

    def _add_text_columns(self, copy: Copy) -> None:
        if copy.schema.texts:
            with self._control.locks.table(copy.filled):
                add_text_columns(self._lake.table(copy.filled), copy.masked)

    def recover(self, copy: Copy) -> Copy:
        """Record the chunks of a wave whose data was committed just before a crash."""
        failpoint("snapshot.recover", table=copy.route)
        require_own(self._lake.table(copy.filled), copy.id)
        self._add_text_columns(copy)
        unrecorded = [note for note in self._noted(copy) if note.chunks[0].chunk.number >= len(copy.chunks)]
        missing = tuple(copied for note in unrecorded for copied in self._settled(copy, note))
        self._control.copies.record(chunks=[(copy, copied) for copied in missing])
        return replace(copy, chunks=copy.chunks + missing)

    def _settled(self, copy: Copy, note: CommitMetadata) -> list[CopiedChunk]:
        if not note.planned:
            return note.chunks
        session, before = self._sessions[copy.table.source], note.chunks[0]
        if session.may_be_restored(before.low, before.read_at or copy.began_at):
            raise OutdatedError("The source restarted before it was known how far its last chunks had read.")
        if not copy.schema.is_read_whole(copy.table.name):
            now, after = session.now(), session.position()
            if after.epoch != note.chunks[0].low.epoch:
                raise OutdatedError("A failover came before it was known how far its last chunks had read.")
            self._log_fingerprints.reach(copy.table.source, after)
            return [replace(copied, high=after, read_at=now) for copied in note.chunks]
        # Nothing can be replayed over such rows, but each of them holds the watermark. With none, it is read again.
        landed = self._lake.session().table(self._lake.table(copy.filled).sql_name)
        readings = landed.groupBy(POSITION).count().collect()
        if len(readings) > 1:
            raise OutdatedError(_LANDED_LATE)
        self._log_fingerprints.reach(copy.table.source)
        marks = [(rows, Position.of_sortable(text)) for text, rows in readings]
        return [CopiedChunk(note.chunks[0].chunk, rows, mark, mark, mark, session.now()) for rows, mark in marks]

    def _noted(self, copy: Copy, rows: int | None = None) -> list[CommitMetadata]:
        """Return the notes in the table's history. `rows` is how many the last chunk had, once that is known."""
        target = self._lake.table(copy.filled)
        notes = sorted(map(_NOTE.validate_json, target.notes()), key=lambda note: note.chunks[0].chunk.number)
        numbers = [copied.chunk.number for note in notes for copied in note.chunks]
        if len(numbers) == len(set(numbers)):
            return notes
        # A table that is read whole is read again if its commit held no row.
        reread = copy.schema.is_read_whole(copy.table.name) and all(note.planned for note in notes)
        if not reread or (rows is not None and self._lake.session().table(target.sql_name).count() != rows):
            raise OutdatedError(_LANDED_LATE)
        return notes[:1]

    def _append_files(self, copy: Copy, writes: DirectWrites, outcomes: Sequence[Outcome]) -> list[CopiedChunk]:
        failpoint("snapshot.written", table=copy.route)
        if halt := next((outcome.halt for outcome in outcomes if outcome.halt), None):
            raise (TableError if halt.kind == "stop" else OutdatedError)(halt.reason)
        # Only an unbroken run, so that the copy always resumes at one key.
        done = list(takewhile(lambda outcome: outcome.copied, outcomes))
        if chunks := _reported(copy, done):
            self._log_fingerprints.reach(copy.table.source, max(copied.high for copied in chunks))
        if files := [outcome.file for outcome in done if outcome.file]:
            self._commit(copy, CommitMetadata(chunks, False, self._fence.token.name), partial(writes.append, files))
        return chunks

    def _append_rows(self, copy: Copy, wave: Wave) -> list[CopiedChunk]:
        source, session = copy.table.source, self._sessions[copy.table.source]
        began, before = session.now(), session.position()
        self._log_fingerprints.reach(source, before)
        planned = [CopiedChunk(task.chunk, 0, before, before, before, began) for task in wave.tasks]
        note = CommitMetadata(planned, True, self._fence.token.name)
        rows, observation = wave.rows(self._lake.session())

        def append(text: str) -> None:
            with self._faults.reading(copy), table_errors():
                self._lake.table(copy.filled).append(rows, text)

        self._commit(copy, note, append)
        if not (outcomes := wave.observed(observation)):
            return self._settled(copy, note)
        chunks = _reported(copy, outcomes)
        self._log_fingerprints.reach(source, max(copied.high for copied in chunks))
        return chunks

    def _commit(self, copy: Copy, note: CommitMetadata, append: Callable[[str], None]) -> None:
        require_current(self._config)
        try:
            with self._fence.writing(copy.filled):
                failpoint("snapshot.commit", table=copy.route)
                append(_NOTE.dump_json(note).decode())
                failpoint("snapshot.committed", table=copy.route)
        except LakeflowError:
            raise
        except Exception as error:
            if note not in self._noted(copy):
                raise
            log.warning("%s: a commit gave an error but took effect: %s", copy.table, type(error).__name__)


def _reported(copy: Copy, outcomes: Sequence[Outcome]) -> list[CopiedChunk]:
    for outcome in outcomes:
        warn_of_zero_dates(copy.table, outcome.zero_dates)
    return [outcome.copied for outcome in outcomes if outcome.copied]
