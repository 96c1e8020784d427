"""Cuts a stretch of the stream into segments, so that DDL and each TRUNCATE get a group of their own."""

from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial

import numpy as np

from lakeflow_cdc.model.error_policy import blame, cause_of
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.position import Cursor, Epoch, Position
from lakeflow_cdc.model.log.schema_change import SchemaChange
from lakeflow_cdc.model.log.segment import Changes, Segment
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.source_types import Declared
from lakeflow_cdc.model.schema.table import Column, fingerprint
from lakeflow_cdc.sources.postgres.position.lsn import aligned, boundary, lsn_of, position_at
from lakeflow_cdc.sources.postgres.position.resume import LAST_COMMIT
from lakeflow_cdc.sources.postgres.schema.comparison import landed_shape
from lakeflow_cdc.sources.postgres.schema.definition import PgTable
from lakeflow_cdc.sources.postgres.schema.to_lake import declared_of
from lakeflow_cdc.sources.postgres.stream.batch import Batch, Relation, Stretch
from lakeflow_cdc.sources.postgres.stream.freshness import Freshness, commit_time
from lakeflow_cdc.sources.postgres.stream.history import SchemaHistory
from lakeflow_cdc.sources.postgres.stream.tuples import decode_changes
from lakeflow_cdc.sources.protocol import Rules
from lakeflow_cdc.telemetry.at_work import at_work_on
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log

_KEPT_FOR_A_TRANSACTION = 3  # of a boundary's numbers, for the DDL of a commit that starts right there


