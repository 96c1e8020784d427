"""The capture job for one source."""

import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from threading import Event

from pydantic import SecretStr

from lakeflow_cdc.capture.children import KnownChildren
from lakeflow_cdc.capture.crash_counter import CrashCounter
from lakeflow_cdc.capture.group import messages_of
from lakeflow_cdc.capture.isolation import encode_isolated
from lakeflow_cdc.capture.masking import SegmentMasker
from lakeflow_cdc.capture.resume import first_needed, resume
from lakeflow_cdc.capture.sender import Sender
from lakeflow_cdc.capture.standby import wait_for_silence
from lakeflow_cdc.model.errors import FencedError, TransientError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.log.segment import Definitions, Segment
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.rules.inheritance import SourceRules
from lakeflow_cdc.rules.masking import Masker
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log, warn_of_zero_dates
from lakeflow_cdc.telemetry.meters import CaptureMeter, waiting
from lakeflow_cdc.telemetry.outages import Retries
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.messages import Checkpoint, DerivedTable, MaskedColumns
from lakeflow_cdc.topic.positions import Positions
from lakeflow_cdc.topic.writer import TopicWriter

# A break in the log costs every table a new copy. So the old server gets this long to return, or a replica to catch up.
BREAK_TIMEOUT_SECONDS = 60.0
_IDLE_HEARTBEAT_SECONDS = 2
_NOT_YET = datetime.fromtimestamp(0, UTC)


