"""The copies that wait for capture to take their tables in. That takes a moment, so only a long wait is reported."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from lakeflow_cdc.control.control import Control
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.telemetry.logs import warn_of_stop

QUIET_SECONDS = 30.0
_REMEDY = "Run `capture`, or see that it makes progress. The snapshot job's next check then begins the copy."


@dataclass(frozen=True)
class Wait:
    reason: str
    since: float  # by `time.monotonic`
    is_reported: bool = False


@dataclass
class CaptureWaits:
    """The routes that the last check found waiting."""

    by_route: dict[Route, Wait] = field(default_factory=dict)

    @property
    def unreported(self) -> dict[Route, Wait]:
        return {route: wait for route, wait in self.by_route.items() if not wait.is_reported}

    def update(self, reasons: Mapping[Route, str], control: Control) -> None:
        """Take the result of a check, and report the waits that have lasted. Another reason begins a new wait."""
        now, began = time.monotonic(), {(route, wait.reason): wait.since for route, wait in self.by_route.items()}
        self.by_route = {route: Wait(reason, began.get((route, reason), now)) for route, reason in reasons.items()}
        self.report(control, lambda _, wait: now - wait.since >= QUIET_SECONDS)

    def report(self, control: Control, is_due: Callable[[Route, Wait], bool]) -> None:
        """Refuse the copies that are due, so that `status` shows why. Each check still tries to begin them."""
        if not (due := {route: wait for route, wait in self.unreported.items() if is_due(route, wait)}):
            return
        recorded = {route: copied.refused for route, copied in control.copies.read().items()}
        reasons = {route: f"{wait.reason} {_REMEDY}" for route, wait in due.items()}
        refused = [(route, reason) for route, reason in reasons.items() if reason != recorded.get(route)]
        control.copies.record(refused=refused)
        for route, reason in refused:
            warn_of_stop(route, reason)
        self.by_route |= {route: replace(wait, is_reported=True) for route, wait in due.items()}
