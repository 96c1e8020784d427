"""Records how far in the log a copy's rows reach, so that capture and the next snapshot job notice a restore."""

from collections.abc import Mapping

from lakeflow_cdc.model.log.position import Cursor, Position
from lakeflow_cdc.sources.protocol import TableSession, TableSource
from lakeflow_cdc.topic.client import Topic


class LogFingerprints:
    """Lasts only as long as its sessions. A restore ends those, so every position that it sees is in one log."""

    def __init__(
        self, sources: Mapping[str, TableSource], sessions: Mapping[str, TableSession], topics: Mapping[str, Topic]
    ) -> None:
        self._sources, self._sessions, self._topics = sources, sessions, topics
        self._last: dict[str, Cursor] = {}

    def reach(self, source: str, position: Position | None = None) -> None:
        """Record that rows reach `position`, which by default is the end of the log.

        The server is not asked if the source can derive the fingerprint from the last one.
        """
        session, last = self._sessions[source], self._last.get(source)
        position = position or session.position()
        if last and position <= last.position:
            return
        if not (log_fingerprint := last and self._sources[source].moved_fingerprint(last, position)):
            log_fingerprint = self._sources[source].log_fingerprint(position)
            session.now()  # the fingerprint came through a new connection, which may have reached a restored server
        self._topics[source].record_log_fingerprint(log_fingerprint)
        self._last[source] = log_fingerprint
