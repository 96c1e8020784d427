"""Through what time a server's binlog has every commit. Only a primary's own clock tells that.

Any other server is as complete as the last transaction that it has from each source, by the time at which that was
first committed; or as the last heartbeat of that source, once it has applied all that came before.
"""

from collections import deque
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.sources.mysql.position.replication import Channel, Role

UNKNOWN = datetime(1970, 1, 1, tzinfo=UTC)
_LOOKS_KEPT = 1000

Commits = dict[int, datetime]  # by the id of the server where it was made, the last one; the latest of all comes last


@dataclass(frozen=True)
class _Look:
    role: Role
    end: Position  # of the binlog, just afterwards. What the look tells holds for a reader that has come so far.
    idle_at: dict[str, datetime]  # by channel, when its source had sent all that the binlog has
    has_rival: bool


class Freshness:
    def __init__(self, failed_over: bool) -> None:
        """`failed_over` says that this server has taken the place of another."""
        self._failed_over, self._through = failed_over, UNKNOWN
        self._ahead: deque[_Look] = deque(maxlen=_LOOKS_KEPT)
        self._latest: _Look | None = None

    def awaits(self, position: Position) -> bool:
        """Whether something that was observed holds once a reader is there."""
        return bool(self._ahead) and self._ahead[0].end <= position

    def observe(self, role: Role, end: Position, has_rival: bool = False) -> None:
        """`has_rival` says that another server takes writes which this one lacks."""
        earlier = self._latest.role if self._latest else None
        idle_at = {channel.name: time for channel in role.channels if (time := _idle_at(channel, earlier))}
        self._latest = _Look(role, end, idle_at, has_rival)
        self._ahead.append(self._latest)

    def through(self, position: Position, commits: Commits) -> datetime:
        """For a reader that has read those commits, and all else before that position."""
        assert self._latest
        times = [self._through, self._vouched(self._latest, False, commits)]
        while self.awaits(position):
            times.append(self._vouched(self._ahead.popleft(), True, commits))
        self._through = max(times)
        return self._through

    def acts_as_primary(self, role: Role, commits: Commits) -> bool:
        """One that is written to directly may have channels: to a standby peer, or left over from before a failover."""
        if role.is_primary:
            return True
        if role.read_only or next(reversed(commits), None) != role.server_id:
            return False
        is_promoted = self._failed_over and all(channel.is_off for channel in role.channels)
        return is_promoted or all(channel.runs and channel.has_applied_all for channel in role.channels)

    def _vouched(self, look: _Look, is_read: bool, commits: Commits) -> datetime:
        role = look.role
        if is_read and not look.has_rival and self.acts_as_primary(role, commits):
            return role.time
        if not role.channels:
            return next(reversed(commits.values()), UNKNOWN)
        if not role.logs_replicated:
            return UNKNOWN
        idle_at = look.idle_at if is_read else {}
        return min(_of_channel(channel, role, idle_at.get(channel.name, UNKNOWN), commits) for channel in role.channels)


def _idle_at(channel: Channel, earlier: Role | None) -> datetime | None:
    if not (channel.receives and channel.has_applied_all):
        return None
    before = next((one for one in earlier.channels if one.name == channel.name), None) if earlier else None
    if channel.idle_at or not (earlier and before) or before.heartbeats is None:
        return channel.idle_at
    has_heard = (channel.heartbeats or 0) > before.heartbeats
    return earlier.time if has_heard and before.received == channel.received else None


def _of_channel(channel: Channel, role: Role, idle_at: datetime, commits: Commits) -> datetime:
    others = [server for server in commits if server != role.server_id]
    origin = others[-1] if others and len(role.channels) == 1 else channel.source_id
    committed = commits.get(origin or -1, UNKNOWN)
    if not role.commits_in_order and not channel.has_applied_all:
        behind = channel.seconds_behind  # of the oldest that is not applied, in whole seconds
        committed = min(committed, role.time - timedelta(seconds=behind + 1)) if behind is not None else UNKNOWN
    # A source that passes on what another wrote is a replica too, and sends heartbeats also when it has stopped.
    return max(committed, idle_at) if origin == channel.source_id else committed


def stall(role: Role, address: str) -> Problem | None:
    """Why that time may stand still while the data changes elsewhere."""
    server, effect = f"MySQL at {address}", "so the lag grows."
    if role.channels and not role.logs_replicated:
        fix = "Put `log_replica_updates = ON` in my.cnf and restart it, or read from its source."
        return Problem("error", f"{server} is a replica that does not log the changes it receives.", fix)
    if role.channels and not role.follows:
        fix = "Run START REPLICA on it; or, if it has been promoted, RESET REPLICA ALL."
        return Problem("warning", f"{server} is a replica whose replication has stopped, {effect}", fix)
    if role.read_only and not role.channels:
        fix = "Name the server that takes the writes under `host`, or turn `read_only` off."
        return Problem("warning", f"{server} is read-only and follows no other server, {effect}", fix)
    return None
