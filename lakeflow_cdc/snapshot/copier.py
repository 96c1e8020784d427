"""Plans waves from the unfinished copies, and has them read and committed."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import islice

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control.control import Control
from lakeflow_cdc.control.locking.fence import Fence
from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.model.errors import OutdatedError
from lakeflow_cdc.model.log.position import Epoch
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.snapshot import plan
from lakeflow_cdc.snapshot.commit import Committer
from lakeflow_cdc.snapshot.faults import Faults
from lakeflow_cdc.snapshot.log_fingerprints import LogFingerprints
from lakeflow_cdc.snapshot.read.chunk_reader import ChunkTask, described
from lakeflow_cdc.snapshot.read.wave import Wave
from lakeflow_cdc.sources.protocol import TableSession, TableSource
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.telemetry.progress import CopyProgress

_MOST_TABLES_NAMED = 5


@dataclass
class Copier:
    """For as long as the sessions last."""

    config: PipelineConfig
    sources: Mapping[str, TableSource]
    sessions: Mapping[str, TableSession]
    epochs: Mapping[str, Epoch]
    lake: Lake
    control: Control
    log_fingerprints: LogFingerprints
    fence: Fence
    progress: CopyProgress
    beside_apply: bool
    _chunks_per_reader: int = 1
    # By copy, the tasks to come and the number of the first. They serve only if all before that has been recorded.
    _coming: dict[str, tuple[int, Iterator[ChunkTask]]] = field(default_factory=dict)
    _sizes: dict[str, int] = field(default_factory=dict)  # by copy, the estimate of its rows
    _announced: set[str] = field(default_factory=set)

    def take(self, turn: plan.Turn) -> None:
        if turn.apart:
            with self.control.attempts["snapshot"].alone() if turn.is_suspect else nullcontext():
                self._wave([turn.apart], 1)
        if turn.together:
            if self._announce(turn.together):  # whose chunks may take far longer than those before
                self._chunks_per_reader = 1
            started = time.monotonic()
            self._wave(turn.together, self._chunks_per_reader)
            self._chunks_per_reader = plan.chunks_per_reader(self._chunks_per_reader, time.monotonic() - started)

    def _announce(self, copies: Sequence[Copy]) -> bool:
        """Return whether any is new."""
        if new := [copy for copy in copies if copy.id not in self._announced]:
            few = len(new) <= _MOST_TABLES_NAMED
            log.info("Copying %s", ", ".join(str(copy.route) for copy in new) if few else f"{len(new)} tables")
            self._announced.update(copy.id for copy in new)
        return bool(new)

    def _wave(self, copies: Sequence[Copy], chunks_per_reader: int) -> None:
        faults, readers = Faults(self.control, self.sources, self.sessions), self._readers()
        committer = Committer(
            self.config, self.lake, self.control, self.sessions, self.log_fingerprints, self.fence, faults
        )
        tasks: list[ChunkTask] = []
        for copy in copies:
            if not (room := readers * chunks_per_reader - len(tasks)):
                break
            faults.begin(copy)
            with faults.of(copy):
                tasks += self._next_tasks(copy, room, committer, faults)
        rows = 0
        if tasks:
            share = plan.share_of_rate(self.config, min(readers, len(tasks)))
            paced = [replace(task, rows_per_second=share) for task in tasks]
            wave = Wave(paced, self.sources, self.config.snapshot.backfill, readers, self.config.hash_key)
            rows = committer.land(wave, self._unfinished())
        faults.end()
        unfinished = list(self._unfinished().values())
        # After a failure, only the table can tell what has landed.
        sound = {copy.id for copy in unfinished} - faults.failed
        self._coming = {copy_id: coming for copy_id, coming in self._coming.items() if copy_id in sound}
        if rows or not faults.failed:
            self.progress.advance(rows, sum(max(self._size(copy) - copy.rows, 1) for copy in unfinished))

    def _next_tasks(self, copy: Copy, most: int, committer: Committer, faults: Faults) -> list[ChunkTask]:
        number, coming = self._coming.get(copy.id, (None, iter(())))
        if number != len(copy.chunks):
            if copy.timeline != self.epochs[copy.table.source].timeline:
                raise OutdatedError("The source was restored, reset or replaced during its copy.")
            copy = committer.recover(copy)
            coming = iter(()) if copy.finished else self._tasks(copy)
        with faults.reading(copy):
            tasks = list(islice(coming, most))
        self._coming[copy.id] = len(copy.chunks) + len(tasks), coming
        return tasks

    def _tasks(self, copy: Copy) -> Iterator[ChunkTask]:
        failpoint("snapshot.plan", table=copy.route)
        session = self.sessions[copy.table.source]
        table = described(session, copy.table.name, copy.schema)
        chunk_rows = plan.rows_per_chunk(self.config, session.size(copy.table.name))
        for chunk in plan.remaining_chunks(copy, table.boundaries(plan.resume_key(copy), chunk_rows)):
            yield ChunkTask(copy.route, copy.schema, chunk, copy.rule.mask, key_order=table.key_order)

    def _size(self, copy: Copy) -> int:
        if copy.id not in self._sizes:
            self._sizes[copy.id] = 0
            with suppress(Exception):  # it is only for the progress, and planning meets the same error
                self._sizes[copy.id] = self.sessions[copy.table.source].size(copy.table.name).rows
        return self._sizes[copy.id]

    def _unfinished(self) -> dict[Route, Copy]:
        return {copy.route: copy for copy, _ in plan.unfinished(self.control.route_states())}

    def _readers(self) -> int:
        return plan.readers_of(
            self.config, self.beside_apply and any(one.applied for one in self.control.route_states().values())
        )
