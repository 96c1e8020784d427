"""Makes a wave durable: each table's rows in one commit, and then all the chunks in one commit to the control table.

A text column keeps the text of an impossible date, which lands as NULL. A table gets one when a row needs it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from lakeflow_cdc.config.watch import require_current
from lakeflow_cdc.context import Context
from lakeflow_cdc.control.locking.fence import Fence
from lakeflow_cdc.lake.files.edits import DataFile
from lakeflow_cdc.lake.ownership import require_owner
from lakeflow_cdc.model.errors import LakeflowError, OutdatedError, TableError
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.schema.text_columns import lacking_room
from lakeflow_cdc.model.spark_errors import table_errors
from lakeflow_cdc.model.state.chunks import CopiedChunk
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.snapshot.commit_metadata import CommitMetadata, History, committed_metadata, history_in
from lakeflow_cdc.snapshot.faults import CopyFailure, Faults, partition_failures
from lakeflow_cdc.snapshot.log_fingerprints import LogFingerprints
from lakeflow_cdc.snapshot.read.wave import ChunkOutcome
from lakeflow_cdc.snapshot.read.wave_reader import LazyRows, TableRead, ToCompare, WrittenFiles
from lakeflow_cdc.snapshot.recovery import Recovery
from lakeflow_cdc.sources.protocol import TableSession
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log, warn_of_zero_dates


@dataclass(frozen=True)
class WaveResult:
    """What the commits of one wave achieved."""

    rows: int
    failures: Sequence[CopyFailure]
    to_reread: Mapping[Route, Copy]  # the copies that lacked a text column, and have been given it


@dataclass(frozen=True)
class _TableResult:
    """What one copy's part of a wave achieved."""

    read: TableRead
    chunks: Sequence[CopiedChunk] = ()
    files: Sequence[DataFile] = ()  # of those chunks, if the tasks wrote any
    widened: Copy | None = None  # the copy with more text columns, if nothing landed for lack of them


