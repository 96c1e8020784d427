"""Takes steps: records what is about to be written, has the work done, and records where each route then is."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import inf

from lakeflow_cdc.apply.merge.prepare import reads_the_lake
from lakeflow_cdc.apply.merge.rereading import PostponedError
from lakeflow_cdc.apply.schedule.dispatcher import dispatch
from lakeflow_cdc.apply.schedule.retries import first_suspect, work_of
from lakeflow_cdc.apply.schema.policy import description
from lakeflow_cdc.apply.steps import Removal, Step, Swap
from lakeflow_cdc.apply.write.executor import Executor, JobEndingError, StepOutcome
from lakeflow_cdc.model.error_policy import blame
from lakeflow_cdc.model.errors import TransientError
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.state.applied_routes import Advance
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.failures import Work
from lakeflow_cdc.model.state.progress import Applied, Halt, after_reading_again, applied_to, as_applied, is_live
from lakeflow_cdc.model.state.route_state import RouteState, RouteStates
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log, report_halt, warn_of_stop

_LOST = Halt("recopy", "The control table that says what has been applied was lost.")
_POLL_SECONDS = 0.25
# A step straggles once it has taken this much longer than twice the time in which half of its round ended.
STRAGGLING_SECONDS = 3.0


@dataclass(frozen=True, eq=False)
class Attempt:
    """A group of steps that has been started."""

    steps: Sequence[Step]
    results: Future[list[StepOutcome]]

    @property
    def outcomes(self) -> Iterable[tuple[Step, BaseException | Halt | None]]:
        error = self.results.exception()
        return zip(self.steps, [error] * len(self.steps) if error else self.results.result(), strict=True)


class Scheduler:
    """Starts groups of steps, and records their outcomes. A long step can run on while the other tables go ahead.

    Only the caller's thread writes the records.
    """

    def __init__(
        self,
        executor: Executor,
        on_done: Callable[[list[Step]], None] = lambda _: None,
        take_advances: Callable[[], Mapping[str, Advance]] = dict,
    ) -> None:
        """`on_done` gets the steps that have succeeded. `take_advances` returns the advances of the idle routes.

        The advances are recorded with the next results, so they need no write of their own.
        """
        self._on_done, self._take_advances = on_done, take_advances
        self._executor, self._control = executor, executor.context.control
        self._attempts = self._control.attempts["apply"]
        self.running: list[Attempt] = []
        self.has_stragglers = False  # whether only stragglers kept the last `finish` waiting

    @property
    def busy_routes(self) -> set[Route]:
        return {step.copy.route for attempt in self.running for step in attempt.steps}

    @property
    def busy_tables(self) -> set[TableName]:
        return {step.destination for attempt in self.running for step in attempt.steps if step.work}

    def take(
        self, groups: Sequence[Sequence[Step]], route_states: RouteStates, should_leave: Callable[[], bool]
    ) -> None:
        """Run the groups as one round. If a table is suspected of killing the job, try that table alone instead."""
        if not (suspect := first_suspect(groups, route_states)):
            self.finish(self._start(groups, route_states), should_leave)
        elif self.running:
            self.finish(self.running, _never)
        else:
            with self._attempts.alone():
                self.finish(self._start([[suspect]], route_states), _never)

    def finish(self, attempts: Sequence[Attempt], should_leave: Callable[[], bool]) -> None:
        """Wait for the attempts until `should_leave` is true, and record every running attempt that has ended."""
        self._wait([attempt.results for attempt in attempts if attempt.steps[0].work], should_leave)
        has_ended = {attempt: attempt.results.done() for attempt in self.running}
        ended = [attempt for attempt in self.running if has_ended[attempt]]
        self.running = [attempt for attempt in self.running if not has_ended[attempt]]
        outcomes = [(step, self._result(step, end)) for attempt in ended for step, end in attempt.outcomes]
        results = [(step, result) for step, result in outcomes if isinstance(result, Applied)]
        _failpoint_for_all("apply.record", (step for step, _ in results))
        self._record({step.copy.route: result for step, result in results}, self._take_advances())
        self._attempts.end({step.copy.id: None if isinstance(end, Applied) else end for step, end in outcomes})
        _failpoint_for_all("apply.recorded", (step for step, _ in results))
        self._on_done([step for step, result in results if not (result.halt or result.postponed)])
        route_states = self._control.route_states() if any(result.halt for _, result in results) else {}
        for step, result in results:
            self._follow_up(step, result, route_states.get(step.copy.route))
        for attempt in ended:
            if not isinstance(attempt.results.exception(), JobEndingError):
                attempt.results.result()

    def record_ended(self) -> None:
        """Record the steps that were left running and have ended since. Wait for none."""
        self.finish([], lambda: True)

    def record_advances(self) -> None:
        self._record({}, self._take_advances())

    def halt(self, steps: Sequence[Step]) -> None:
        """Record steps that only halt their routes."""
        self.finish(self._start([steps] if steps else [], {}), _never)

    @contextmanager
    def working_on(self, *copies: Copy) -> Iterator[None]:
        """Wrap the work for a table that comes before its step.

        An error of that table is recorded, and ends the block.
        """
        try:
            yield
        except Exception as error:
            if blame(error) != "table":
                raise
            failures = self._attempts.failures()
            self._attempts.begin(
                {copy.id: failures[copy.id].work if copy.id in failures else Work(str(copy.route)) for copy in copies}
            )
            self._attempts.end(dict.fromkeys((copy.id for copy in copies), error))

    def _wait(self, futures: Sequence[Future[list[StepOutcome]]], should_leave: Callable[[], bool]) -> None:
        started, usual_seconds, self.has_stragglers = time.monotonic(), inf, False
        while left := wait(futures, _POLL_SECONDS).not_done:
            seconds = time.monotonic() - started
            if 2 * len(left) <= len(futures):
                usual_seconds = min(usual_seconds, seconds)
            self.has_stragglers = seconds > 2 * usual_seconds + STRAGGLING_SECONDS
            if should_leave():
                return
        self.has_stragglers = False

    def _start(self, planned: Iterable[Sequence[Step]], route_states: RouteStates) -> list[Attempt]:
        """Record each group's intent, which is where its steps will end, and then start its work."""
        groups, works = list[Sequence[Step]](), dict[str, Work]()
        for steps in planned:
            with self.working_on(*(step.copy for step in steps)):
                table = partial(self._executor.context.lake.table, steps[0].destination)
                group_works = {
                    step.copy.id: work_of(step, route_states[step.copy.route], table) for step in steps if step.work
                }
                groups.append(self._with_intent(steps))
                works |= group_works
        self._record({step.copy.route: step.before for steps in groups for step in steps if _needs_intent(step)}, {})
        # A swap records no intent. But a shared staging table may still hold the old rows of a shard that is live.
        if any(isinstance(steps[0].work, Swap) for steps in groups):
            self._require_control_table()
        _failpoint_for_all("apply.begun", (step for steps in groups for step in steps))
        self._attempts.begin(works)
        working = [steps for steps in groups if steps[0].work]
        started = [Attempt(steps, _ended(steps)) for steps in groups if not steps[0].work]
        started += map(Attempt, working, dispatch(self._executor, working))
        self.running += started
        return started

    def _follow_up(self, step: Step, result: Applied, route_state: RouteState | None) -> None:
        """Do what follows a recorded step: log a TRUNCATE, a halt or that a route is live, or drop a staging table."""
        if step.truncates and not result.halt:
            log.info("%s: %s", step.copy.route, description(step.copy, step.truncates[-1]))
        if isinstance(step.work, Removal):
            if result.halt and result.halt.kind == "unremoved":
                warn_of_stop(step.copy.route, result.halt.reason)
        elif result.halt:
            recopy_obstacle = (
                route_state.recopy_obstacle if route_state and not route_state.is_gone_from_source else None
            )
            report_halt(step.copy.route, result.halt, recopy_obstacle)
        elif isinstance(step.work, Swap):
            self._executor.drop_staging(step.copy)  # not earlier, since a repeated swap reads the staging table
        elif is_live(as_applied(step.copy, result), result) and not is_live(step.copy, step.before):
            log.info("%s is live", step.copy.route)

    def _record(self, changed: Mapping[Route, Applied], advances: Mapping[str, Advance]) -> None:
        """Write the routes' progress to the control table."""
        if changed or advances:
            copy_records = self._control.copies.read()
            self._require_control_table()
            self._control.applied.update(changed, advances, copy_records)

    def _require_control_table(self) -> None:
        """Raise if another apply has taken over. If the control table has been lost, halt every route for a recopy."""
        applied_log = self._control.applied
        applied_log.read()
        self._executor.fence.token.require()
        if applied_log.was_found:
            return
        # Steps that were planned without the control table would repeat changes, which not every target can take.
        copies = (
            copied.copy for copied in self._control.copies.read().values() if copied.copy and copied.copy.finished
        )
        applied_log.write(
            {copy.route: replace(applied_to(copy, None), halt=self._control.stamped(copy, _LOST)) for copy in copies}
        )
        raise TransientError(f"{_LOST.reason} Every table will be copied again.")

    def _with_intent(self, steps: Sequence[Step]) -> Sequence[Step]:
        """Return the steps marked with where they will end and, if they read the lake, with the version to read."""
        first = steps[0]
        for step in (step for step in steps if step.work):
            failpoint("apply.intent", table=step.copy.route, kind=step.kind)
        if not _needs_intent(first):
            return steps
        table, version = self._executor.context.lake.table(first.destination), first.before.merging_from
        # If the table has another owner, the merge itself reports that.
        if version is None and any(map(reads_the_lake, steps)) and table.owner() == first.stored_copy.owner:
            version = table.version()
        return [
            replace(step, before=replace(step.before, merging_to=step.after.position, merging_from=version))
            for step in steps
        ]

    def _result(self, step: Step, outcome: BaseException | Halt | None) -> Applied | BaseException:
        read_to = self._executor.read_to.pop(step.copy.id, None)
        if read_to and not outcome:
            return after_reading_again(step.before, step.after, read_to)
        if isinstance(outcome, PostponedError):
            return replace(step.before, merging_to=outcome.to, postponed=step.before.postponed + 1)
        if isinstance(outcome, Halt):
            return replace(step.before, halt=self._control.stamped(step.copy, outcome))
        return outcome or step.after


def _ended(steps: Sequence[Step]) -> Future[list[StepOutcome]]:
    """Return the outcomes of steps that have no work, as a future that is already done."""
    future = Future[list[StepOutcome]]()
    future.set_result([step.after.halt for step in steps])
    return future


def _needs_intent(step: Step) -> bool:
    return bool(step.work) and not isinstance(step.work, Swap)


def _never() -> bool:
    return False


def _failpoint_for_all(point: str, steps: Iterable[Step]) -> None:
    if working := [step for step in steps if step.work]:
        failpoint(point, tables=[step.copy.route for step in working], kinds=[step.kind for step in working])
