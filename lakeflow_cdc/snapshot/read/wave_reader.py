"""The driver's side of reading a wave. It chooses a writer for each table, and commits nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from lakeflow_cdc.lake.protocol import DirectWrites, Lake
from lakeflow_cdc.model.error_policy import blame, cause_of
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.snapshot.faults import CopyFailure, Faults
from lakeflow_cdc.snapshot.read import labelling
from lakeflow_cdc.snapshot.read.wave import ChunkOutcome, TaskFailure, Wave
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, Observation


@dataclass(frozen=True)
class WrittenFiles:
    """The chunks of a fast-path table, which the tasks have read and written to files that no commit names yet."""

    copy: Copy
    writes: DirectWrites
    outcomes: Sequence[ChunkOutcome] = ()  # in chunk order

    @property
    def file_count(self) -> int:
        return sum(len(outcome.files) for outcome in self.outcomes)

    @property
    def task_failure(self) -> TaskFailure | None:
        return next((outcome.failure for outcome in self.outcomes if outcome.failure), None)


@dataclass(frozen=True)
class LazyRows:
    """The chunks of any other table, as a DataFrame. The source is read when Spark's writer consumes the DataFrame."""

    copy: Copy
    wave: Wave  # only this table's tasks
    rows: "DataFrame"
    observation: "Observation"


@dataclass(frozen=True)
class ToCompare:
    """The chunks of a copy that compares each wave with its target. They are read just before their commit."""

    copy: Copy
    wave: Wave  # only this table's tasks


TableRead = WrittenFiles | LazyRows | ToCompare


@dataclass(frozen=True)
class WaveReader:
    """Reads a wave's fast-path tables in one Spark job, and prepares a DataFrame for each of its other tables."""

    lake: Lake
    faults: Faults

    def read(self, wave: Wave, copies: Mapping[Route, Copy]) -> list[TableRead | CopyFailure]:
        """Return one result for each table of the wave, in the wave's order."""
        reads = {
            route: self.faults.attempt(copies[route], partial(self._prepare, wave.of([route]), copies[route]))
            for route in wave.routes
        }
        fast_path = [read for read in reads.values() if isinstance(read, WrittenFiles)]
        reads |= {read.copy.route: read for read in self._write_files(wave, fast_path)}
        return list(reads.values())

    def _prepare(self, wave: Wave, copy: Copy) -> TableRead:
        """Choose the writer for a wave of one table. Nothing is read yet."""
        failpoint("snapshot.read", table=copy.route, chunks=[task.chunk.number for task in wave.tasks])
        if copy.recopy_history.compares_waves:
            return ToCompare(copy, wave)
        if writes := self.lake.table(copy.chunk_table).direct_writes():
            return WrittenFiles(copy, labelling.writes_for(copy, writes))
        rows, observation = wave.rows(self.lake.session())
        return LazyRows(copy, wave, labelling.rows_for(copy, rows), observation)

    def _write_files(self, wave: Wave, tables: Sequence[WrittenFiles]) -> Sequence[WrittenFiles | CopyFailure]:
        """Read the tables in one Spark job. A task that dies names no table, so each table then gets its own job."""
        if len(tables) > 1:
            try:
                return self._run_job(wave, tables)
            except Exception as error:
                if blame(error) != "table":
                    raise
                log.info("A wave failed, so its tables are read one by one: %s", cause_of(error))
        return [self.faults.attempt(table.copy, partial(self._run_job_alone, wave, table)) for table in tables]

    def _run_job_alone(self, wave: Wave, table: WrittenFiles) -> WrittenFiles:
        return self._run_job(wave, [table])[0]

    def _run_job(self, wave: Wave, tables: Sequence[WrittenFiles]) -> list[WrittenFiles]:
        """Return the tables with the outcomes of their chunks."""
        writers = {table.copy.route: table.writes.write for table in tables}
        wave, outcomes = wave.of(writers), {route: list[ChunkOutcome]() for route in writers}
        partitioned = {table.copy.route for table in tables if table.writes.is_partitioned}
        for outcome in wave.write_files(self.lake.session(), writers, partitioned):
            outcomes[wave.tasks[outcome.index].route].append(outcome)
        return [replace(table, outcomes=outcomes[table.copy.route]) for table in tables]
