"""Copies one wave after another. `Copier._copy_wave` has the order: recover, plan, read, commit."""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from lakeflow_cdc.context import Context
from lakeflow_cdc.control.locking.fence import Fence
from lakeflow_cdc.model.errors import OutdatedError
from lakeflow_cdc.model.log.position import Epoch, Position
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.snapshot import plan
from lakeflow_cdc.snapshot.commit import Committer
from lakeflow_cdc.snapshot.commit_metadata import History, history_in
from lakeflow_cdc.snapshot.faults import CopyFailure, Faults
from lakeflow_cdc.snapshot.log_fingerprints import LogFingerprints
from lakeflow_cdc.snapshot.read.chunk_reader import ChunkTask
from lakeflow_cdc.snapshot.read.wave import Wave
from lakeflow_cdc.snapshot.read.wave_reader import WaveReader, WrittenFiles
from lakeflow_cdc.snapshot.recovery import Recovery
from lakeflow_cdc.snapshot.sizes import CopySizes
from lakeflow_cdc.snapshot.task_planner import TaskPlanner
from lakeflow_cdc.sources.protocol import TableSession, TableSource
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.telemetry.progress import CopyProgress

_MAX_TABLES_NAMED = 5


class Copier:
    """Reads and commits the chunks of unfinished copies. A copier lasts only as long as its sessions."""

    def __init__(
        self,
        context: Context,
        sources: Mapping[str, TableSource],
        sessions: Mapping[str, TableSession],
        epochs: Mapping[str, Epoch],
        captured_to: Mapping[str, Position | None],
        log_fingerprints: LogFingerprints,
        fence: Fence,
        progress: CopyProgress,
        beside_apply: bool,
    ) -> None:
        self._config, self._control, self._lake = context.config, context.control, context.lake
        self._sources, self._sessions, self._epochs, self._captured_to = sources, sessions, epochs, captured_to
        self._progress, self._beside_apply = progress, beside_apply
        self._faults = Faults(context.control, sources, sessions)
        self._recovery = Recovery(context, sessions, log_fingerprints)
        self._planner = TaskPlanner(context.config, sessions, self._faults)
        self._reader = WaveReader(context.lake, self._faults)
        self._committer = Committer(context, sessions, log_fingerprints, fence, self._faults, self._recovery)
        self._chunks_per_reader = 1
        self._sizes = CopySizes(sessions)
        self._announced: set[str] = set()  # copy ids

    def copy(self, waves: plan.NextWaves) -> None:
        """Copy one wave of a table that has failed before, by itself, and then one wave of the other tables."""
        self._progress.before_wave(self._sizes.read(self._control.route_states()))
        if waves.apart:
            with self._control.attempts["snapshot"].alone() if waves.is_suspect else nullcontext():
                self._copy_wave([waves.apart], 1)
        if waves.together:
            if self._announce(waves.together):  # a new table's chunks may take far longer than the earlier ones
                self._chunks_per_reader = 1
            copies, self._chunks_per_reader = plan.before_large_table(waves.together, self._chunks_per_reader)
            started = time.monotonic()
            files = self._copy_wave(copies, self._chunks_per_reader)
            self._chunks_per_reader = plan.chunks_per_reader(self._chunks_per_reader, time.monotonic() - started, files)

    def _copy_wave(self, candidates: Sequence[Copy], chunks_per_reader: int) -> float:
        """Recover and plan one copy after another until the wave is full. Then read the wave, and commit it.

        Return how many files each reader wrote on the fast path, on average.
        """
        readers, history = self._readers(), history_in(self._lake)
        attempted, tasks, failures = list[Copy](), list[ChunkTask](), list[CopyFailure]()
        for copy in candidates:
            if (room := readers * chunks_per_reader - len(tasks)) <= 0:
                break
            if copy.recopy_history.compares_waves:
                room = max(room, plan.chunks_to_compare(copy, readers))
            self._faults.begin_attempt(copy)
            attempted.append(copy)
            recovered = self._faults.attempt(copy, partial(self._recover, copy, history))
            planned = recovered if isinstance(recovered, CopyFailure) else self._planner.plan(recovered, room)
            if isinstance(planned, CopyFailure):
                failures.append(planned)
            else:
                tasks += planned
        rows, files, to_read = 0, 0, self._unfinished() if tasks else {}
        while to_read:  # a table that turns out to need a text column gets the column, and is read again
            reads = self._reader.read(self._wave(tasks, readers).of_copies(to_read), to_read)
            files = sum(read.file_count for read in reads if isinstance(read, WrittenFiles))
            result = self._committer.commit(reads)
            rows, failures, to_read = rows + result.rows, [*failures, *result.failures], result.to_reread
        self._end_wave(attempted, failures, rows)
        return files / readers

    def _recover(self, copy: Copy, history: History) -> Copy:
        """Return the copy with every chunk that has landed. The lake is asked only if the last wave is in doubt."""
        if self._planner.is_in_step(copy):
            return copy
        if copy.timeline != self._epochs[copy.table.source].timeline:
            raise OutdatedError("The source was restored, reset or replaced during its copy.")
        self._planner.forget(copy)
        return self._recovery.recover(copy, history)

    def _wave(self, tasks: Sequence[ChunkTask], readers: int) -> Wave:
        share = plan.share_of_rate(self._config, min(readers, len(tasks)))
        paced = [
            replace(task, rows_per_second=share, captured_to=self._captured_to[task.table.source]) for task in tasks
        ]
        return Wave(paced, self._sources, self._config.snapshot.backfill, readers, self._config.hash_key)

    def _end_wave(self, attempted: Sequence[Copy], failures: Sequence[CopyFailure], rows: int) -> None:
        self._faults.end_attempts(attempted, failures)
        unfinished = list(self._unfinished().values())
        # After a failure, only the table's history shows what has landed, so the copy's next wave must recover.
        self._planner.keep_only({copy.id for copy in unfinished} - {failure.copy.id for failure in failures})
        if rows or not failures:
            moved = {copy.id for copy in attempted}
            self._progress.after_wave(self._sizes.read(self._control.route_states(), moved))

    def _announce(self, copies: Sequence[Copy]) -> bool:
        """Log the copies that this copier meets for the first time, and return whether there are any."""
        if new := [copy for copy in copies if copy.id not in self._announced]:
            few = len(new) <= _MAX_TABLES_NAMED
            log.info("Copying %s", ", ".join(str(copy.route) for copy in new) if few else f"{len(new)} tables")
            self._announced.update(copy.id for copy in new)
        return bool(new)

    def _unfinished(self) -> Mapping[Route, Copy]:
        return {copy.route: copy for copy, _ in plan.unfinished(self._control.route_states())}

    def _readers(self) -> int:
        is_merging = self._beside_apply and any(state.applied for state in self._control.route_states().values())
        return plan.readers_of(self._config, is_merging)
