"""Attempts for a job whose pieces of work stand alone, such as the tables of a maintenance pass."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from threading import Event

from lakeflow_cdc.control.retries.attempts import Attempts
from lakeflow_cdc.model.state.failures import Failures

Pieces = Mapping[str, tuple[str, Callable[[], object]]]  # by its key, the name and the work of each


def one_round(attempts: Attempts, pieces: Pieces, stop: Event) -> dict[str, Failures]:
    """Tries each that is due. Returns the failures of those that are not done."""
    outcomes = ((key, attempts.attempt(key, *piece)) for key, piece in pieces.items() if not stop.is_set())
    return {key: failures for key, failures in outcomes if failures}


def until_settled(attempts: Attempts, pieces: Pieces, stop: Event) -> dict[str, Failures]:
    """Goes on until each is done or stopped."""
    failed = one_round(attempts, pieces, stop)
    while times := {key: one.awaited_retry for key, one in failed.items() if one.awaited_retry}:
        if stop.wait((min(times.values()) - datetime.now(UTC)).total_seconds()):
            break
        others = {key: one for key, one in failed.items() if key not in times}
        failed = others | one_round(attempts, {key: pieces[key] for key in times}, stop)
    return failed
