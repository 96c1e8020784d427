"""Takes steps: records what is about to be merged, has the work done, and records where each table then stands."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

from lakeflow_cdc.apply.changes import reads_the_lake
from lakeflow_cdc.apply.plan import Step
from lakeflow_cdc.apply.writing import JobEndingError, Writer
from lakeflow_cdc.model.state import Applied, as_applied, is_live
from lakeflow_cdc.model.tables import SourceTable
from lakeflow_cdc.telemetry.logs import log, report_halt

_TABLES_AT_A_TIME = 4


class Stepper:
    """A long step can be left running while the other tables go on. Only the caller's thread writes the records."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._control = writer, writer.control
        self.running: dict[SourceTable, tuple[Step, Future[Applied]]] = {}

    def start(self, planned: Sequence[Step]) -> None:
        planned = [self._with_intent(step) if step.merge else step for step in planned]
        self._record({step.copy.table: step.before for step in planned if step.merge})
        pool = ThreadPoolExecutor(_TABLES_AT_A_TIME)
        for step in sorted(planned, key=lambda step: (bool(step.work), not step.merge)):  # the quick ones first
            self.running[step.copy.table] = step, pool.submit(self._result, step)
        pool.shutdown(wait=False)

    def finish(self, tables: Sequence[SourceTable], leave: Callable[[], bool]) -> None:
        """Wait for those tables' steps until `leave` says otherwise, and record every step that has ended."""
        attempts = [self.running[table][1] for table in tables]
        while wait(attempts, timeout=1).not_done and not leave():
            pass
        ended = [self.running.pop(table) for table, (_, attempt) in list(self.running.items()) if attempt.done()]
        # One table's error costs the others nothing.
        results = [(step, attempt.result()) for step, attempt in ended if not attempt.exception()]
        self._record({step.copy.table: result for step, result in results})
        for step, result in results:
            if result.halt:
                report_halt(step.copy.table, result.halt)
            elif is_live(as_applied(step.copy, result), result) and not is_live(step.copy, step.before):
                log.info("%s is live", step.copy.table)
        for _, attempt in ended:
            if not isinstance(attempt.exception(), JobEndingError):
                attempt.result()

    def _record(self, changed: dict[SourceTable, Applied]) -> None:
        if changed:
            known, recorded = self._control.copies.read(), self._control.applied.read() | changed
            self._control.applied.write({table: one for table, one in recorded.items() if table in known})

    def _with_intent(self, step: Step) -> Step:
        table, version = self._writer.table_of(step), step.before.merging_from
        if version is None and reads_the_lake(step) and table.owner() == step.copy.id:  # else the MERGE says so
            version = table.version()
        return replace(step, before=replace(step.before, merging_to=step.after.position, merging_from=version))

    def _result(self, step: Step) -> Applied:
        halt = step.after.halt or (self._writer.write(step) if step.work else None)
        return replace(step.before, halt=self._control.stamped(step.copy, halt)) if halt else step.after
