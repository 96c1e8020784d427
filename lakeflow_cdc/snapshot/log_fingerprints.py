"""Records how far in the log a copy's rows reach, so that capture and the next snapshot can tell a restore."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime

from lakeflow_cdc.model.log.position import Cursor, Position
from lakeflow_cdc.sources.protocol import Session, Source
from lakeflow_cdc.topic.client import Topic


class LogFingerprints:
    """For as long as the sessions last. A restore ends them, so all that they see is of one log."""

    def __init__(
        self, sources: Mapping[str, Source], sessions: Mapping[str, Session], topics: Mapping[str, Topic]
    ) -> None:
        self._sources, self._sessions, self._topics = sources, sessions, topics
        self._last: dict[str, Cursor] = {}

    def reach(self, source: str, position: Position | None = None) -> None:
        """By default to where the log is now. Within the last one's file it needs no answer from the server."""
        session, last = self._sessions[source], self._last.get(source)
        position = position or session.position()
        if last and position <= last.position:
            return
        if last and position.major == last.position.major:
            log_fingerprint = replace(last, position=position)
        else:
            log_fingerprint = self._sources[source].log_fingerprint(position)
            session.now()  # that came through a new connection, which might have reached a restored server
        self._topics[source].record_log_fingerprint(log_fingerprint)
        self._last[source] = log_fingerprint

    def may_be_restored(self, source: str, position: Position, time: datetime | None) -> bool:
        """To a point that no landmark covers, since the log stood there at that time.

        A restore restarts the server, and that begins a new file.
        """
        session = self._sessions[source]
        now = session.position()
        is_later_file = now.epoch == position.epoch and now.major != position.major
        return is_later_file and (time is None or session.started_at() >= time.replace(microsecond=0))
