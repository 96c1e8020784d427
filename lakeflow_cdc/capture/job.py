"""The capture job for one source."""

import time
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime
from threading import Event

from pydantic import SecretStr
from tenacity import RetryCallState, Retrying, retry_if_exception_type

from lakeflow_cdc.capture.group import messages_of
from lakeflow_cdc.capture.hiding import Hider
from lakeflow_cdc.capture.resume import first_needed, resume
from lakeflow_cdc.model.changes import Definitions, Segment
from lakeflow_cdc.model.errors import SourceError, TransientError
from lakeflow_cdc.model.masks import Mask
from lakeflow_cdc.model.position import Position
from lakeflow_cdc.model.tables import TableName
from lakeflow_cdc.rules.masking import Masker
from lakeflow_cdc.sources.protocol import Source
from lakeflow_cdc.telemetry.logs import log, warn_of_zero_dates
from lakeflow_cdc.topic.client import Positions, Topic
from lakeflow_cdc.topic.messages import Checkpoint, Start
from lakeflow_cdc.topic.writer import TopicWriter

_IDLE_HEARTBEAT_SECONDS = 2
_FAILURES_IN_A_ROW = 8
_NOT_YET = datetime.fromtimestamp(0, UTC)


class CaptureJob:
    def __init__(
        self, source: Source, topic: Topic, masks_of: Callable[[TableName], list[Mask]], key: SecretStr
    ) -> None:
        self._source, self._topic, self._masks_of, self._masker = source, topic, masks_of, Masker(key, source.decode)
        self._failures = self._images = 0

    def run(self, stop: Event, once: bool) -> None:
        """With `once`, end where the log is now."""
        with self._source.connect() as session:
            goal = (session.now(), session.position()) if once else None
        retrying = Retrying(
            retry=retry_if_exception_type(TransientError),
            stop=lambda _: stop.is_set() or self._failures >= _FAILURES_IN_A_ROW,
            wait=lambda _: min(2**self._failures / 2, 30),
            sleep=stop.wait,  # type: ignore[arg-type]
            before_sleep=self._report,
            reraise=True,
        )
        retrying(self._follow, stop, goal)
        if self._images:
            log.info("Captured %s row images into %s", f"{self._images:,}", self._topic.name)

    def _report(self, attempt: RetryCallState) -> None:
        self._failures += 1
        log.warning("%s Trying again", attempt.outcome and attempt.outcome.exception())

    def _follow(self, stop: Event, goal: tuple[datetime, Position] | None) -> None:
        if stop.is_set():
            return
        # The writer comes first: it settles an earlier capture's last transaction, so the checkpoint is final.
        writer = TopicWriter(self._topic)
        saved, checkpoint, known, unsaved = self._resume()
        hider = Hider(self._masks_of, self._masker, self._source.columns_in, saved.guarded)
        hider.learn(known)
        called_at, end = goal or (_NOT_YET, None)
        due = 0.0
        with closing(self._source.changes(checkpoint.cursor, end, self._source.selection, 0, known)) as segments:
            for segment in map(hider.hide, segments):
                arrived = end is not None and segment.end.position >= end and not segment.end.delivered
                reached = segment.complete_through or _NOT_YET
                unsaved |= segment.definitions
                news = segment.has_news or checkpoint.index  # with an index, a group is still open
                if arrived or news or (reached != _NOT_YET and time.monotonic() >= due):
                    through = max(reached, called_at) if arrived else reached
                    messages, checkpoint = messages_of(segment, checkpoint, through, writer.largest_message)
                    checkpoint, unsaved = writer.commit(messages, checkpoint, unsaved, hider.unsaved.values()), {}
                    hider.unsaved.clear()
                    self._failures, due = 0, time.monotonic() + _IDLE_HEARTBEAT_SECONDS
                    self._count(segment)
                if stop.is_set():
                    return
        self._topic.wait_until_readable(checkpoint.heartbeat_offset)

    def _resume(self) -> tuple[Positions, Checkpoint, Definitions, dict[TableName, str | None]]:
        """Also the definitions that hold there, and what must be saved with the next checkpoint to make that so."""
        with self._source.connect() as session:
            saved = self._topic.started(
                lambda: Start(server=session.server, position=session.start_position()), session.definitions
            )
            oldest = session.oldest_position()
            checkpoint = resume(saved, session.server, oldest, self._source.selection)
            if checkpoint.cursor.position > session.position():
                raise SourceError(
                    f"The source's log ends before {checkpoint.cursor.position}, which was already read: it was reset "
                    "or restored. Following that is not supported yet. Start a pipeline with a new name and sink."
                )
        if first_needed(saved).cursor.position < oldest:
            log.warning("The log before %s was purged unread. Tables that needed it will be copied again", oldest)
            return saved, checkpoint, {}, dict.fromkeys(saved.definitions)
        return saved, checkpoint, saved.definitions, {} if saved.checkpoint else dict(saved.definitions)

    def _count(self, segment: Segment) -> None:
        for changes in segment.changes:
            self._images += changes.rows.num_rows
            warn_of_zero_dates(changes.table, changes.zero_dates)
