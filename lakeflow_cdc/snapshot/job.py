"""The snapshot job: begins the copies that are missing, and reads every unfinished one to its end."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from threading import Event

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control import open_control
from lakeflow_cdc.lake import open_lake
from lakeflow_cdc.model.chunks import Copy
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.spark_sql import SparkSource
from lakeflow_cdc.model.tables import SourceTable
from lakeflow_cdc.snapshot import plan
from lakeflow_cdc.snapshot.begin import begin_copies
from lakeflow_cdc.snapshot.commit import Committer
from lakeflow_cdc.snapshot.reading import ChunkTask
from lakeflow_cdc.snapshot.wave import Wave
from lakeflow_cdc.sources.protocol import Session, Source
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.telemetry.progress import CopyProgress
from lakeflow_cdc.topic.client import Topic

_MOST_READERS_UNASKED = 8
_MOST_TABLES_NAMED = 5


class SnapshotJob:
    def __init__(
        self, config: PipelineConfig, sources: Mapping[str, Source], topics: Mapping[str, Topic], spark: SparkSource
    ) -> None:
        self._config, self._sources, self._topics = config, sources, topics
        self._lake = open_lake(config, spark)
        self._control = open_control(config, self._lake.session)

    def run(self, stop: Event) -> None:
        with self._control.locks.job("snapshot", stop) as held, ExitStack() as stack:
            if not held:
                return
            sessions = {name: stack.enter_context(source.connect()) for name, source in self._sources.items()}
            begin_copies(self._config, sessions, self._topics, self._lake, self._control)
            if unfinished := self._unfinished():
                few = len(unfinished) <= _MOST_TABLES_NAMED
                log.info("Copying %s", ", ".join(map(str, unfinished)) if few else f"{len(unfinished)} tables")
                self._lake.session()  # its start is no part of the copy's rate
                self._copy(unfinished, sessions, stop)

    def _unfinished(self) -> dict[SourceTable, Copy]:
        return {
            table: known.copy
            for table, known in sorted(self._control.copies.read().items())
            if known.copy and not known.copy.finished and not known.stopped and self._config.includes(table)
        }

    def _copy(self, unfinished: Mapping[SourceTable, Copy], sessions: Mapping[str, Session], stop: Event) -> None:
        committer, readers, each = Committer(self._lake, self._control, sessions), self._readers(), 1
        sizes = {table: sessions[table.source].size(table.name).rows for table in unfinished}
        with CopyProgress() as progress:
            for copies in plan.in_rounds(list(unfinished.values())):
                tasks = (task for copy in copies for task in self._tasks(copy, sessions[copy.table.source], committer))
                while not stop.is_set() and (chosen := list(islice(tasks, readers * each))):
                    started, wave = (
                        time.monotonic(),
                        Wave(chosen, self._sources, self._config.snapshot.backfill, readers),
                    )
                    rows = committer.land(wave, self._unfinished())
                    each = plan.chunks_per_reader(each, time.monotonic() - started)
                    left = (sizes[table] - copy.rows for table, copy in self._unfinished().items())
                    progress.advance(rows, sum(max(estimate, 1) for estimate in left))

    def _tasks(self, copy: Copy, session: Session, committer: Committer) -> Iterator[ChunkTask]:
        try:
            copy = committer.recover(copy)
            if copy.finished:
                return
            table = session.table(copy.table.name)
            if table.schema != copy.schema:
                raise TableError("Its columns or its key changed during its copy, which is not followed yet.")
            chunk_rows = plan.rows_per_chunk(self._config.snapshot.chunk_rows, session.size(copy.table.name))
            for chunk in plan.remaining_chunks(copy, table.cuts(plan.resume_key(copy), chunk_rows)):
                yield ChunkTask(copy.table, copy.schema, copy.server, chunk)
                if copy.id in committer.stopped:
                    return
        except TableError as error:
            committer.stop(copy, str(error))

    def _readers(self) -> int:
        cores = (os.cpu_count() or 1) if self._config.spark.is_local else _MOST_READERS_UNASKED
        ranges = [source.server_id for source in self._config.sources.values() if source.server_id]
        wanted = self._config.snapshot.parallelism or min(cores, _MOST_READERS_UNASKED)
        return min([wanted, *(last - first for first, last in ranges)])
