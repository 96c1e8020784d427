"""Turns the messages of one Kafka transaction into changes, in the order of the source's log."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from operator import itemgetter
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from lakeflow_cdc.model.errors import ConfigError
from lakeflow_cdc.model.log.cascades import Cause
from lakeflow_cdc.model.log.children import Children, Reached
from lakeflow_cdc.model.log.position import TRANSACTION_LENGTH, Position
from lakeflow_cdc.model.log.segment import BEFORE, DELETE, MAJOR, MINOR, NEW, OLD, SEQUENCE, UNCHANGED, UPDATE, Gap
from lakeflow_cdc.model.names import REJECTS, Selection, TableName
from lakeflow_cdc.model.schema.source_types import Declared, Dialect
from lakeflow_cdc.model.schema.table import COMMITTED_AT, OP, RESERVED_PREFIX, TEXT_PREFIX
from lakeflow_cdc.model.text.globs import may_match_in
from lakeflow_cdc.model.text.wire_values import MICROSECOND
from lakeflow_cdc.subscribe.cascades import cascade_of, reason_for
from lakeflow_cdc.subscribe.catalog import StoredCatalog
from lakeflow_cdc.subscribe.change import Change, Op, Row, without_null_texts
from lakeflow_cdc.subscribe.masking import SubscriberMasks
from lakeflow_cdc.topic.messages import (
    CascadeTrackingHeader,
    ChangeOrder,
    GapHeader,
    Header,
    Heartbeat,
    ParentChangesHeader,
    RowsHeader,
    SchemaChangeHeader,
    ValueHeader,
    decode_rows,
    decode_statements,
)

ANY = "*"
_ROWS_AT_A_TIME, _ROWS_OF_A_UNIT_AT_A_TIME = 500, 10_000
_INCLUDED = "The pipeline includes it from here on. No change tells what happened to it while it was left out."
_LEFT_OUT = "The pipeline leaves it out from here on, so no change will tell what happens to it."
Unit = Sequence[tuple[Header, bytes]]
_Header = TypeVar("_Header", bound=ValueHeader)


@dataclass(frozen=True)
class ChangeDecoder:
    """Decodes one source's messages for one consumer. A unit is the messages of one Kafka transaction."""

    source: str
    selections: tuple[Selection, ...]  # the file's, and then the consumer's own. A table must be in all.
    finish: Callable[[pa.Table], pa.Table]
    catalog: StoredCatalog
    hidden: SubscriberMasks
    follows_cascades: Callable[[TableName], bool]
    dialect: Dialect

    def changes(self, unit: Unit) -> Iterator[tuple[ChangeOrder, Change]]:
        """Yield the unit's changes in order, each with its sort key. The caller marks the bounds of transactions."""
        rows = [(header, pieces) for header, pieces in _values(unit, RowsHeader) if self.wants(header.table)]
        share = min(_ROWS_AT_A_TIME, _ROWS_OF_A_UNIT_AT_A_TIME // max(len(rows), 1) + 1)
        per_table = (self._images(header, b"".join(pieces), share) for header, pieces in rows)
        images = heapq.merge(*per_table, key=itemgetter(0))
        last, statements = unit[-1]
        if isinstance(last, Heartbeat) and (
            statements
            or any(isinstance(header, GapHeader | SchemaChangeHeader | CascadeTrackingHeader) for header, _ in unit)
        ):
            self.catalog.renew(last.position)
        others = (self._inclusions(last), self._events(unit), *self._cascades(unit))
        return heapq.merge(*others, self._paired(images), key=itemgetter(0))

    def children(self) -> set[TableName]:
        """Return the wanted tables into which foreign keys cascade at present."""
        return set(filter(self._wants_cascades, self.catalog.children.names))

    def declared_now(self, name: TableName) -> Declared:
        """Return the table's current source types, for messages that do not carry them."""
        declared = self.catalog.declared(name)
        return declared.without(self.hidden.among(name, declared.types, declared.generated))

    def change(self, name: TableName, op: Op, position: str, time: datetime | None, **more: Any) -> Change:
        transaction = position[: TRANSACTION_LENGTH - 1]
        return Change(
            self.source, str(name), op, position, time, transaction, _name=name, _dialect=self.dialect, **more
        )

    def wants(self, name: TableName) -> bool:
        """Return whether the consumer wants the table.

        For a name with ANY, return whether it may want any such table.
        """
        if name.table != ANY:
            return name.table != REJECTS and all(name in selection for selection in self.selections)
        return name.database == ANY or all(
            any(may_match_in(glob, name.database) for glob in selection.include) for selection in self.selections
        )

    def _wants_cascades(self, name: TableName) -> bool:
        return self.wants(name) and self.follows_cascades(name)

    def _images(
        self, header: RowsHeader, value: bytes, at_a_time: int
    ) -> Iterator[tuple[ChangeOrder, Any, Any, Row, TableName, Declared]]:
        """Yield each row image of a message, with its sort key, op, commit time, table and source types."""
        stored = decode_rows(value)
        declared = Declared.of(stored) or self.declared_now(header.table)
        generated = self.catalog.declared(header.table).generated if self.hidden.has_any(header.table) else ()
        rows = self.finish(self.hidden.rows(header.table, stored, generated))
        names = [name for name in rows.column_names if not name.startswith(RESERVED_PREFIX)]
        texts = [name for name in rows.column_names if name.startswith(TEXT_PREFIX)]
        declared = declared.without(self.hidden.among(header.table, names, generated)).completed(
            rows.select(names).schema, self.dialect
        )
        rows = _padded(rows, declared)
        # Arrow takes longer to make a datetime with a zone than to make all the other values of a row.
        times = rows[COMMITTED_AT]
        epoch = pa.scalar(0, times.type).as_py()
        rows = rows.set_column(rows.schema.get_field_index(COMMITTED_AT), COMMITTED_AT, times.cast(pa.int64()))
        for batch in rows.to_batches(at_a_time):
            for row in batch.to_pylist():
                order = (row.pop(MAJOR), row.pop(MINOR), row.pop(SEQUENCE), 0)
                for name in row.pop(UNCHANGED, None) or ():
                    row.pop(name, None)
                without_null_texts(row, texts)
                time = None if (micros := row.pop(COMMITTED_AT)) is None else epoch + micros * MICROSECOND
                yield order, row.pop(OP), time, row, header.table, declared

    def _paired(
        self, images: Iterable[tuple[ChangeOrder, Any, Any, Row, TableName, Declared]]
    ) -> Iterator[tuple[ChangeOrder, Change]]:
        """Turn row images into changes. An update is two consecutive images."""
        old = None
        for order, op, time, row, name, declared in images:
            if op == BEFORE:
                old = row
                continue
            before, after = (row, None) if op == DELETE else (old if op == UPDATE else None, row)
            position = Position(*order[:2]).of_change(order[2])
            yield order, self.change(name, op, position, time, before=before, after=after, _declared=declared)

    def _events(self, unit: Unit) -> list[tuple[ChangeOrder, Change]]:
        """Return the unit's DDL and gaps. A statement and its schema change or gap for a table become one change.

        They come before the rows at their position, except for a TRUNCATE that has a sequence among those rows.
        """
        by_table: dict[tuple[Position, int, TableName], dict[str, Any]] = {}

        def event_at(
            position: Position, database: str | None, table: str | None, op: Op, sequence: int = 0
        ) -> dict[str, Any]:
            name = TableName(database or ANY, table or ANY)
            return by_table.setdefault((position, sequence, name), {"op": op, "time": None})

        statements: set[Position] = set()
        for header, value in reversed(unit):  # the heartbeat first
            if isinstance(header, Heartbeat):
                for ddl in decode_statements(value):
                    statements.add(ddl.position)
                    hides = any(
                        table and self.hidden.has_any(TableName(database, table)) for database, table in ddl.reach
                    )
                    text = None if hides else ddl.text
                    for database, table in ddl.reach:
                        event_at(ddl.position, database, table, "ddl").update(ddl=text, time=ddl.time)
            elif isinstance(header, SchemaChangeHeader):
                schema_change = header.schema_change
                statements.add(schema_change.position)
                table_name, sequence = schema_change.table, schema_change.sequence or 0
                event = event_at(schema_change.position, table_name.database, table_name.table, "ddl", sequence)
                if schema_change.empties:
                    event.update(op="t", time=schema_change.committed_at or event["time"])
                elif schema_change.deleted:
                    event["reason"] = schema_change.deleted.reason
            elif isinstance(header, GapHeader) and header.gap.is_creation:
                event_at(header.gap.position, header.gap.database, header.gap.table, "ddl")
            elif isinstance(header, GapHeader) and (gap := header.gap).direct:
                op: Op = "ddl" if gap.position in statements else "gap"
                event_at(gap.position, gap.database, gap.table, op)["reason"] = gap.reason
        events = [
            (
                (position.major, position.minor, sequence, index - len(by_table)),
                self.change(name, position=position.of_change(sequence), **fields),
            )
            for index, ((position, sequence, name), fields) in enumerate(sorted(by_table.items(), key=itemgetter(0)))
            if self.wants(name)
        ]
        gaps = [header.gap for header, _ in unit if isinstance(header, GapHeader)]
        return sorted([*events, *self._cascaded_gaps(gaps)], key=itemgetter(0))

    def _cascaded_gaps(self, gaps: Iterable[Gap]) -> Iterator[tuple[ChangeOrder, Change]]:
        """Yield a gap for each table into which a table with a gap cascades."""
        by_child = {(gap.position, name): gap for gap in gaps for name in self._children_of(gap)}
        for index, ((position, name), gap) in enumerate(sorted(by_child.items(), key=itemgetter(0)), 1):
            if self._wants_cascades(name):
                parent = TableName(gap.database or ANY, gap.table or ANY)
                reason = f"Changes to {parent} cascade into {name}, and the log does not tell them. {gap.reason}"
                change = self.change(name, "gap", position.sortable, None, reason=reason, _is_indirect=True)
                yield (position.major, position.minor, 0, index), change

    def _children_of(self, gap: Gap) -> Iterable[TableName]:
        if gap.children is not None:
            return gap.children
        return self.catalog.children.below(gap) if gap.cascades else ()  # an earlier release did not list them

    def _inclusions(self, last: Header) -> Iterator[tuple[ChangeOrder, Change]]:
        """Yield a gap for each table that capture began or ceased to include in this group."""
        if not isinstance(last, Heartbeat):
            return
        reasons: dict[tuple[Position, TableName], str] = {}
        for earlier, period in pairwise(last.periods):
            if last.after <= period.since < last.position:
                names = self.catalog.tables(last.position)
                changed = [name for name in names if (name in earlier.selection) != (name in period.selection)]
                if earlier.selection == self.selections[0]:
                    self._require_none_new(changed, period.selection)
                for name in filter(self.wants, changed):
                    reasons[period.since, name] = _INCLUDED if name in period.selection else _LEFT_OUT
        for index, ((since, name), reason) in enumerate(sorted(reasons.items())):
            gap = self.change(name, "gap", since.sortable, None, reason=reason)
            yield (since.major, since.minor, -1, index), replace(gap, transaction=f"{gap.transaction} include")

    def _require_none_new(self, names: Iterable[TableName], selection: Selection) -> None:
        """Raise if `selection` adds a wanted table.

        This process has the older file, and would skip that table's changes.
        """
        newer = replace(self, selections=(selection, *self.selections[1:]))
        if new := [name for name in names if newer.wants(name) and self.catalog.is_included(name)]:
            raise ConfigError(
                f"Capture now includes {min(new)}, which this process's pipeline file does not. Start it again with "
                "capture's file. It goes on where it stopped."
            )

    def _cascades(self, unit: Unit) -> Iterator[Iterator[tuple[ChangeOrder, Change]]]:
        count = 0  # numbers the changes that one parent row causes
        for header, pieces in _values(unit, ParentChangesHeader):
            parent_changes = decode_rows(b"".join(pieces))
            reached = (Children.of(parent_changes) or self.catalog.children).reached_by(header.cause)
            for index, child in enumerate(reached, count + 1):
                if self._wants_cascades(child.key.table):
                    yield self._cascade(header.cause, parent_changes, child, index)
            count += len(reached)

    def _cascade(
        self, cause: Cause, parent_changes: pa.Table, reached: Reached, index: int
    ) -> Iterator[tuple[ChangeOrder, Change]]:
        """Yield a gap in the child for each parent change. Each gap sorts just after the change to the parent's row."""
        key, first, declared = reached.key, reached.first, self.catalog.declared(cause.table)
        names = _spelt(cause.columns, declared)
        referred = _spelt(key.parent_columns, self.catalog.declared(key.parent))
        fields = {"reason": reason_for(cause, names, reached), "_is_indirect": True}
        # The parent's key is also the value of the columns that refer to it.
        is_hidden = any(
            self.hidden.among(table, columns, self.catalog.declared(table).generated)
            for table, columns in ((cause.table, names), (first.table, first.columns))
        )
        for batch in parent_changes.to_batches(_ROWS_AT_A_TIME):
            sides = (pa.table(batch[side].flatten()[: len(names)], names=names) for side in (OLD, NEW))
            old_keys, new_keys = (_padded(side, declared).to_pylist() for side in sides)
            coordinates = zip(
                *(batch[name].to_pylist() for name in (MAJOR, MINOR, SEQUENCE, COMMITTED_AT)), strict=True
            )
            for (major, minor, sequence, time), old, new in zip(coordinates, old_keys, new_keys, strict=True):
                after = new if cause.event == "update" else None
                cascade = None if is_hidden else cascade_of(cause, old, after, reached, referred)
                position = Position(major, minor).of_change(sequence)
                change = self.change(key.table, "gap", position, time, cascade=cascade, **fields)
                yield (major, minor, sequence, index), change


def _values(unit: Unit, kind: type[_Header]) -> Iterator[tuple[_Header, list[bytes]]]:
    """Yield each header of that kind, with all the pieces of its value."""
    for index, (header, _) in enumerate(unit):
        if isinstance(header, kind) and not header.piece:
            yield header, [value for _, value in unit[index : index + header.pieces]]


def _padded(rows: pa.Table, declared: Declared) -> pa.Table:
    """Restore the leading zeros of ZEROFILL columns, which the log leaves out."""
    for index, (name, arrow_type) in enumerate(zip(rows.column_names, rows.schema.types, strict=True)):
        if (kind := declared.types.get(name)) and kind.zerofill and kind.size and pa.types.is_string(arrow_type):
            rows = rows.set_column(index, name, pc.ascii_lpad(rows[index], kind.size + bool(kind.scale), "0"))
    return rows


def _spelt(names: Iterable[str], declared: Declared) -> list[str]:
    """Return the names as the table spells them. A foreign key has its parent's columns in lower case."""
    spelt = {name.lower(): name for name in declared.types}
    return [spelt.get(name, name) for name in names]
