"""A job's open attempts, and each table's failures. If the file is lost, the counts merely start over."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from threading import Lock

from pydantic import TypeAdapter, ValidationError

from lakeflow_cdc.control.locking.locks import Locks
from lakeflow_cdc.control.tables.requests import RequestLog
from lakeflow_cdc.model.error_policy import blame, cause_of, has_lost_spark, is_retryable
from lakeflow_cdc.model.state.failures import Failures, Work
from lakeflow_cdc.model.stored import stored
from lakeflow_cdc.telemetry.logs import log, warn_of_stop


@stored("open failures")
@dataclass(frozen=True)
class AttemptRecord:
    """The content of a job's file of attempts."""

    open: dict[str, Work] = field(default_factory=dict)
    failures: dict[str, Failures] = field(default_factory=dict)


_RECORD = TypeAdapter(AttemptRecord)


class Attempts:
    """Records each attempt before it begins, so that work which kills the job is counted too.

    Each piece of work has a key. A table's key is the id of its copy. Only the holder of the job's lock may write.
    """

    def __init__(self, job: str, locks: Locks, requests: RequestLog) -> None:
        self._folder, self._name = locks.state / "attempts", f"{job}.json"
        self._locks, self._requests = locks, requests
        self._has_run, self._lock = False, Lock()
        self._parsed = b"", AttemptRecord()  # the file's last content, which no caller changes

    def failures(self) -> dict[str, Failures]:
        return self._read().failures

    @contextmanager
    def running(self, keys: Callable[[], Collection[str]]) -> Iterator[None]:
        """Surround the job's work. An attempt that an earlier job left open counts as a death.

        `keys` returns the keys that are still in use.
        """
        if not self._has_run:
            self._count_deaths(keys)
            self._has_run = True
        self._close_all()  # an outage may have kept the last run from closing them
        try:
            yield
        except Exception as error:
            if is_retryable(error):
                self._close_all()
            raise
        self._close_all()

    def alone(self) -> AbstractContextManager[object]:
        """Return the lock that lets only one suspect run at a time, across all jobs. Take the lock before `begin`.

        A suspect is a piece of work that may have been killing its job.
        """
        return self._locks.named("alone")

    def begin(self, works: Mapping[str, Work]) -> None:
        if works:
            with self._editing() as record:
                record.open.update(works)

    def withdraw(self, keys: Collection[str]) -> None:
        """End attempts whose work was put off. They count as neither a success nor a failure."""
        if keys:
            with self._editing() as record:
                for key in keys:
                    record.open.pop(key, None)

    def end(self, outcomes: Mapping[str, BaseException | None]) -> None:
        """Record each attempt's error, or None for a success. Only a table's own errors count, and none is raised."""
        if not outcomes:
            return
        now = datetime.now(UTC)
        with self._editing() as record:
            earlier = dict(record.failures)
            for key, error in outcomes.items():
                if error and has_lost_spark(error):
                    continue  # the attempt stays open, and so counts as a death
                work = record.open.pop(key, None)
                if not error:
                    record.failures.pop(key, None)
                elif work and blame(error) == "table":
                    failures = self._failures_of(record, key, work, now)
                    record.failures[key] = failures.after_error(cause_of(error), is_retryable(error), now)
                    log.debug("%s failed:", work.name, exc_info=error)
            # When one stopped table recovers, the cause is often gone for the others too.
            if any(failures.is_stopped and key not in record.failures for key, failures in earlier.items()):
                for key, failures in record.failures.items():
                    if key not in outcomes and not failures.is_suspect:
                        record.failures[key] = replace(failures, retry_at=now)
        _report(earlier, record.failures)

    def attempt(self, key: str, name: str, work: Callable[[], object]) -> Failures | None:
        """Attempt the work if it is due, and return its failures, or None if it succeeded.

        An error that is not the table's own is raised.
        """
        if (failures := self.failures().get(key)) and not failures.is_due(datetime.now(UTC)):
            return failures
        with self.alone() if failures and failures.is_suspect else nullcontext():
            self.begin({key: Work(name, is_resumable=False)})
            try:
                work()
            except Exception as error:
                self.end({key: error})
                if blame(error) != "table":
                    raise
                return self.failures().get(key)
            self.end({key: None})
        return None

    def _count_deaths(self, keys: Callable[[], Collection[str]]) -> None:
        """Count each attempt that the previous job left open as a death, and forget the keys that are out of use."""
        now = datetime.now(UTC)
        with self._editing() as record:
            earlier = dict(record.failures)
            for key, work in record.open.items():
                record.failures[key] = self._failures_of(record, key, work, now).after_death(now)
            record.open.clear()
            in_use = keys() if record.failures else ()
            for key, failures in list(record.failures.items()):
                record.failures[key] = failures.at_start(now)
                if key not in in_use:
                    del record.failures[key]
        _report({key: earlier[key] for key in earlier.keys() & record.failures.keys()}, record.failures)

    def _failures_of(self, record: AttemptRecord, key: str, work: Work, now: datetime) -> Failures:
        if failures := record.failures.get(key):
            return replace(failures, work=work)
        return Failures(work, now, self._requests.read().resumes.get(key, 0))

    def _close_all(self) -> None:
        with self._editing() as record:
            record.open.clear()

    def _read(self) -> AttemptRecord:
        """Read the record, leaving out the failures that a later `resume` has cleared."""
        record = AttemptRecord()
        with suppress(FileNotFoundError, ValidationError), self._folder.open_file(self._name) as file:
            if (content := file.read()) != (parsed := self._parsed)[0]:
                self._parsed = parsed = content, _RECORD.validate_json(content)
            record = parsed[1]
        resumes = self._requests.read().resumes if record.failures else {}
        return replace(
            record,
            failures={
                key: failures for key, failures in record.failures.items() if failures.resumes >= resumes.get(key, 0)
            },
        )

    @contextmanager
    def _editing(self) -> Iterator[AttemptRecord]:
        """Yield the record, and save the block's changes to it.

        The file is read each time, because under Spark Connect a batch runs in a different process from its job.
        """
        with self._lock:
            before = self._read()
            yield (record := AttemptRecord(dict(before.open), dict(before.failures)))
            if record != before:
                self._folder.make()
                self._folder.replace_file(self._name, _RECORD.dump_json(record))


def _report(earlier: Mapping[str, Failures], later: Mapping[str, Failures]) -> None:
    """Log the work that has begun to fail, has stopped, or has recovered."""
    for key, failures in later.items():
        before = earlier.get(key)
        if failures.is_stopped and not (before and before.is_stopped and before.is_fatal == failures.is_fatal):
            warn_of_stop(failures.work.name, failures.reason)
        elif failures.errors == 1 and not (before and before.errors):
            log.info("%s: %s", failures.work.name, failures.reason)
    for key in earlier.keys() - later.keys():
        if earlier[key].is_stopped:
            log.info("%s goes on", earlier[key].work.name)
