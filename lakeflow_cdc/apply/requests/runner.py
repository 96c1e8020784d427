"""Carries out the requests that wait in the state, and stores their answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from threading import Event

from lakeflow_cdc.apply.requests.protocol import Access, Holds, RequestKinds
from lakeflow_cdc.context import Context
from lakeflow_cdc.control.locking.fence import Fence
from lakeflow_cdc.control.open_requests import Answer, StoredRequest, json_form
from lakeflow_cdc.model.error_policy import cause_of, has_lost_spark, remedy_for
from lakeflow_cdc.model.errors import JobError, LakeflowError, SourceError
from lakeflow_cdc.model.spark_errors import table_errors
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.topic.client import Topic

MAX_CRASHES = 3  # A request that kills apply must not do so forever.


@dataclass(frozen=True)
class RequestRunner:
    """The caller must be the pipeline's apply, with this fence."""

    context: Context
    sources: Mapping[str, ChangeSource]
    topics: Mapping[str, Topic]
    fence: Fence
    stop: Event
    kinds: RequestKinds
    holds: Holds

    def run_waiting(self) -> None:
        for request_id in self.context.control.open_requests.waiting():
            self.run(request_id)

    def run(self, request_id: str) -> None:
        """Carry out one request. Its own error becomes its answer. An error of the job leaves it for the next apply."""
        open_requests = self.context.control.open_requests
        if self.stop.is_set():
            return
        self.fence.token.require()
        try:
            if not (request := open_requests.read(request_id)):
                return
            answer = Answer(result=self._result_of(request_id, request))
        except Exception as error:
            if self.stop.is_set():
                open_requests.forget_attempts(request_id)
                return
            if has_lost_spark(error) or (isinstance(error, JobError) and not isinstance(error, SourceError)):
                raise
            log.debug("Where it failed:", exc_info=True)
            answer = self._failure(error)
        failpoint("request.done")
        self.fence.token.require()
        open_requests.answer(request_id, answer)

    def _result_of(self, request_id: str, stored: StoredRequest) -> str:
        control = self.context.control
        if not (kind := self.kinds().get(stored.kind)):
            raise LakeflowError(f"The running apply does not know `{stored.kind}`. Upgrade it, and try again.")
        if control.open_requests.begin_attempt(request_id) >= MAX_CRASHES:
            raise LakeflowError(
                f"Apply ended {MAX_CRASHES} times during this `{stored.kind}`, and has given it up. "
                "See apply's log, give Spark more memory if it ran out, and run the command again."
            )
        log.info("Carrying out a request of `%s`", stored.kind)
        files, lock = control.open_requests.files_of(request_id), control.locks.named("request")
        is_waiting = partial(control.open_requests.is_waiting, request_id)
        access = Access(
            self.context, self.sources, self.topics, self.fence, self.stop, files, is_waiting, self.holds, lock
        )
        failpoint("request.begun", kind=stored.kind)
        with table_errors():
            result = json_form(kind).validate_json(stored.arguments).carry_out(access)
        return json_form(kind.result_type).dump_json(result).decode()

    def _failure(self, error: Exception) -> Answer:
        redacted = self.context.config.redacted
        if isinstance(error, LakeflowError):
            return Answer(error_class=type(error).__name__, error=redacted(str(error)))
        cause = cause_of(error)
        return Answer(error=redacted(f"{cause} {remedy_for(cause)}"))
