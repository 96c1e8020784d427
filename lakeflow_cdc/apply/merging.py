"""Carries out steps: records what is about to be merged, merges, and records where each table then stands."""

import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from threading import Event

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from lakeflow_cdc.apply.changes import StepChanges, reads_the_lake
from lakeflow_cdc.apply.plan import Merge, Step
from lakeflow_cdc.control import Control
from lakeflow_cdc.lake.claims import require_own
from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.model.errors import LakeflowError, TableError
from lakeflow_cdc.model.spark_errors import gist, table_errors
from lakeflow_cdc.model.state import Applied, is_live, recopy_advice
from lakeflow_cdc.sources.protocol import Source
from lakeflow_cdc.telemetry.logs import log, warn_of_stop
from lakeflow_cdc.topic.client import Topic

_TABLES_AT_A_TIME = 4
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


@dataclass(frozen=True)
class Merger:
    lake: Lake
    control: Control
    sources: Mapping[str, Source]
    topics: Mapping[str, Topic]
    stop: Event

    def take(self, planned: Sequence[Step]) -> None:
        planned = [self._with_intent(step) if step.merge else step for step in planned]
        intents = {step.copy.table: step.before for step in planned if step.merge}
        recorded = self.control.applied.read() | intents
        if intents:
            self.control.applied.write(recorded)
        with ThreadPoolExecutor(_TABLES_AT_A_TIME) as pool:
            attempts = [(step, pool.submit(self._result, step)) for step in planned]
        # One table's error costs the others nothing.
        results = [(step, attempt.result()) for step, attempt in attempts if not attempt.exception()]
        if results:
            self.control.applied.write(recorded | {step.copy.table: result for step, result in results})
        for step, result in results:
            if result.stopped:
                warn_of_stop(step.copy.table, result.stopped)
            elif is_live(step.copy, result) and not is_live(step.copy, step.before):
                log.info("%s is live", step.copy.table)
        for _, attempt in attempts:
            attempt.result()

    def _with_intent(self, step: Step) -> Step:
        target, version = self.lake.table(step.copy.table.name), step.before.merging_from
        if version is None and reads_the_lake(step) and target.owner() == step.copy.id:  # else the MERGE says so
            version = target.version()
        return replace(step, before=replace(step.before, merging_to=step.after.position, merging_from=version))

    def _result(self, step: Step) -> Applied:
        cause = step.after.stopped or (step.merge and self._try_to_merge(step, step.merge))
        if not cause:
            return step.after
        return replace(step.before, stopped=recopy_advice(cause, self.lake.table(step.copy.table.name).place))

    def _try_to_merge(self, step: Step, merge: Merge) -> str | None:
        """Return why the table must stop, if it must."""
        retrying = Retrying(
            retry=retry_if_exception(lambda error: bool(_WORTH_REPEATING.search(str(error)))),
            stop=stop_after_attempt(5),
            wait=wait_exponential(),
            before_sleep=lambda _: log.info("%s: a MERGE lost a race or had no answer; trying again", step.copy.table),
            sleep=self._pause,
            reraise=True,
        )
        try:
            retrying(self._merge, step, merge)
        except TableError as error:
            return str(error)
        except Exception as error:
            if _OF_THE_TABLE.search(str(error)) or not self.lake.table(step.copy.table.name).exists():
                return f"Its table in the lake has been changed or damaged: {gist(str(error))}"
            raise
        return None

    def _pause(self, seconds: float) -> None:
        # A lost lease sets `stop`. The commit that got in first may then be a newer apply's, which must stand.
        if self.stop.wait(seconds):
            raise LakeflowError("A MERGE was not repeated, because the job is ending.")

    def _merge(self, step: Step, merge: Merge) -> None:
        copy, started = step.copy, time.monotonic()
        source, target = copy.table.source, self.lake.table(copy.table.name)
        changes = StepChanges(self.lake.session(), self.topics[source], self.sources[source], self.control, step, merge)
        with self.control.locks.table(copy.table), table_errors():
            require_own(target, copy)
            target.merge(changes.for_merge(target, step.before.merging_from), copy.schema, merge.bounds)
        log.debug("%s: merged through %s in %.1f s", copy.table, step.after.position, time.monotonic() - started)
