"""Turns the unread part of each copy into chunk tasks, asking the source for boundaries only as they are needed."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.snapshot import plan
from lakeflow_cdc.snapshot.faults import CopyFailure, Faults
from lakeflow_cdc.snapshot.read.chunk_reader import ChunkTask, unchanged_table
from lakeflow_cdc.sources.protocol import TableSession
from lakeflow_cdc.telemetry.failpoints import failpoint


@dataclass(frozen=True)
class _Remainder:
    """The tasks of a copy that no wave has taken yet."""

    first_number: int
    tasks: Iterator[ChunkTask]


class TaskPlanner:
    """Hands out each copy's tasks in key order, and keeps its position in each copy from one wave to the next."""

    def __init__(self, config: PipelineConfig, sessions: Mapping[str, TableSession], faults: Faults) -> None:
        self._config, self._sessions, self._faults = config, sessions, faults
        self._remainders: dict[str, _Remainder] = {}  # by copy id

    def plan(self, copy: Copy, limit: int) -> list[ChunkTask] | CopyFailure:
        """Return up to `limit` tasks for the chunks after the copy's recorded ones."""
        return self._faults.attempt(copy, partial(self._take, copy, limit))

    def is_in_step(self, copy: Copy) -> bool:
        """Return whether this planner has planned the copy before, and every chunk that it handed out is recorded."""
        return copy.id in self._remainders and self._remainders[copy.id].first_number == len(copy.chunks)

    def forget(self, copy: Copy) -> None:
        self._remainders.pop(copy.id, None)

    def keep_only(self, copy_ids: Collection[str]) -> None:
        self._remainders = {copy_id: rest for copy_id, rest in self._remainders.items() if copy_id in copy_ids}

    def _take(self, copy: Copy, limit: int) -> list[ChunkTask]:
        remaining = self._remainders[copy.id].tasks if self.is_in_step(copy) else self._remaining_tasks(copy)
        with self._faults.reading(copy):
            tasks = list(islice(remaining, limit))
        self._remainders[copy.id] = _Remainder(len(copy.chunks) + len(tasks), remaining)
        return tasks

    def _remaining_tasks(self, copy: Copy) -> Iterator[ChunkTask]:
        if copy.finished:  # recovery has found its last chunk
            return
        failpoint("snapshot.plan", table=copy.route)
        session = self._sessions[copy.table.source]
        table = unchanged_table(session, copy.table.name, copy.schema)
        chunk_rows = plan.rows_per_chunk(self._config, session.size(copy.table.name))
        for chunk in plan.remaining_chunks(copy, table.boundaries(plan.resume_key(copy), chunk_rows)):
            yield ChunkTask(copy.route, copy.schema, chunk, copy.rule.mask, key_order=table.key_order)
