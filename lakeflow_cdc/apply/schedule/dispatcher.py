"""Runs the steps of one round. The steps that take the fast path share one Spark job, and commit in parallel.

A step that does not fit in that job, or that fails there, runs apart: the executor does it with Spark jobs of its own.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Thread

from lakeflow_cdc.apply.merge import arrow, placement
from lakeflow_cdc.apply.merge.slow_tables import wait_for_most
from lakeflow_cdc.apply.steps import Step
from lakeflow_cdc.apply.write.executor import Executor, StepOutcome
from lakeflow_cdc.config.watch import require_current
from lakeflow_cdc.control.locking.range_lock import RangeLock
from lakeflow_cdc.lake.files.edits import Edit
from lakeflow_cdc.lake.protocol import LostRaceError
from lakeflow_cdc.model.error_policy import blame
from lakeflow_cdc.telemetry.failpoints import failpoint

_THREADS = 16  # The threads read versions or commit, and mostly wait if the lake is far away.
# One step runs apart for every four of Spark's slots, within these limits.
_MIN_APART, _MAX_APART, _SLOTS_PER_STEP = 4, 16, 4
_SETTLE_SECONDS = 1.0  # A commit's outcome waits at most this long for the other commits.


@dataclass(eq=False)
class _StepGroup:
    """Steps of one kind on one table, which make one commit."""

    steps: Sequence[Step]
    outcomes: Future[list[StepOutcome]] = field(default_factory=Future)
    lock: RangeLock | None = None
    error: BaseException | None = None  # of its attempt in the shared job
    is_apart: bool = False
    may_have_written: bool = False

    def unlock(self, *_: object) -> None:
        if self.lock:
            self.lock.release()


def dispatch(executor: Executor, groups: Sequence[Sequence[Step]]) -> list[Future[list[StepOutcome]]]:
    """Start the round and return at once. A group's future has an error only if that error is not its table's."""
    started = [_StepGroup(steps) for steps in groups]
    if started:
        Thread(target=_Round(executor).run, args=(started,)).start()
    return [group.outcomes for group in started]


class _Round:
    """One round's shared job. It holds each table's lock from the reading of its version until its commit."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._history = executor, executor.history
        self._fenced: Exception | None = None  # Once this is set, no further commit may begin.

    def run(self, groups: Sequence[_StepGroup]) -> None:
        try:
            is_shared = {group: self._history.may_share(group.steps) for group in groups}
            self._start_apart([group for group in groups if not is_shared[group]])
            if merges := self._prepare([group for group in groups if is_shared[group]]):
                # The versions have been read first, so no commit can go on top of one that a successor has made.
                self._require_permission()
                if edits := self._merge(merges):
                    self._commit(merges, edits)
        except BaseException as error:
            for group in groups:
                if not group.is_apart and not group.outcomes.done():
                    group.unlock()
                    group.outcomes.set_exception(error)

    def _require_permission(self) -> None:
        """Raise if the pipeline file now hides more, or if another apply has taken over."""
        require_current(self._executor.context.config)
        self._executor.fence.token.require()

    def _prepare(self, groups: Sequence[_StepGroup]) -> dict[_StepGroup, arrow.FastMerge]:
        """Lock the tables and return the merges that stay in the shared job. The other groups are started apart."""
        pool = ThreadPoolExecutor(_THREADS)
        preparations = {group: pool.submit(self._lock_and_prepare, group) for group in groups}
        pool.shutdown(wait=False)
        wait_for_most(preparations.values(), _THREADS)
        merges = {}
        for group, preparation in preparations.items():
            if preparation.done() and not group.error and (merge := preparation.result()):
                merges[group] = merge
        listed = list(merges)
        for index in placement.outliers([merge.load for merge in merges.values()]):
            del merges[listed[index]]
        apart = [group for group in groups if group not in merges]
        for group in apart:
            preparations[group].add_done_callback(group.unlock)  # A slow preparation keeps the lock until it ends.
        self._start_apart(apart)
        return merges

    def _lock_and_prepare(self, group: _StepGroup) -> arrow.FastMerge | None:
        """Lock the group's table, and return its merge if the lock was free and the merge fits in one task."""
        try:
            group.lock = self._executor.context.control.locks.table(group.steps[0].destination)
            merge = self._executor.prepare(group.steps) if group.lock.acquire(blocking=False) else None
            return merge if merge and merge.tasks == 1 else None
        except BaseException as error:
            group.error = error
            return None

    def _merge(self, merges: dict[_StepGroup, arrow.FastMerge]) -> dict[_StepGroup, Edit]:
        """Return each group's file changes from the shared job. The groups that have none are started apart."""
        edits = self._edits(merges)
        failed = [group for group in merges if group not in edits]
        for group in failed:
            group.unlock()
        self._start_apart(failed)
        return edits

    def _edits(self, merges: dict[_StepGroup, arrow.FastMerge]) -> dict[_StepGroup, Edit]:
        """Run the shared job. If one table kills it, as by running out of memory, halving finds that table."""
        self._executor.require_not_ending()
        try:
            reports = arrow.merge_together(list(merges.values()), self._executor.messages())
        except Exception as error:
            if blame(error) != "table":
                raise
            listed = list(merges.items())
            if half := len(listed) // 2:
                return self._edits(dict(listed[:half])) | self._edits(dict(listed[half:]))
            [(group, merge)] = listed
            group.error = error
            self._history.keep_apart(merge.table)
            return {}
        edits = {}
        for (group, merge), report in zip(merges.items(), reports, strict=True):
            self._history.took(merge.table, report.seconds)
            try:
                if not report.is_given_up:
                    edits[group] = merge.direct.completed(report.result())
            except Exception as error:
                group.error = error
        return edits

    def _commit(self, merges: dict[_StepGroup, arrow.FastMerge], edits: dict[_StepGroup, Edit]) -> None:
        steps = [step for group in edits for step in group.steps]
        failpoint("apply.merged", tables=[step.copy.route for step in steps], kinds=[step.kind for step in steps])
        self._require_permission()
        with ThreadPoolExecutor(_THREADS) as pool:
            commits = {pool.submit(self._commit_group, group, merges[group], edits[group]): group for group in edits}
            while commits:
                self._settle([commits.pop(commit) for commit in wait(commits, _SETTLE_SECONDS).done])

    def _commit_group(self, group: _StepGroup, merge: arrow.FastMerge, edit: Edit) -> None:
        try:
            if not self._fenced:
                self._executor.context.control.locks.require_leases()
                group.may_have_written = not edit.is_empty
                self._executor.commit(group.steps, merge, edit)
        except BaseException as error:
            group.error = error
            group.may_have_written &= not isinstance(error, LostRaceError)

    def _settle(self, groups: Sequence[_StepGroup]) -> None:
        """Give these groups their outcomes, after one check that none of their commits was late."""
        written = [group.steps[0].destination for group in groups if group.may_have_written]
        try:
            self._executor.fence.require_unreplaced(written)
        except Exception as error:
            self._fenced = error
        for group in groups:
            group.unlock()  # A job that is ending waits for the lock, so it cannot hand over before that check.
            if self._fenced:
                group.outcomes.set_exception(self._fenced)
            elif not group.error:
                group.outcomes.set_result([None] * len(group.steps))
        self._start_apart([group for group in groups if not group.outcomes.done()])

    def _start_apart(self, groups: Sequence[_StepGroup]) -> None:
        """Start each group with Spark jobs of its own. They share one read of Kafka, which the last to end frees."""
        if not groups:
            return
        messages, threads = self._executor.messages([group.steps for group in groups]), _MIN_APART
        if len(groups) > threads:
            threads = min(max(messages.slots // _SLOTS_PER_STEP, threads), _MAX_APART)
        pool = ThreadPoolExecutor(threads)
        unfinished = set(groups)

        def write(group: _StepGroup) -> None:
            outcomes: list[StepOutcome] | BaseException
            try:
                outcomes = self._executor.write(group.steps, messages, group.error)
            except BaseException as error:
                outcomes = error
            unfinished.discard(group)
            with suppress(BaseException):  # The outcome must be given, and a lost Spark has nothing to free.
                if not unfinished:
                    messages.close()
            if isinstance(outcomes, BaseException):
                group.outcomes.set_exception(outcomes)
            else:
                group.outcomes.set_result(outcomes)

        for group in groups:
            pool.submit(write, group)
            group.is_apart = True
        pool.shutdown(wait=False)