class CaptureJob:
    """Reads one source's log, and commits each segment to Kafka together with the checkpoint after it."""

    def __init__(
        self,
        source: ChangeSource,
        topic: Topic,
        rules: SourceRules,
        key: SecretStr,
        meter: CaptureMeter,
    ) -> None:
        self._source, self._topic, self._rules, self._masker = source, topic, rules, Masker(key, source.decode)
        self.id, self._image_count, self._meter = uuid.uuid4().hex, 0, meter
        self._writers: set[str] = set()  # the ids of this capture and of the one that it took over from
        self._goal: tuple[datetime, Position] | None = None
        self._broken_since: float | None = None
        self._on_primary = True
        self._crashes = CrashCounter(rules.config.local_folder / "capture" / f"{rules.source}.json")

    def run(self, stop: Event, once: bool, standby: bool = False) -> None:
        """Capture until `stop` is set, retrying through outages.

        With `once`, end where the log is at the call. With `standby`, read only while no other capture does.
        """
        while not stop.is_set():
            retries = Retries("Capture", stop, forever=not once)
            try:
                if standby:
                    log.info("Standing by for %s", self._topic.name)
                    self._meter.complete_through = None  # the active capture reports the lag
                    with waiting():
                        retries.run(partial(wait_for_silence, self._source, self._topic, stop))
                self._writers.clear()
                retries.run(partial(self._follow, stop, once, retries))
                break
            except FencedError:
                if not standby:
                    raise
                log.warning("Another capture has taken over %s", self._topic.name)
        if self._image_count:
            log.info("Captured %s row images into %s", f"{self._image_count:,}", self._topic.name)

    def _follow(self, stop: Event, once: bool, retries: Retries) -> None:
        """Resume from the checkpoint with a new writer, and copy the log into the topic."""
        # The writer comes first: it settles an earlier capture's last transaction, so the checkpoint is final.
        writer, saved = self._writer(), self._source.started(self._topic, stop)
        self._writers |= {self.id, saved.checkpoint.writer if saved.checkpoint else self.id}
        checkpoint, definitions = self._resume(saved, stop)
        failpoint("capture.resumed")
        source = self._source.for_epoch(checkpoint.epoch)
        unsaved: dict[TableName, str | None] = dict.fromkeys(saved.definitions.keys() - definitions.keys())
        unsaved |= {} if saved.checkpoint else definitions
        segment_masker = SegmentMasker(
            self._rules, self._masker, source.declared_in, saved, missed_log=bool(saved.definitions) and not definitions
        )
        segment_masker.learn(definitions)
        if checkpoint.after.epoch < checkpoint.epoch.number:
            # A group of its own, so that no table takes the new server's rows before it has passed the failover.
            opening = Segment((), (), checkpoint.cursor, None)
            messages, checkpoint = messages_of(opening, checkpoint, _NOT_YET, writer.largest_message)
            checkpoint, unsaved = writer.commit(messages, checkpoint, unsaved), {}
        called_at, end = self._end(source, checkpoint) if once else (_NOT_YET, None)
        due, children = 0.0, KnownChildren(source, definitions)

        def commit(
            through: datetime,
            definitions: Mapping[TableName, str | None],
            remembered: Sequence[MaskedColumns | DerivedTable],
            segment: Segment,
            before: Checkpoint,
        ) -> Checkpoint:
            messages, after = encode_isolated(segment, before, through, writer.largest_message)
            failpoint("capture.commit", checkpoint=after)
            after = writer.commit(messages, after, definitions, remembered)
            failpoint("capture.committed", checkpoint=after)
            segment.acknowledge()
            self._crashes.committed(after.cursor)
            retries.succeeded()
            self._count(segment, through)
            return after

        with (
            self._crashes.following(checkpoint.cursor),
            closing(source.changes(checkpoint.cursor, end, definitions)) as segments,
            Sender(checkpoint) as sender,
        ):
            for segment in map(children.add_to, map(segment_masker.hide, segments)):
                arrived = end is not None and segment.end.position >= end and not segment.end.delivered
                reached = segment.complete_through or _NOT_YET
                unsaved |= segment.definitions
                must_send = segment.has_content or sender.checkpoint().index  # with an index, a group is open
                if arrived or must_send or (segment.complete_through and time.monotonic() >= due):
                    through = max(reached, called_at) if arrived else reached
                    sender.send(segment, partial(commit, through, unsaved, list(segment_masker.unsaved.values())))
                    unsaved, due = {}, time.monotonic() + _IDLE_HEARTBEAT_SECONDS
                    segment_masker.unsaved.clear()
                del segment  # or it would stay in memory while the next is gathered
                if stop.is_set():
                    return
        self._topic.wait_until_readable(sender.checkpoint().heartbeat_offset)

    def _writer(self) -> TopicWriter:
        """Return a new writer, which fences the last. A capture that was paused must not fence its own replacement."""
        if self._writers:
            self._topic.create()  # the topics may have been deleted
            if (checkpoint := self._topic.positions().checkpoint) and checkpoint.writer not in self._writers:
                raise self._topic.fenced()
        return TopicWriter(self._topic)

    def _resume(self, saved: Positions, stop: Event) -> tuple[Checkpoint, Definitions]:
        """Return the checkpoint to continue from, and the table definitions that hold there."""
        needed = first_needed(saved)
        resume_point = self._source.resume_point(needed.epoch, needed.cursor, saved.log_fingerprint)
        self._broken_since = (self._broken_since or time.monotonic()) if resume_point.may_recover else None
        if self._broken_since and time.monotonic() < self._broken_since + BREAK_TIMEOUT_SECONDS:
            raise TransientError(f"{resume_point.break_reason} If that lasts, every table will be copied again.")
        if resume_point.break_reason:
            log.warning("%s Every table will be copied again", resume_point.break_reason)
            resume_point = self._source.begin_again(resume_point, needed, stop)
        self._on_primary = resume_point.is_primary
        with self._source.for_epoch(resume_point.epoch).connect() as session:
            oldest = session.oldest_position()
        checkpoint = resume(needed, resume_point, oldest, self._source.selection).model_copy(update={"writer": self.id})
        if resume_point.break_reason:
            return checkpoint, {}
        if resume_point.cursor.position < oldest:
            log.warning("The log before %s was purged unread. Tables that needed it will be copied again", oldest)
            return checkpoint, {}
        if resume_point.epoch.number == needed.epoch.number:
            return checkpoint, saved.definitions
        if resume_point.epoch.server == needed.epoch.server:
            log.warning("The source has restarted. Tables that were copied ahead of capture will be copied again")
        else:
            log.warning("Capture has failed over to %s, and goes on at the next transaction", resume_point.epoch.host)
        ended = needed.cursor.position
        return checkpoint, {
            name: text for name, text in saved.definitions.items() if self._source.is_settled_at(text, ended)
        }

    def _end(self, source: ChangeSource, checkpoint: Checkpoint) -> tuple[datetime, Position]:
        """Return the time and position at which `once` ends: the log's end at the call, or after a failover."""
        if not self._goal or self._goal[1].epoch != checkpoint.epoch.number:
            with source.connect() as session:
                # Only a primary's clock tells how complete its log is.
                self._goal = session.now() if self._on_primary else _NOT_YET, session.position()
        return self._goal

    def _count(self, segment: Segment, through: datetime) -> None:
        if through > _NOT_YET:
            self._meter.complete_through = through
        for changes in segment.changes:
            self._image_count += changes.rows.num_rows
            self._meter.row_images[str(changes.table)] += changes.rows.num_rows
            warn_of_zero_dates(changes.table, changes.zero_dates)
