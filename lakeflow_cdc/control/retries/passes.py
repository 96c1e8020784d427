"""Attempts for a job whose pieces of work are independent, such as the tables of a maintenance pass."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from threading import Event

from lakeflow_cdc.control.retries.attempts import Attempts
from lakeflow_cdc.model.state.failures import Failures

Pieces = Mapping[str, tuple[str, Callable[[], object]]]  # each piece's name and work, by its key


def attempt_each(attempts: Attempts, pieces: Pieces, stop: Event) -> dict[str, Failures]:
    """Attempt each piece that is due. Return the failures of the pieces that are not done."""
    outcomes = ((key, attempts.attempt(key, *piece)) for key, piece in pieces.items() if not stop.is_set())
    return {key: failures for key, failures in outcomes if failures}


def until_settled(attempts: Attempts, pieces: Pieces, stop: Event) -> dict[str, Failures]:
    """Retry until each piece is done or stopped. Return the failures of the pieces that are not done."""
    failed = attempt_each(attempts, pieces, stop)
    while times := {key: failures.awaited_retry for key, failures in failed.items() if failures.awaited_retry}:
        if stop.wait((min(times.values()) - datetime.now(UTC)).total_seconds()):
            break
        stopped = {key: failures for key, failures in failed.items() if key not in times}
        failed = stopped | attempt_each(attempts, {key: pieces[key] for key in times}, stop)
    return failed