@dataclass(frozen=True)
class Committer:
    """Commits what `WaveReader` returns, and records the chunks."""

    context: Context
    sessions: Mapping[str, TableSession]
    log_fingerprints: LogFingerprints
    fence: Fence
    faults: Faults
    recovery: Recovery

    def commit(self, reads: Sequence[TableRead | CopyFailure]) -> WaveResult:
        """Commit each table that was read. The result's failures include those of the read."""
        succeeded, failures = partition_failures(reads)
        commits, failed_commits = partition_failures(
            result for together in _by_commit(succeeded) for result in self._commit_together(together)
        )
        chunks = [(commit.read.copy, copied) for commit in commits for copied in commit.chunks]
        routes = [read.copy.route for read in reads]
        failpoint("snapshot.record", tables=routes)
        # A text column is recorded before the table gets it, and recovery adds it if the job crashes in between.
        self.context.control.copies.record(
            chunks=chunks, widened=[commit.widened for commit in commits if commit.widened]
        )
        failpoint("snapshot.recorded", tables=routes)
        # This comes after the record, so that an outage does not cost the chunks that were read before it.
        widened, late_failures = partition_failures(
            self.faults.attempt(commit.read.copy, partial(self._follow_up, commit)) for commit in commits
        )
        rows = sum(copied.rows for _, copied in chunks)
        return WaveResult(
            rows, failures + failed_commits + late_failures, {copy.route: copy for copy in widened if copy}
        )

    def _commit_together(self, reads: Sequence[TableRead]) -> list[_TableResult | CopyFailure]:
        """Add the rows of these reads to their table, in one commit. A read that has failed is left out."""
        results, failures = partition_failures(
            self.faults.attempt(read.copy, partial(self._take, read)) for read in reads
        )
        try:
            self._append_files([result for result in results if result.files])
        except Exception as error:
            return [*failures, *(self.faults.failure(result.read.copy, error) for result in results)]
        check = partial(self._checked, history_in(self.context.lake))
        return [*failures, *(self.faults.attempt(result.read.copy, partial(check, result)) for result in results)]

    def _take(self, read: TableRead) -> _TableResult:
        """Return the read's chunks. Rows are committed here, and files are returned for the caller to commit."""
        try:
            if isinstance(read, WrittenFiles):
                return self._take_files(read)
            if isinstance(read, ToCompare):
                return _TableResult(read, self._append_differences(read))
            with self._locked(read.copy):
                return _TableResult(read, self._append_rows(read))
        except TableError as error:
            if not (names := lacking_room(error)):
                raise
            return _TableResult(read, widened=read.copy.with_texts(names))

    def _checked(self, history: History, result: _TableResult) -> _TableResult:
        """Return the result. If it ends its copy, first check once more that no chunk has landed twice."""
        if result.chunks and result.chunks[-1].chunk.end is None:
            committed_metadata(self.context.lake, result.read.copy, history, result.chunks[-1].rows)
        return result

    @contextmanager
    def _locked(self, copy: Copy) -> Iterator[None]:
        """Hold the lock of the table that takes the copy's chunks, which must still be the one that was made for it."""
        with self.context.control.locks.table(copy.chunk_table):
            require_owner(self.context.lake.table(copy.chunk_table), copy.chunk_owner)
            yield

    def _follow_up(self, commit: _TableResult) -> Copy | None:
        """Add the text columns that a table lacked and return its copy, or raise the error of one of its tasks."""
        if commit.widened:
            self.recovery.add_missing_text_columns(commit.widened)
        elif isinstance(commit.read, WrittenFiles) and (failure := commit.read.task_failure):
            with self.faults.reading(commit.read.copy):
                raise failure.error()
        return commit.widened

    def _take_files(self, read: WrittenFiles) -> _TableResult:
        failpoint("snapshot.written", table=read.copy.route)
        if halt := next((outcome.halt for outcome in read.outcomes if outcome.halt), None):
            raise (TableError if halt.kind == "stop" else OutdatedError)(halt.reason)
        # Only the chunks before the first failure count, so that the copy always resumes at one key.
        succeeded = list(takewhile(lambda outcome: outcome.copied, read.outcomes))
        files = [file for outcome in succeeded for file in outcome.files]
        return _TableResult(read, self._accept(read.copy, succeeded), files)

    def _append_files(self, results: Sequence[_TableResult]) -> None:
        """Commit the files that the tasks wrote. The chunks have been read, so the metadata is exact."""
        if not results:
            return
        first, files = results[0].read, [file for result in results for file in result.files]
        assert isinstance(first, WrittenFiles)
        landing = [(result.read.copy, result.chunks) for result in results]
        metadata = CommitMetadata.of(landing, planned=False, token=self.fence.token.name)
        with self._locked(first.copy):
            self._append([copy for copy, _ in landing], metadata, partial(first.writes.append, files))

    def _append_rows(self, read: LazyRows) -> list[CopiedChunk]:
        """Have Spark's writer consume the DataFrame. That runs the read, so the watermarks come afterwards."""
        copy, session = read.copy, self.sessions[read.copy.table.source]
        began, before = session.now(), session.low_watermark(read.wave.tasks[0].captured_to)
        self.log_fingerprints.reach(copy.table.source)  # not `before`, which may lie before earlier chunks
        planned = [CopiedChunk(task.chunk, 0, before, before, before, began) for task in read.wave.tasks]
        metadata = CommitMetadata.of([(copy, planned)], planned=True, token=self.fence.token.name)

        def append(text: str) -> None:
            with self.faults.reading(copy), table_errors():
                self.context.lake.table(copy.chunk_table).append(read.rows, text)

        self._append([copy], metadata, append)
        if outcomes := read.wave.observed(read.observation):
            return self._accept(copy, outcomes)
        return self.recovery.chunks_of(copy, metadata.for_copy(copy))

    def _append_differences(self, read: ToCompare) -> list[CopiedChunk]:
        """Read the chunks, compare them with the target, and commit what differs. The metadata is exact."""
        from lakeflow_cdc.snapshot.read.comparing import compared

        copy, lake = read.copy, self.context.lake
        with self.faults.reading(copy), table_errors():
            rows, outcomes = read.wave.kept_rows(lake.session())
        chunks = self._accept(copy, outcomes)
        staged = compared(rows, [copied.chunk for copied in chunks], copy, lake.table(copy.route.target))
        metadata = CommitMetadata.of([(copy, chunks)], planned=False, token=self.fence.token.name)
        with self._locked(copy):
            self._append([copy], metadata, partial(lake.table(copy.chunk_table).append, staged))
        return chunks

    def _accept(self, copy: Copy, outcomes: Sequence[ChunkOutcome]) -> list[CopiedChunk]:
        """Return the chunks that were read, after warning of their zero dates and recording how far they reach."""
        for outcome in outcomes:
            warn_of_zero_dates(copy.table, outcome.zero_dates)
        if chunks := [outcome.copied for outcome in outcomes if outcome.copied]:
            self.log_fingerprints.reach(copy.table.source, max(copied.high for copied in chunks))
        return chunks

    def _append(self, copies: Sequence[Copy], metadata: CommitMetadata, append: Callable[[str], None]) -> None:
        """Call `append` with the metadata, inside the fence. An error does not count if the commit took effect."""
        require_current(self.context.config)
        first, lake = copies[0], self.context.lake
        try:
            with self.fence.writing(first.chunk_table):
                _failpoint_for_each("snapshot.commit", copies)
                append(metadata.to_json())
                _failpoint_for_each("snapshot.committed", copies)
        except LakeflowError:
            raise
        except Exception as error:
            if metadata.for_copy(first) not in committed_metadata(lake, first, history_in(lake)):
                raise
            log.warning("%s: a commit gave an error but took effect: %s", first.table, type(error).__name__)


def _by_commit(reads: Iterable[TableRead]) -> Iterable[list[TableRead]]:
    """Group the reads by the commit that takes their rows. The files of shards with one staging table share one."""
    groups: dict[object, list[TableRead]] = {}
    for read in reads:
        groups.setdefault(read.copy.chunk_table if isinstance(read, WrittenFiles) else read.copy.id, []).append(read)
    return groups.values()


def _failpoint_for_each(point: str, copies: Iterable[Copy]) -> None:
    for copy in copies:
        failpoint(point, table=copy.route)
