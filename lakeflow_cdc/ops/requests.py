"""Has apply carry out a command's request. If no apply runs, the command takes apply's lock and does so itself."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from threading import Event
from typing import TYPE_CHECKING, Any, TypeVar

from lakeflow_cdc.context import Context
from lakeflow_cdc.control.locking.fence import Fence
from lakeflow_cdc.control.open_requests import StoredRequest, json_form
from lakeflow_cdc.model.errors import ConfigError, LakeflowError, SourceError, TableError, TransientError
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.model.text.printable import lines
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.topic.client import Topic

if TYPE_CHECKING:
    from lakeflow_cdc.apply.requests.protocol import Request
    from lakeflow_cdc.apply.requests.runner import RequestRunner

_Result = TypeVar("_Result")
_ERRORS = {kind.__name__: kind for kind in (ConfigError, SourceError, TableError, TransientError)}


def require_copied(route_states: Iterable[RouteState]) -> None:
    """Refuse a route that is being copied, since it has uncommitted files, and commit metadata that it may need."""
    for route_state in route_states:
        goes_on = route_state.is_active or route_state.is_paused
        if route_state.copy and goes_on and (route_state.is_staged or not route_state.copy.finished):
            raise LakeflowError(f"{route_state.copy.route} is being copied. Try again when it is live.")
        if route_state.copy and goes_on and route_state.is_rewriting:
            raise LakeflowError(f"The past of {route_state.copy.route} is being rewritten. Try again when it is live.")


@contextmanager
def as_snapshot_job(context: Context, seconds: float, stop: Event) -> Iterator[bool]:
    """Try for so long to borrow the snapshot job's lock and fence, and yield whether that worked."""
    control, deadline = context.control, time.monotonic() + seconds
    with ExitStack() as stack:
        with control.snapshot_turns.asking():
            lock = control.locks.job(
                "snapshot", Event(), is_needed=lambda: time.monotonic() < deadline and not stop.is_set()
            )
            has_lock = stack.enter_context(lock)
        if has_lock:
            stack.enter_context(Fence.held(control, context.signatures, "snapshot"))
        yield has_lock


def ask_apply(
    context: Context,
    sources: Mapping[str, ChangeSource],
    request: "Request[_Result]",
    write_files: Callable[[Folder], None] = lambda _: None,
    topics: Mapping[str, Topic] | None = None,
) -> _Result:
    """Store the request, wait until it has been carried out, and return its result or raise its error.

    `write_files` fills the folder that the request gets as `files`. A request outlives a crash of this process, but an
    interrupt withdraws it.
    """
    open_requests = context.control.open_requests
    request_id, arguments = open_requests.new_id(), json_form(type(request)).dump_json(request).decode()
    try:
        write_files(open_requests.files_of(request_id))
        open_requests.store(request_id, StoredRequest(request.kind, arguments))
        failpoint("request.stored", kind=request.kind)
        _wait_or_carry_out(context, sources, topics or {}, request_id, type(request))
    except KeyboardInterrupt:
        open_requests.discard(request_id)
        raise
    if not (answer := open_requests.read_answer(request_id)):
        raise LakeflowError("The request was removed from the state before it had an answer. Run the command again.")
    open_requests.discard(request_id)
    if answer.result is None:
        raise _ERRORS.get(answer.error_class or "", LakeflowError)(lines(*(answer.error or "").split("\n")))
    result: _Result = json_form(request.result_type).validate_json(answer.result)
    return result


def _wait_or_carry_out(
    context: Context,
    sources: Mapping[str, ChangeSource],
    topics: Mapping[str, Topic],
    request_id: str,
    kind: "type[Request[Any]]",
) -> None:
    """Return once the request has an answer. An apply that ends or crashes meanwhile leaves it to this process."""
    from lakeflow_cdc.apply.job import taking_over
    from lakeflow_cdc.apply.requests.holds import WithoutBatches
    from lakeflow_cdc.apply.requests.runner import RequestRunner

    context = Context.open(context.config, context.lake.session)  # It gets a fence, which the caller must not keep.
    open_requests, lost_lease, has_logged = context.control.open_requests, Event(), False

    def is_waiting() -> bool:
        nonlocal has_logged
        if not has_logged:
            log.info("Waiting for the running apply to carry out the request")
            has_logged = True
        return open_requests.is_waiting(request_id)

    with context.control.locks.job("apply", lost_lease, is_needed=is_waiting) as has_lock:
        if has_lock and open_requests.is_waiting(request_id):
            with taking_over(context) as fence:
                runner = RequestRunner(
                    context, sources, topics, fence, lost_lease, lambda: {kind.kind: kind}, WithoutBatches(context)
                )
                _carry_out_with_earlier(runner, request_id)


def _carry_out_with_earlier(runner: "RequestRunner", request_id: str) -> None:
    """Carry out the request, and then those of its kind that were waiting, as a command that crashed leaves them."""
    open_requests = runner.context.control.open_requests
    waiting = {other_id: open_requests.read(other_id) for other_id in open_requests.waiting()}
    request = waiting.pop(request_id, None)
    runner.run(request_id)
    answer = open_requests.read_answer(request_id)
    for other_id, other in waiting.items():
        if answer and other == request:
            open_requests.answer(other_id, answer)
        elif request and other and other.kind == request.kind:
            runner.run(other_id)
