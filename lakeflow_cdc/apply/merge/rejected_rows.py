"""Keeps one route's rejected rows in a table of their own, which mirrors the source's rows that cannot land."""

import uuid
from collections.abc import Iterable
from dataclasses import replace

from pyspark.sql import DataFrame

from lakeflow_cdc.apply.merge import modes
from lakeflow_cdc.context import Context
from lakeflow_cdc.control.rejects import RejectRecord, RejectRecords, RejectsVersion
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.model.errors import OutdatedError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import REJECTS, Route, TableName
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.schema.table import RESERVED_COLUMNS, Column, TableSchema
from lakeflow_cdc.model.state.copy import STAGING_DATABASE, Copy
from lakeflow_cdc.rules.expressions import FAILING, empty_frame
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log

MERGES_PER_TABLE = 100  # The rows then move to a new table, so that no maintenance is needed.


def schema_of(copy: Copy) -> TableSchema:
    """Return the schema of the copy's rejected rows: the masked columns, and the expression that fails."""
    return replace(copy.masked, columns=(*copy.masked.columns, Column(FAILING, "string")))


def drop_rejects(context: Context, routes: Iterable[Route]) -> None:
    """Delete the routes' rejected rows. No step of those routes may be running."""
    RejectRecords.of(context.config).clear(routes, lambda name: context.lake.table(name).drop())


def step_name(start: Position, end: Position) -> str:
    return f"{start.sortable} {end.sortable}"


def _overlaps(earlier: str, later: str) -> bool:
    """Return whether the earlier step ended after the later one starts. A swap and a rewrite have no such names."""
    end, (start, is_span, _) = earlier.partition(" ")[2], later.partition(" ")
    return bool(is_span) and end > start


class RejectedRows:
    """A route's rejected rows, as one step sees them. A repeated step starts from the same rows as the first time."""

    def __init__(self, context: Context, route: Route, record: RejectRecord | None, step: str | None = None) -> None:
        self._context, self._step, self.record = context, step, record or RejectRecord(route, "")
        # A step that fails may be repeated with an earlier end.
        self._was_begun = self.is_written or _overlaps(self.record.step or "", step or "")
        self._start = self.record.before if self._was_begun else self.record.current

    @classmethod
    def of(cls, context: Context, route: Route, step: str | None = None) -> "RejectedRows":
        return cls(context, route, RejectRecords.of(context.config).read([route]).get(route), step)

    @property
    def is_written(self) -> bool:
        """Whether the step has changed the rows already."""
        return self._step is not None and self.record.step == self._step

    @property
    def count(self) -> int:
        """The number of rows before the step."""
        return self._start.rows if self._start else 0

    def read(self, copy: Copy) -> DataFrame:
        """Return the rows before the step."""
        if not self._start:
            return empty_frame(self._context.lake.session(), schema_of(copy).landed_columns)
        return modes.aligned(self.read_as_stored(), schema_of(copy))

    def read_as_stored(self) -> DataFrame:
        """Return the rows before the step, of which there must be some, in the columns that they were written with."""
        assert self._start
        return self._table(self._start).read(self._start.version)

    def read_written(self, copy: Copy) -> DataFrame:
        """Return the rows as they are now, which may be after the step."""
        return RejectedRows(self._context, copy.route, self.record).read(copy)

    def merge(self, changes: DataFrame, copy: Copy) -> None:
        """Merge the changes, which are as `LakeTable.merge` takes them."""
        schema, start = schema_of(copy), self._start
        names = [column.name for column in schema.landed_columns]
        # A later version has the changes of an attempt that was not recorded, or that has been undone.
        is_latest = start and self._table(start).version() == start.version
        if start and is_latest and start.merges < MERGES_PER_TABLE and self.read_as_stored().columns == names:
            name, merges = start.table, start.merges
        else:
            name, merges = self._new_table(self.read(copy) if start else None, schema, copy), 0
        self._context.lake.table(name).merge(modes.aligned(changes, schema), schema, {})
        self._commit(name, copy, self._step, merges + 1)

    def replace(self, rows: DataFrame, copy: Copy, rewrite_id: str | None = None) -> None:
        """Replace the rows. They go into a new table, so nothing of the old rows is left once the step is over.

        A rewrite keeps no earlier rows for a repeat. Its id shows under which mask the rows are.
        """
        self._commit(self._new_table(rows, schema_of(copy), copy), copy, self._step or rewrite_id)

    def purge(self, copy: Copy) -> None:
        """Leave nothing but the rows before the step. If the step has written, that is undone."""
        if not self._start:
            self.clear()
            return
        rows = self.read_as_stored()
        columns = tuple(Column(*column) for column in rows.dtypes if Column(*column) not in RESERVED_COLUMNS)
        name = self._new_table(rows, replace(copy.masked, columns=columns), copy)
        version = RejectsVersion(name, self._context.lake.table(name).version(), self.count)
        step = None if self._was_begun else self.record.step
        self._write(replace(self.record, current=version, step=step, before=None))

    def begin_step(self) -> None:
        """Drop what the last step started from, or undo an attempt at this step that had another end."""
        if not self.is_written:
            step = None if self._was_begun else self.record.step
            self._write(replace(self.record, current=self._start, step=step, before=None))

    def end_step(self) -> None:
        """Drop all but the current rows. A repeat of the step that made them then starts from no rows."""
        self._write(replace(self.record, before=None))

    def clear(self) -> None:
        self._write(replace(self.record, current=None, step=None, before=None))

    def _table(self, version: RejectsVersion) -> LakeTable:
        if not (table := self._context.lake.table(version.table)).exists():
            raise OutdatedError(f"The table of its rejected rows, {table.display_name}, was removed.")
        return table

    def _new_table(self, rows: DataFrame | None, schema: TableSchema, copy: Copy) -> TableName:
        config, database = self._context.config, copy.route.target.database
        if copy.rule.where:  # A row on which `where` fails may be one that it was to hide.
            database = STAGING_DATABASE
            if config.sink.path:
                (Folder.of(config, config.sink.path) / database).make_private()
        name = TableName(database, f"{REJECTS}_{uuid.uuid4().hex}")
        self.record = replace(self.record, tables=(*self.record.tables, name))
        RejectRecords.of(config).write(self.record)
        table = self._context.lake.table(name)
        table.create(schema, copy.owner, Layout())
        if rows is not None:
            table.append(modes.aligned(rows, schema), "")
        return name

    def _commit(self, name: TableName, copy: Copy, step: str | None, merges: int = 0) -> None:
        table, earlier = self._context.lake.table(name), self.record.rows
        rows = table.read(version := table.version()).count()
        failpoint("rejects.written", table=copy.route)
        current, before = RejectsVersion(name, version, rows, merges), self._start if self._step else None
        self._write(RejectRecord(copy.route, copy.id, current if rows else None, step, before, self.record.tables))
        failpoint("rejects.recorded", table=copy.route)
        if rows > earlier:
            log.warning("%s has more rejected rows: %s in all. See %s", copy.route, f"{rows:,}", REJECTS)

    def _write(self, record: RejectRecord) -> None:
        """Write the record, and drop the tables that it no longer uses."""
        records = RejectRecords.of(self._context.config)
        used = {version.table for version in (record.current, record.before) if version}
        if record != self.record:
            records.write(record)
        if unused := set(record.tables) - used:
            for name in unused:
                self._context.lake.table(name).drop()
            records.write(record := replace(record, tables=tuple(sorted(used))))
        self.record = record