class SegmentCutter:
    """Turns stretches into segments, and keeps the cursor at the end of the last."""

    def __init__(
        self,
        start: Cursor,
        epoch: Epoch | None,
        rules: Rules,
        history: SchemaHistory,
        freshness: Freshness,
        confirm: Callable[[int], None],
    ) -> None:
        self._epoch, self._rules, self._history, self._freshness = epoch, rules, history, freshness
        self._confirm, self._state = confirm, start.state
        self.lsn, self.delivered = lsn_of(start.position), start.delivered
        self._described: dict[TableName, tuple[PgTable, str, Declared]] = {}

    @property
    def cursor(self) -> Cursor:
        return Cursor(self._position(self.lsn), self.delivered, self._state)

    def idle(self) -> Segment:
        """Return a segment that ends where the last one did."""
        return self._segment(self.lsn, self.delivered)

    def cut(self, stretch: Stretch) -> Iterator[Segment]:
        batch, end = stretch.batch, boundary(stretch.reached)
        if stretch.delivered and not self.delivered and (names := self._history.followable()):
            # No schema change can come between the parts of a transaction, and a later part may need any of these.
            yield from self._before(batch[:0], stretch.reached, names)
        while found := self._first_event(batch):
            lsn, names = found
            first, after = map(int, np.searchsorted(batch.commit_lsns, [lsn, lsn + 1]))
            yield from self._before(batch[:first], lsn, names)
            if names:
                batch = batch[first:]
                continue
            rest, emptied = yield from self._up_to_last_truncate(batch[first:after], lsn)
            if after == len(batch):
                yield self._last(rest, stretch, emptied)
                return
            batch = batch[after:]
            yield self._rows(rest, min(boundary(int(batch.commit_lsns[0])), end), schema_changes=emptied)
        yield self._last(batch, stretch)

    def settle(self, reached: int) -> Generator[Segment, None, bool]:
        """Send what is due between two transactions. Return whether a table that has waited is carried from here."""
        is_first = self.lsn == aligned(self.lsn)  # of a new slot. Nothing has been sent, so no gap is needed.
        if not is_first and self.lsn + 1 + _KEPT_FOR_A_TRANSACTION >= reached:
            return False
        history, at, end = self._history, self._position(self.lsn), self.lsn if is_first else self.lsn + 1
        names = history.due_at(reached, hastens=not is_first)
        history.settle(names, at, end)
        history.carry(arriving := history.arriving_at(reached), at, end)
        if names or arriving:
            yield self._segment(end, sends_ddl=not is_first)
        return any(arriving.values())

    def _first_event(self, batch: Batch) -> tuple[int, set[TableName]] | None:
        """Return the LSN of the first commit that needs tables settled before it, or that truncates a carried table."""
        numbers, firsts = np.unique(batch.subject_numbers, return_index=True)
        lsn, names = 0, set[TableName]()
        for first, number in sorted(zip(firsts.tolist(), numbers.tolist(), strict=True)):
            subject, commit_lsn = batch.subjects[number], int(batch.commit_lsns[first])
            if lsn and commit_lsn != lsn:
                break
            names |= self._history.due_before(subject, commit_lsn, may_follow=not self.delivered)
            lsn = commit_lsn if names or self._emptied_by(subject) else lsn
        return (lsn, names) if lsn else None

    def _before(self, earlier: Batch, lsn: int, names: set[TableName]) -> Iterator[Segment]:
        """Close the group before the commit at that LSN, and settle the tables there."""
        if not self.delivered and self.lsn < boundary(lsn):
            yield self._rows(earlier, boundary(lsn), precedes_ddl=True)
        if self.delivered or self.lsn + 1 >= lsn:
            self._history.settle(names, self._position(lsn))
        elif names:
            self._history.settle(names, self._position(self.lsn), self.lsn + 1)
            yield self._segment(self.lsn + 1)

    def _up_to_last_truncate(
        self, batch: Batch, lsn: int
    ) -> Generator[Segment, None, tuple[Batch, list[SchemaChange]]]:
        """Send one transaction in parts that each begin with a TRUNCATE. Return its last part, which is not sent."""
        truncates = [number for number in np.unique(batch.subject_numbers) if self._emptied_by(batch.subjects[number])]
        start, emptied = 0, list[SchemaChange]()
        for index in np.flatnonzero(np.isin(batch.subject_numbers, truncates)).tolist():
            if index:
                yield self._rows(batch[start:index], lsn, int(batch.ordinals[index]), emptied)
            sequence, time = 2 * int(batch.ordinals[index]) + 1, commit_time(int(batch.commit_times[index]))
            names, start = self._emptied_by(batch.subjects[batch.subject_numbers[index]]), index
            emptied = [SchemaChange(self._position(lsn), name, sequence=sequence, committed_at=time) for name in names]
        return batch[start:], emptied

    def _emptied_by(self, subject: Relation | frozenset[int]) -> list[TableName]:
        oids = () if isinstance(subject, Relation) else subject
        return sorted({table.name for table in map(self._history.table_of, oids) if table})

    def _last(self, batch: Batch, stretch: Stretch, emptied: Sequence[SchemaChange] = ()) -> Segment:
        if stretch.delivered:
            return self._rows(batch, stretch.reached, stretch.delivered, emptied)
        self._freshness.reached(stretch.reached)
        return self._rows(batch, max(self.lsn, boundary(stretch.reached)), schema_changes=emptied)

    def _rows(
        self,
        batch: Batch,
        lsn: int,
        delivered: int = 0,
        schema_changes: Sequence[SchemaChange] = (),
        precedes_ddl: bool = False,
    ) -> Segment:
        """Return a segment with the batch's rows, which ends at that LSN."""
        changes = [found for name, part in self._by_table(batch) if (found := self._changes_or_gap(name, *part))]
        if len(batch):
            self._state = {**self._state, LAST_COMMIT: [int(batch.commit_lsns[-1]), int(batch.commit_times[-1])]}
            if not delivered:
                self._freshness.passed_commit(int(batch.commit_times[-1]))
        return self._segment(lsn, delivered, changes, schema_changes, precedes_ddl)

    def _by_table(self, batch: Batch) -> Iterator[tuple[TableName, tuple[Batch, dict[int, Relation]]]]:
        """Yield the row changes of each carried table, with their relations by subject number."""
        relations = defaultdict[TableName, dict[int, Relation]](dict)
        for number in np.unique(batch.subject_numbers).tolist():
            if isinstance(subject := batch.subjects[number], Relation) and (
                table := self._history.table_of(subject.oid)
            ):
                relations[table.name][number] = subject
        table_numbers = np.full(len(batch.subjects), len(relations), np.int32)
        for table_number, of_table in enumerate(relations.values()):
            table_numbers[list(of_table)] = table_number
        of_message = table_numbers[batch.subject_numbers]
        order = np.argsort(of_message, kind="stable")
        bounds = np.searchsorted(of_message[order], np.arange(len(relations) + 1))
        for (name, of_table), start, end in zip(relations.items(), bounds, bounds[1:], strict=False):
            yield name, (batch[order[start:end]], of_table)

    def _changes_or_gap(self, name: TableName, batch: Batch, relations: dict[int, Relation]) -> Changes | None:
        try:
            with at_work_on(name):
                failpoint("postgres.decode", table=name)
                try:
                    return self._changes(name, batch, relations)
                except TableError:  # No message announces an enum's new label.
                    self._history.read_catalog(self.lsn)
                    return self._changes(name, batch, relations)
        except Exception as error:
            if blame(error) != "table":
                raise
            log.debug("Cannot decode the changes of %s:", name, exc_info=True)
            self._history.give_up(name, f"Capture could not decode its changes: {cause_of(error)}")
            self._history.settle([name], self._position(int(batch.commit_lsns[0])))
            return None

    def _changes(self, name: TableName, batch: Batch, relations: dict[int, Relation]) -> Changes:
        table, counts = self._history.carried(name), Counter[str]()
        if name not in self._described or self._described[name][0] is not table:
            columns = (Column(column, kind) for _, column, kind in landed_shape(table))
            self._described[name] = table, fingerprint(columns), declared_of(table, self._rules(name))
        _, columns_fingerprint, declared = self._described[name]
        layouts = {number: self._history.layout(table, relation) for number, relation in relations.items()}
        rows = decode_changes(batch, table, layouts, declared.key, self._epoch, counts)
        return Changes(name, columns_fingerprint, declared.key, rows, counts, declared=declared)

    def _segment(
        self,
        lsn: int,
        delivered: int = 0,
        changes: Sequence[Changes] = (),
        schema_changes: Sequence[SchemaChange] = (),
        precedes_ddl: bool = False,
        sends_ddl: bool = True,
    ) -> Segment:
        news, self.lsn, self.delivered = self._history.take_news(), lsn, delivered
        return Segment(
            tuple(changes),
            tuple(news.gaps.values()) if sends_ddl else (),
            self.cursor,
            self._freshness.complete_through,
            definitions=news.definitions,
            schema_changes=(*news.schema_changes, *schema_changes) if sends_ddl else (),
            precedes_ddl=precedes_ddl,
            derivations=tuple(news.derivations),
            acknowledge=partial(self._confirm, lsn) if not delivered else lambda: None,
        )

    def _position(self, lsn: int) -> Position:
        return position_at(lsn, self._epoch)
