"""Has apply carry out a command's request. If no apply runs, the command takes apply's lock and does so itself."""

from collections.abc import Callable, Mapping
from threading import Event
from typing import TYPE_CHECKING, Any, TypeVar

from lakeflow_cdc.context import Context
from lakeflow_cdc.control.open_requests import StoredRequest, json_form
from lakeflow_cdc.model.errors import ConfigError, LakeflowError, SourceError, TableError, TransientError
from lakeflow_cdc.model.text.printable import lines
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log

if TYPE_CHECKING:
    from lakeflow_cdc.apply.requests.protocol import Request

_Result = TypeVar("_Result")
_ERRORS = {kind.__name__: kind for kind in (ConfigError, SourceError, TableError, TransientError)}


def request_kinds() -> "Mapping[str, type[Request[Any]]]":
    """Return every kind of request by its stored name. They are imported only now, since they import Spark."""
    kinds: list[type[Request[Any]]] = []
    return {kind.kind: kind for kind in kinds}


def ask_apply(
    context: Context,
    sources: Mapping[str, ChangeSource],
    request: "Request[_Result]",
    write_files: Callable[[Folder], None] = lambda _: None,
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
        _wait_or_carry_out(context, sources, request_id)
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


def _wait_or_carry_out(context: Context, sources: Mapping[str, ChangeSource], request_id: str) -> None:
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
                runner = RequestRunner(context, sources, fence, lost_lease, request_kinds, WithoutBatches(context))
                runner.run(request_id)
                runner.run_waiting()  # The commands that have crashed may have left theirs.
