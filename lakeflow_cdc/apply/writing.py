"""Does a step's work in the lake. All of it is safe to repeat."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from threading import Event

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from lakeflow_cdc.apply.changes import StepChanges
from lakeflow_cdc.apply.plan import Merge, Step, Swap
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control import Control
from lakeflow_cdc.lake.claims import require_fit, require_own
from lakeflow_cdc.lake.protocol import Lake, LakeTable
from lakeflow_cdc.lake.reshaping import Reshaping
from lakeflow_cdc.model.alterations import Alteration, Origin
from lakeflow_cdc.model.chunks import Copy
from lakeflow_cdc.model.errors import LakeflowError, OutdatedError, TableError
from lakeflow_cdc.model.spark_errors import gist, table_errors
from lakeflow_cdc.model.state import Halt, written_to
from lakeflow_cdc.rules.matching import layout_of
from lakeflow_cdc.sources.protocol import Source
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.topic.client import Topic

# A compaction got in first, or the commit's outcome is unknown. A MERGE may be run twice.
_WORTH_REPEATING = re.compile(
    r"DELTA_CONCURRENT_|DELTA_METADATA_CHANGED|iceberg\.exceptions\.(Validation|Commit\w+)Exception"
)
# Someone has changed or damaged the table in the lake. Any other error may pass, so it ends the job instead.
_OF_THE_TABLE = re.compile(
    r"UNRESOLVED_COLUMN|DELTA_MERGE_UNRESOLVED_EXPRESSION|DELTA_VIOLATE_CONSTRAINT|DELTA_CANNOT_MODIFY_APPEND_ONLY"
    r"|FAILED_READ_FILE\.FILE_NOT_EXIST|iceberg\.exceptions\.NotFoundException"
    r"|DELTA_VERSION_NOT_FOUND|Cannot time travel Delta table|Cannot find snapshot with ID"
)
# The format refuses the statement itself, so repeating it cannot help.
_REFUSED = re.compile(r"AnalysisException|UnsupportedOperationException|IllegalArgumentException|ParseException")


class JobEndingError(LakeflowError):
    """A step was left undone, and the next apply takes it."""


@dataclass(frozen=True)
class Writer:
    config: PipelineConfig
    lake: Lake
    control: Control
    sources: Mapping[str, Source]
    topics: Mapping[str, Topic]
    stop: Event

    def table_of(self, step: Step) -> LakeTable:
        return self.lake.table(written_to(step.copy, step.before))

    def write(self, step: Step) -> Halt | None:
        retrying = Retrying(
            retry=retry_if_exception(lambda error: bool(_WORTH_REPEATING.search(str(error)))),
            stop=stop_after_attempt(5),
            wait=wait_exponential(),
            before_sleep=lambda _: log.info("%s: a commit lost a race or had no answer; trying again", step.copy.table),
            sleep=self._pause,
            reraise=True,
        )
        try:
            retrying(self._write, step)
        except TableError as error:
            return Halt.of(error)
        except Exception as error:
            swapped = isinstance(step.work, Swap) and self.lake.table(step.copy.table.name).owner() == step.copy.id
            if _OF_THE_TABLE.search(str(error)) or not (swapped or self.table_of(step).exists()):
                return Halt("recopy", f"Its table in the lake has been changed or damaged: {gist(str(error))}")
            if step.merge or not _REFUSED.search(f"{type(error).__name__} {error}"):
                raise
            if isinstance(step.work, Swap):
                return Halt("stop", f"Its new copy cannot replace it: {gist(str(error))} Mend that, and run `resume`.")
            return Halt("recopy", f"Its table in the lake cannot be altered: {gist(str(error))}")
        return None

    def _pause(self, seconds: float) -> None:
        # A lost lease sets `stop`. The commit that got in first may then be a newer apply's, which must stand.
        if self.stop.wait(seconds):
            raise JobEndingError

    def _write(self, step: Step) -> None:
        copy, table, started = step.copy, self.table_of(step), time.monotonic()
        with self.control.locks.table(copy.table), table_errors():
            self._pause(0)
            if isinstance(step.work, Swap):
                self._swap(copy, table)
                return
            require_own(table, copy.id)
            if isinstance(step.work, Merge):
                source = copy.table.source
                changes = StepChanges(
                    self.lake.session(), self.topics[source], self.sources[source], self.control, step, step.work
                )
                table.merge(changes.for_merge(table, step.before.merging_from), copy.schema, step.work.bounds)
            elif step.work:
                self._alter(copy, table, step.work)
        log.debug("%s: applied through %s in %.1f s", copy.table, step.after.position, time.monotonic() - started)

    def _swap(self, copy: Copy, staging: LakeTable) -> None:
        target = self.lake.table(copy.table.name)
        if target.exists():
            require_own(target, *copy.owners)
        if target.owner() != copy.id:
            require_own(staging, copy.id)
        target.replace_with(staging, copy.schema, copy.id, layout_of(self.config.rules, copy.table))
        staging.drop()

    def _alter(self, copy: Copy, table: LakeTable, alteration: Alteration) -> None:
        schema, layout = alteration.schema or copy.schema, layout_of(self.config.rules, copy.table)
        try:
            require_fit(copy.table, schema, layout, self.lake.table(copy.table.name))
        except TableError as error:  # the new copy is refused for as long as the cause lasts
            raise OutdatedError(str(error)) from error
        if alteration.rows is not None and copy.number and (held := table.count()) != alteration.rows:
            raise OutdatedError(f"A shadow table of {alteration.rows:,} rows took its place, and it had {held:,}.")
        if alteration.empties:
            table.empty()
        fresh = tuple(Origin(one.name if one in copy.schema.columns else None) for one in schema.columns)
        reshaping = Reshaping(copy.schema, schema, alteration.origins or fresh)
        if reshaping.changes_columns:
            table.reshape(reshaping, str(alteration.position), layout)
            log.info("%s has followed a change to its columns", copy.table)
