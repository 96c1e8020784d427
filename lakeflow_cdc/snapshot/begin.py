"""Finds the tables that need a copy and begins one for each, and deals with those that the source has lost."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control import Control
from lakeflow_cdc.lake.claims import require_free
from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.model.chunks import Chunk, CopiedChunk, Copy
from lakeflow_cdc.model.errors import LakeflowError, TableError
from lakeflow_cdc.model.position import Position
from lakeflow_cdc.model.spark_errors import gist
from lakeflow_cdc.model.standing import REPLACED, Standing
from lakeflow_cdc.model.state import Halt, written_to
from lakeflow_cdc.model.tables import SourceTable, TableRule
from lakeflow_cdc.rules.matching import layout_of, rule_of
from lakeflow_cdc.snapshot.plan import rows_per_chunk
from lakeflow_cdc.sources.protocol import Session
from lakeflow_cdc.telemetry.logs import log, warn_of_stop
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.messages import Start

_NEW = Standing(None)


@dataclass(frozen=True)
class _Beginning:
    """What the copies of one source that begin together have in common."""

    topic_offset: int
    retention_seconds: int | None
    empty_at: Position | None  # where they begin with no rows, if `start` says so


@dataclass(frozen=True)
class Beginner:
    config: PipelineConfig
    sessions: Mapping[str, Session]
    topics: Mapping[str, Topic]
    lake: Lake
    control: Control

    def begin_copies(self) -> None:
        # Read before the source's list, so that a table which is dropped and made again is never taken for gone.
        standings = {table: one for table, one in self.control.standings().items() if self.config.includes(table)}
        included = [SourceTable(source, name) for source, one in self.sessions.items() for name in one.tables()]
        for table in sorted(standings.keys() - included):
            self._settle_absent(table, standings[table])
        begun, refused, beginnings = [], [], {}
        for table in included:
            standing = standings.get(table, _NEW)
            if not (standing.needs_copy(self._rule(table)) or self._is_removed(standing)):
                if standing.is_dropped:  # and its rule asks first
                    self.control.copies.record(halted=[(table, Halt("replaced", REPLACED))])
                continue
            if table.source not in beginnings:
                beginnings[table.source] = self._start_topic(table.source)
            try:
                begun.append(self._new_copy(table, standing, included, beginnings[table.source]))
            except TableError as error:
                if str(error) != standing.refused:
                    warn_of_stop(table, str(error))
                    refused.append((table, str(error)))
        # Recorded first: a target that no record names would look like someone else's.
        chunks = [(copy, copied) for copy in begun for copied in copy.chunks]
        self.control.copies.record(begun=begun, chunks=chunks, refused=refused)
        for copy in begun:
            if reason := self._create(copy):
                if reason != standings.get(copy.table, _NEW).refused:
                    warn_of_stop(copy.table, reason)
                self.control.copies.record(refused=[(copy.table, reason)])

    def _rule(self, table: SourceTable) -> TableRule:
        return rule_of(self.config.rules, table.source, table.name)

    def _is_removed(self, standing: Standing) -> bool:
        copy = standing.copy
        if copy is None or self.lake.table(written_to(copy, standing.applied)).exists():
            return False
        return self.lake.table(copy.table.name).owner() != copy.id  # else it has just been swapped in

    def _new_copy(self, table: SourceTable, standing: Standing, included: list[SourceTable], start: _Beginning) -> Copy:
        session, target, now = self.sessions[table.source], self.lake.table(table.name), datetime.now(UTC)
        schema, earlier = session.table(table.name).schema, standing.copy
        layout = layout_of(self.config.rules, table)
        require_free(table, schema, layout, target, included, earlier.owners if earlier else ())
        self._drop_staging(standing)
        size = session.size(table.name)
        chunks = size.rows // rows_per_chunk(self.config.snapshot.chunk_rows, size) + 1
        number, succession = standing.successor(target.exists(), now)
        copy = Copy(table, str(uuid.uuid4()), number, schema, session.server, start.topic_offset, chunks)
        copy = replace(copy, succession=succession, began_at=now, retention_seconds=start.retention_seconds)
        # An empty one that a crash kept from being made is begun again.
        unmade = (
            earlier and not earlier.number and not standing.asked and not standing.halt and not standing.shown_through
        )
        if mark := earlier.high if earlier and unmade else start.empty_at:
            nothing = CopiedChunk(Chunk(0, None, None), 0, mark, mark, mark)
            return replace(copy, number=0, topic_offset=0, chunks=(nothing,))
        return copy

    def _create(self, copy: Copy) -> str | None:
        """Return why it failed. With no table, the copy is begun again the next time."""
        target = self.lake.table(copy.filled)
        try:
            with self.control.locks.table(copy.table):
                target.create(copy.schema, copy.id, layout_of(self.config.rules, copy.table))
        except LakeflowError:  # such as a Spark that does not start, which is no fault of this table
            raise
        except Exception as error:  # Spark's, the catalog's or the store's
            if target.owner() == copy.id:
                target.drop()
            return (
                f"It cannot be made at {target.place}: {gist(str(error)).rstrip('.')}. Check its rules, and the sink."
            )
        return None

    def _settle_absent(self, table: SourceTable, standing: Standing) -> None:
        """A table that apply still follows is left to it, since the changes before the drop count."""
        copy, halt, target, copies = standing.copy, standing.halt, self.lake.table(table.name), self.control.copies
        if copy is None or not target.exists():
            self._drop_staging(standing)
            copies.record(forgotten=[table])
        elif (halt and halt.kind == "gone") or not (halt or standing.asked or standing.refused):
            return
        elif self.sessions[table.source].hides(table.name):
            reason = "MySQL no longer lets this user read it. Grant SELECT on it, or exclude it."
            if reason != standing.refused and standing.needs_copy(self._rule(table)):
                warn_of_stop(table, reason)
                copies.record(refused=[(table, reason)])
        else:
            self._drop_staging(standing)
            if self._rule(table).follows_drop and target.owner() in copy.owners:
                with self.control.locks.table(table):
                    target.drop()
                copies.record(forgotten=[table])
                log.info("%s is gone from the source, and was dropped from the lake", table)
            else:
                copies.record(halted=[(table, self.control.stamped(copy, Halt("gone", "It is gone from the source.")))])
                log.info("%s is gone from the source. Its last rows are kept at %s", table, target.place)

    def _drop_staging(self, standing: Standing) -> None:
        if standing.copy and standing.copy.staging:
            with self.control.locks.table(standing.copy.table):
                self.lake.table(standing.copy.staging).drop()

    def _start_topic(self, source: str) -> _Beginning:
        """Makes sure that capture begins before any watermark."""
        topic, session = self.topics[source], self.sessions[source]
        saved = topic.started(
            lambda: Start(server=session.server, position=session.start_position()), session.definitions
        )
        is_first = not any(table.source == source for table in self.control.copies.read())
        empty = is_first and self.config.sources[source].start != "snapshot"
        # Capture begins at the earliest of the starts that it has seen, which is not after the latest.
        empty_at = max((start.position for start in saved.starts), default=None) if empty else None
        return _Beginning(
            saved.checkpoint.heartbeat_offset if saved.checkpoint else 0, topic.retention_seconds(), empty_at
        )
