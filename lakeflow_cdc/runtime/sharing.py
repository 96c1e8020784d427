"""How `run --once` notices that another process runs capture or apply, and whether that process has caught up."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from threading import Event

from lakeflow_cdc.control.captures import heartbeat_at, is_capturing
from lakeflow_cdc.control.runs import RunLog
from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.state.route_state import RouteStates
from lakeflow_cdc.model.state.states import Stopped
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.telemetry import outages
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.messages import Checkpoint

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class OtherCapture:
    """A capture of one source that another process may be running."""

    name: str  # of the source
    source: ChangeSource
    topic: Topic
    runs: RunLog
    is_feed: bool

    def is_running(self, stop: Event) -> bool:
        return is_capturing(self.name, self.topic, self.runs, stop)

    def catches_up(self, stop: Event) -> bool:
        """Wait until the other capture has sent all that the source has now.

        Return False if there is no other capture, or if it ends before that.
        """
        if not self.is_running(stop):
            return False
        log.info("Another capture is at work on %s; waiting for it to catch up", self.topic.name)
        called_at, ends = datetime.now(UTC), dict[int, Position]()
        last_cursor, moved_at = None, time.monotonic()
        while not stop.is_set():
            checkpoint = self.topic.positions().checkpoint
            if checkpoint and self._has_arrived(checkpoint, called_at, ends):
                self.topic.wait_until_readable(checkpoint.heartbeat_offset)
                break
            if (cursor := checkpoint and checkpoint.cursor) != last_cursor:
                last_cursor, moved_at = cursor, time.monotonic()
            elif not self.is_running(stop):
                return False
            elif time.monotonic() > moved_at + outages.OUTAGE_TIMEOUT_SECONDS:
                raise LakeflowError(
                    f"Another capture is running on {self.topic.name}, and gets no further. `status` says where it "
                    "runs. Repair or end it, or take over with `capture`."
                )
            stop.wait(_POLL_SECONDS)
        return True

    def _has_arrived(self, checkpoint: Checkpoint, called_at: datetime, ends: dict[int, Position]) -> bool:
        """Return whether the checkpoint is at the end of the log. `ends` remembers that end for each epoch.

        A feed's log has no end position, so a feed must be complete through the time of the call.
        """
        if self.is_feed:
            beat = heartbeat_at(self.topic, checkpoint.heartbeat_offset)
            return bool(beat and beat.complete_through >= called_at)
        if (epoch := checkpoint.epoch).number not in ends:
            with self.source.for_epoch(epoch).connect() as session:
                ends[epoch.number] = session.position()
        return checkpoint.after >= ends[epoch.number]


def have_applied(
    route_states: RouteStates, checkpoints: Mapping[str, Checkpoint | None], captured_at: datetime
) -> bool:
    """Return whether apply has brought every table that can progress to its source's checkpoint.

    On a quiet source a fresh copy is at the checkpoint already, but is live only after the next heartbeat. That one is
    certain to come only for a copy that began before `captured_at`.
    """
    following = {
        route: route_state
        for route, route_state in route_states.items()
        if route_state.is_active and not isinstance(route_state.current, Stopped)
    }
    # The copies that replace one target are swapped in together, so a blocked copy keeps the others waiting.
    blocked = {
        route.target
        for route, route_state in route_states.items()
        if route_state.is_staged
        and not route_state.is_gone_from_source
        and not (route in following and route_state.applied)
    }
    return all(
        not applied.replaces
        and applied.position >= goal.after
        and applied.topic_offset >= goal.heartbeat_offset
        and not (applied.complete_through is None and copy.began_at and copy.began_at < captured_at)
        for route, route_state in following.items()
        if (copy := route_state.copy) and (applied := route_state.applied) and (goal := checkpoints[route.table.source])
        if not (applied.replaces and route.target in blocked)
    )
