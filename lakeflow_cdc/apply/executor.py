"""Does a step's work in the lake. All of it is safe to repeat."""

import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from threading import Event

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from lakeflow_cdc.apply import removal, waiting
from lakeflow_cdc.apply.edits import Edits
from lakeflow_cdc.apply.merge import arrow
from lakeflow_cdc.apply.merge.arrow import FastMerge
from lakeflow_cdc.apply.merge.choose import Chooser
from lakeflow_cdc.apply.merge.spark import Merger
from lakeflow_cdc.apply.planner import Step, Swap
from lakeflow_cdc.apply.removal import Removal
from lakeflow_cdc.apply.targets import Target
from lakeflow_cdc.apply.topic_reader import Messages
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.config.watch import require_current
from lakeflow_cdc.control import Control
from lakeflow_cdc.control.fence import Fence
from lakeflow_cdc.lake.files.edits import Edit, NeedsSparkError
from lakeflow_cdc.lake.ownership import require_own
from lakeflow_cdc.lake.protocol import Lake, LakeTable, LostRaceError
from lakeflow_cdc.lake.signatures import signatures_of
from lakeflow_cdc.lake.texts import add_text_columns
from lakeflow_cdc.model.alterations import Alteration
from lakeflow_cdc.model.blame import blame, cause_of, is_denial, is_retryable
from lakeflow_cdc.model.chunks import Copy
from lakeflow_cdc.model.errors import JobError, TableError
from lakeflow_cdc.model.spark_errors import table_errors
from lakeflow_cdc.model.state import Halt, written_to
from lakeflow_cdc.model.tables import TableName
from lakeflow_cdc.model.targets import find
from lakeflow_cdc.sources.protocol import Source
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.telemetry.outages import passed_over
from lakeflow_cdc.topic.client import Topic

# A compaction got in first, or the commit's outcome is unknown. A MERGE may be run twice.
_WORTH_REPEATING = re.compile(
    r"DELTA_CONCURRENT_|DELTA_METADATA_CHANGED|iceberg\.exceptions\.(Validation|Commit\w+)Exception"
)
# Someone has changed or damaged the table in the lake, and a new copy mends that.
_OF_THE_TABLE = re.compile(
    r"UNRESOLVED_COLUMN|DELTA_MERGE_UNRESOLVED_EXPRESSION|DELTA_VIOLATE_CONSTRAINT|DELTA_CANNOT_MODIFY_APPEND_ONLY"
    r"|FAILED_READ_FILE\.FILE_NOT_EXIST|iceberg\.exceptions\.NotFoundException"
    r"|DELTA_VERSION_NOT_FOUND|Cannot time travel Delta table|Cannot find snapshot with ID"
)
# The format refuses the statement itself, so repeating it cannot help.
_REFUSED = re.compile(r"AnalysisException|UnsupportedOperationException|IllegalArgumentException|ParseException")


class JobEndingError(JobError):
    """A step was left undone, and the next apply takes it."""


Outcome = Halt | Exception | None


