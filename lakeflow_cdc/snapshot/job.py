"""The snapshot job: begins the copies that are missing, and reads every unfinished one to its end."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import groupby, islice
from threading import Event
from typing import TYPE_CHECKING

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control.copies import CopyLog
from lakeflow_cdc.control.locks import only_job
from lakeflow_cdc.lake import open_lake
from lakeflow_cdc.model.chunks import Copy
from lakeflow_cdc.model.errors import LakeflowError, TableError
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

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_MOST_READERS_UNASKED = 8


class SnapshotJob:
    def __init__(self, config: PipelineConfig, sources: Mapping[str, Source], topics: Mapping[str, Topic]) -> None:
        self._config, self._sources, self._topics = config, sources, topics
        self._lake, self._copies = open_lake(config), CopyLog(config.state_path)
        self._committer = Committer(config.state_path, self._lake, self._copies)

    def run(self, spark: "Callable[[], SparkSession]", stop: Event) -> None:
        """`spark` is called only when there is something to read."""
        with only_job(self._config.state_path, "snapshot", stop), ExitStack() as stack:
            if stop.is_set():
                return
            sessions = {name: stack.enter_context(source.connect()) for name, source in self._sources.items()}
            begin_copies(self._config, sessions, self._topics, self._lake, self._copies)
            if unfinished := self._unfinished():
                log.info(
                    "Copying %s",
                    ", ".join(map(str, unfinished)) if len(unfinished) < 6 else f"{len(unfinished)} tables",
                )
                self._copy(unfinished, sessions, spark(), stop)

    def _unfinished(self) -> dict[SourceTable, Copy]:
        return {
            table: known.copy
            for table, known in sorted(self._copies.read().items())
            if known.copy and not known.copy.finished and not known.stopped and self._config.includes(table)
        }

    def _copy(
        self,
        unfinished: Mapping[SourceTable, Copy],
        sessions: Mapping[str, Session],
        spark: "SparkSession",
        stop: Event,
    ) -> None:
        readers, each = self._readers(), 1
        sizes = {table: sessions[table.source].size(table.name).rows for table in unfinished}
        tasks = (task for copy in unfinished.values() for task in self._tasks(copy, sessions[copy.table.source]))
        with CopyProgress() as progress:
            while not stop.is_set() and (wave := list(islice(tasks, readers * each))):
                started = time.monotonic()
                rows = self._read(Wave(wave, self._sources, self._lake, self._config.snapshot.backfill, readers), spark)
                each = plan.chunks_per_reader(each, time.monotonic() - started)
                left = (sizes[table] - copy.rows for table, copy in self._unfinished().items())
                progress.advance(rows, sum(max(estimate, 1) for estimate in left))

    def _tasks(self, copy: Copy, session: Session) -> Iterator[ChunkTask]:
        try:
            copy = self._committer.recover(copy)
            if copy.finished:
                return
            table = session.table(copy.table.name)
            if table.schema != copy.schema:
                raise TableError("Its columns or its key changed during its copy, which is not followed yet.")
            chunk_rows = plan.rows_per_chunk(self._config.snapshot.chunk_rows, session.size(copy.table.name))
            for chunk in plan.remaining_chunks(copy, table.cuts(plan.resume_key(copy), chunk_rows)):
                yield ChunkTask(copy.table, copy.schema, copy.server, chunk)
                if copy.id in self._committer.stopped:
                    return
        except TableError as error:
            self._committer.stop(copy, str(error))

    def _read(self, wave: Wave, spark: "SparkSession") -> int:
        """Return the number of rows read."""
        outcomes, copies = wave.run(spark), self._unfinished()
        by_table = groupby(outcomes, lambda outcome: wave.tasks[outcome.index].table)
        self._committer.commit([(copies[table], list(own)) for table, own in by_table if table in copies])
        if failure := next((outcome.failed for outcome in outcomes if outcome.failed), None):
            raise LakeflowError(f"{failure} The same command resumes the copy.")
        return sum(outcome.copied.rows for outcome in outcomes if outcome.copied)

    def _readers(self) -> int:
        cores = (os.cpu_count() or 1) if self._config.spark.is_local else _MOST_READERS_UNASKED
        ranges = [source.server_id for source in self._config.sources.values() if source.server_id]
        wanted = self._config.snapshot.parallelism or min(cores, _MOST_READERS_UNASKED)
        return min([wanted, *(last - first for first, last in ranges)])