@dataclass(frozen=True)
class Executor:
    config: PipelineConfig
    lake: Lake
    control: Control
    sources: Mapping[str, Source]
    topics: Mapping[str, Topic]
    stop: Event
    fence: Fence
    edits: Edits

    @cached_property
    def chooser(self) -> Chooser:
        return Chooser(self.config, self.sources)

    def messages(self, groups: Sequence[Sequence[Step]] = ()) -> Messages:
        """If those need more than one read, they share it."""
        wanted = [
            (step.copy.table.source, values)
            for steps in groups
            for step in steps
            if step.merge
            for values in (step.merge.rows, *step.merge.actions.values())
        ]
        return Messages(self.lake.session, self.topics, wanted if len(wanted) > 1 else ())

    def write(self, steps: Sequence[Step], messages: Messages, error: BaseException | None = None) -> list[Outcome]:
        """Steps of one kind into one table. If they fail together, each is tried alone, so that one stops no other.

        `error` ended their attempt in the shared job. An error that is the table's is returned. Any other is raised.
        """
        outcome = self._attempt(steps, messages, error)
        if outcome and len(steps) > 1:
            return [self._attempt([step], messages, None) for step in steps]
        return [outcome] * len(steps)

    def prepare(self, steps: Sequence[Step]) -> FastMerge | None:
        """For the shared job, with the table's lock. None if the table must first get a text column."""
        self.require_going()
        table = self.lake.table(steps[0].place)
        require_own(table, steps[0].held.owner)
        if any(step.copy.schema.texts for step in steps):
            columns = table.columns()
            if not all(find(columns, column.name) for step in steps for column in step.held.masked.columns):
                return None
        _reach("apply.write", steps)
        return self.chooser.fast_merge(steps, table)

    def commit(self, steps: Sequence[Step], merge: FastMerge, edit: Edit) -> None:
        """What the shared job has written."""
        if not edit.is_empty:
            self.edits.count(steps)
            merge.direct.commit(edit)
        _reach("apply.written", steps)
        log.debug("%s: applied through %s in the shared job", merge.table, steps[0].after.position)

    def require_going(self) -> None:
        self._pause(0)

    def drop_staging(self, copy: Copy) -> None:
        if copy.staging:
            self.chooser.forget(copy.staging)
            with passed_over(f"Dropping the staging table of {copy.route}"), self.control.locks.table(copy.staging):
                failpoint("apply.drop_staging", table=copy.route)
                self.lake.table(copy.staging).drop()

    def _attempt(self, steps: Sequence[Step], messages: Messages, first_error: BaseException | None) -> Outcome:
        step, declined = steps[0], str(first_error) if isinstance(first_error, NeedsSparkError) else None
        errors = [first_error] if first_error and declined is None else []

        def write() -> None:
            with table_errors():
                if errors:
                    raise errors.pop()
            self._write(steps, messages, declined)

        retrying = Retrying(
            retry=retry_if_exception(
                lambda error: isinstance(error, LostRaceError) or bool(_WORTH_REPEATING.search(str(error)))
            ),
            stop=stop_after_attempt(5),
            wait=wait_exponential(),
            before_sleep=lambda _: log.info("%s: a commit lost a race or had no answer; trying again", step.place),
            sleep=self._pause,
            reraise=True,
        )
        try:
            retrying(write)
        except TableError as error:
            return removal.failure(str(error)) if isinstance(step.work, Removal) else Halt.of(error)
        except Exception as error:
            if blame(error) != "table":
                raise
            return error if is_retryable(error) else self._halt_for(steps, error) or error
        return None

    def _halt_for(self, steps: Sequence[Step], error: Exception) -> Halt | None:
        """None if the same step may yet succeed."""
        step, cause = steps[0], cause_of(error)
        is_damaged, is_refused = _OF_THE_TABLE.search(str(error)), _REFUSED.search(f"{type(error).__name__} {error}")
        if is_denial(cause):
            return None
        if isinstance(step.work, Removal):
            return removal.failure(cause) if is_damaged or is_refused else None
        if is_damaged or any(self._is_gone(written_to(one.copy, one.before)) for one in steps):
            return Halt("recopy", f"Its table in the lake has been changed or damaged: {cause}")
        if step.merge or not is_refused:
            return None
        if isinstance(step.work, Swap):
            return Halt("stop", f"Its new copy cannot replace it: {cause} Mend that, and run `resume`.")
        return Halt("recopy", f"Its table in the lake cannot be altered: {cause}")

    def _is_gone(self, table: TableName) -> bool:
        with suppress(Exception):  # the step's own error is the one to tell
            return not self.lake.table(table).exists()
        return False

    def _pause(self, seconds: float) -> None:
        # A lost lease sets `stop`. The commit that got in first may then be a newer apply's, which must stand.
        if self.stop.wait(seconds):
            raise JobEndingError

    def _write(self, steps: Sequence[Step], messages: Messages, declined: str | None) -> None:
        step, started = steps[0], time.monotonic()
        sign = signatures_of(self.config, self.lake).sign
        with self.control.locks.table(step.place):
            self.require_going()
            require_current(self.config)
            self.edits.count(steps)
            with self.fence.writing(step.place, sign), table_errors():
                _reach("apply.write", steps)
                self._do(steps, self.lake.table(step.place), messages, declined)
                _reach("apply.written", steps)
        if (seconds := time.monotonic() - started) > waiting.SLOW_SECONDS and step.merge:
            self.chooser.keep_apart(step.place)
        log.debug("%s: applied through %s in %.1f s", step.place, step.after.position, seconds)

    def _do(self, steps: Sequence[Step], table: LakeTable, messages: Messages, declined: str | None) -> None:
        work = steps[0].work
        if isinstance(work, Removal):
            removal.remove_rows(table, steps)
        elif isinstance(work, Swap):
            self._swap(steps)
        else:
            require_own(table, steps[0].held.owner)
            if isinstance(work, Alteration):
                Target(self.config, self.lake, self.control, steps).alter(work)
            else:
                self._merge(steps, table, messages, declined)

    def _merge(self, steps: Sequence[Step], table: LakeTable, messages: Messages, declined: str | None) -> None:
        """`declined` is why the fast path has already turned them down."""
        for landed in {step.held.masked for step in steps if step.copy.schema.texts}:
            add_text_columns(table, landed)
        try:
            if reason := declined or self._merge_fast(steps, table, messages):
                self.chooser.went_to_spark(steps, reason)
                Merger(self.config, self.lake.session(), self.control, self.sources, messages, table).merge(steps)
        except LostRaceError:
            self.fence.token.require()  # if it lost to a successor, it has written nothing
            raise

    def _merge_fast(self, steps: Sequence[Step], table: LakeTable, messages: Messages) -> str | None:
        """In a job of their own. Returns the reason if they need Spark's MERGE, and the table is then as it was."""
        try:
            merge = self.chooser.fast_merge(steps, table)
            self.fence.token.require()  # only now: the commit goes on top of a version that no successor has made
            if merge.tasks > 1:
                edit = arrow.merge_in_parts(merge, messages)
            else:
                [report] = arrow.merge_together([merge], messages)
                self.chooser.took(merge.table, report.seconds)
                edit = report.result()
            if not edit.is_empty:
                merge.direct.commit(edit)
        except NeedsSparkError as error:
            return str(error)
        self.chooser.went_fast(merge.table)
        return None

    def _swap(self, steps: Sequence[Step]) -> None:
        """A staging table's history goes with it, so this is the last chance to find a late write there."""
        staged = [step.copy.filled for step in steps]
        self.fence.require_no_late_write(staged)
        Target(self.config, self.lake, self.control, steps).swap()
        self.fence.require_no_late_write(staged)


def _reach(point: str, steps: Sequence[Step]) -> None:
    for step in steps:
        failpoint(point, table=step.copy.route, kind=step.kind)
