"""Works out what one statement does to the tables whose definitions are known."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from lakeflow_cdc.model.log.deletions import Deletion
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.log.segment import Gap, GapKind
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.binlog.table_errors import cause_for_table
from lakeflow_cdc.sources.mysql.checks.table import TRANSACTIONAL
from lakeflow_cdc.sources.mysql.ddl import altering, partitions, shadows
from lakeflow_cdc.sources.mysql.ddl.altering import TableEdit
from lakeflow_cdc.sources.mysql.ddl.clauses import Clauses
from lakeflow_cdc.sources.mysql.ddl.context import Server
from lakeflow_cdc.sources.mysql.ddl.forms import Alter, CopyingTrigger, Create, Drop, Rename, Repair, Truncate
from lakeflow_cdc.sources.mysql.ddl.partitions import Repartition
from lakeflow_cdc.sources.mysql.ddl.shadows import Shadow
from lakeflow_cdc.sources.mysql.ddl.statements import Statement
from lakeflow_cdc.sources.mysql.ddl.words import NotUnderstoodError
from lakeflow_cdc.sources.mysql.schema.definition import MySqlTable
from lakeflow_cdc.sources.mysql.schema.foreign_keys import named_keys, with_foreign_keys
from lakeflow_cdc.telemetry.failpoints import failpoint


@dataclass
class Effects:
    """The definitions and shadow tables after a statement, and what the statement did to each table's rows."""

    tables: dict[TableName, MySqlTable]  # every definition that is known after the statement
    shadows: dict[TableName, Shadow]
    edits: dict[TableName, TableEdit] = field(default_factory=dict)
    copied_rows: dict[TableName, int] = field(default_factory=dict)  # for the edits that were made through a shadow
    emptied: set[TableName] = field(default_factory=set)
    deleted: dict[TableName, Deletion] = field(default_factory=dict)
    created: set[TableName] = field(default_factory=set)
    gaps: list[Gap] = field(default_factory=list)


def effects_of(
    statement: Statement,
    position: Position,
    tables: Mapping[TableName, MySqlTable],
    known_shadows: Mapping[TableName, Shadow],
    server: Server,
) -> Effects:
    """Return a statement's effects. If it cannot be followed, each table that it names gets a gap."""
    try:
        for name in filter(statement.touches, tables):
            failpoint("capture.ddl", table=name)
        return _Attempt(statement, position, Effects(dict(tables), dict(known_shadows)), server).follow()
    except NotUnderstoodError:
        failure = statement.failure
    except Exception as error:
        failure = cause_for_table(error)
    return _Attempt(statement, position, Effects(dict(tables), dict(known_shadows)), server).give_up(failure)


@dataclass(frozen=True)
class _Attempt:
    """One attempt to apply a statement. Its methods change `effects` in place."""

    statement: Statement
    position: Position
    effects: Effects
    server: Server

    def follow(self) -> Effects:
        effects = self.effects
        match self.statement.form:
            case Create() as form:
                self._create(form)
            case Alter() as form:
                self._alter(form)
            case Rename(pairs):
                self._rename(pairs)
            case Truncate(table):
                effects.emptied.add(table)
                self._distrust_shadows(table)
            case Repair(tables):
                if not all(map(self._keeps_rows_in_repair, tables)):
                    self._gap_all("recopy", "REPAIR TABLE may have changed its rows.")
            case Drop():
                self._gap_all("dropped", f"{self.statement.summary} removed it from MySQL.", cascades=False)
            case CopyingTrigger(table):
                effects.shadows |= {
                    name: replace(shadow, is_copy=True)
                    for name, shadow in effects.shadows.items()
                    if shadow.of == table
                }
            case _:
                raise NotUnderstoodError
        return effects

    def give_up(self, failure: str | None) -> Effects:
        """Return the effects of a statement that cannot be followed.

        `failure` is the error's cause, if there was one.
        """
        statement = self.statement
        blames_form = statement.form is None or any(map(statement.redefines, self.effects.tables))
        why = "in a form that is not understood" if blames_form else "and its definition before that is not known"
        self._gap_all(
            "replaced" if statement.summary == "CREATE TABLE" else "recopy",
            f"{statement.summary} was run on it" + (f". {failure}" if failure else f", {why}."),
        )
        return self.effects

    def _gap_all(self, kind: GapKind, reason: str, cascades: bool = True) -> None:
        """Record a gap for every table that the statement names, and forget the definitions that it may change."""
        statement, effects = self.statement, self.effects
        effects.gaps += [Gap(self.position, reason, *reach, kind, cascades) for reach in statement.reach]
        for name, table in list(effects.tables.items()):
            # A child's definition names its parent's columns.
            if any(map(statement.redefines, [name, *(key.parent for key in table.foreign_keys if cascades)])):
                del effects.tables[name]
            if statement.touches(name):
                self._distrust_shadows(name)

    def _gap(self, name: TableName, kind: GapKind, reason: str) -> None:
        self.effects.gaps.append(Gap(self.position, reason, name.database, name.table, kind, cascades=False))

    def _distrust_shadows(self, name: TableName) -> None:
        """Stop treating the table as a shadow, and stop treating any table as its shadow."""
        self.effects.shadows = {
            shadow_name: shadow
            for shadow_name, shadow in self.effects.shadows.items()
            if name not in (shadow_name, shadow.of)
        }

    def _definition(self, name: TableName) -> MySqlTable:
        if name not in self.effects.tables:
            raise NotUnderstoodError
        return self.effects.tables[name]

    def _keeps_rows_in_repair(self, name: TableName) -> bool:
        """Return whether REPAIR keeps the table's rows. InnoDB at most moves a row to its right partition."""
        return name in self.effects.tables and self.effects.tables[name].engine == TRANSACTIONAL

    def _create(self, form: Create) -> None:
        effects = self.effects
        if form.if_missing:  # the statement is logged even if it did nothing, so the catalog must decide
            return
        if isinstance(form.parts, TableName):
            table = replace(self._definition(form.parts), name=form.table, foreign_keys=(), constraint_names=())
        else:
            table = altering.create(form.table, form.parts, self.statement.query, self.server)
        effects.tables[form.table] = table
        if isinstance(form.parts, Clauses):
            self._repartition(form.table, form.parts.repartition)
        effects.created.add(form.table)
        self._distrust_shadows(form.table)
        for original in (effects.tables[name] for name in shadows.originals(form.table) if name in effects.tables):
            if shadow := shadows.begun(table, original):
                effects.shadows.setdefault(form.table, shadow)

    def _alter(self, form: Alter) -> None:
        name, clauses, effects = form.table, form.clauses, self.effects
        if clauses.loses_rows == "REPAIR PARTITION" and self._keeps_rows_in_repair(name):
            clauses = replace(clauses, loses_rows=None)
        if clauses.loses_rows:  # EXCHANGE PARTITION names a second table
            if clauses.redefine:
                raise NotUnderstoodError
            if not (clauses.repartition and self._remove_rows(name, clauses.repartition, clauses.algorithm)):
                self._gap_all("recopy", f"{clauses.loses_rows} changed its rows.", cascades=False)
        elif replace(clauses, name=None).redefine or name in effects.shadows:
            shadow, before, query = effects.shadows.get(name), self._definition(name), self.statement.query
            # The tools copy with INSERT IGNORE, which makes any value fit.
            query = replace(query, strict=False, keeps_zeros=False) if shadow else query
            edit = altering.alter(before, clauses, query, self.server)
            effects.tables[name], effects.edits[name] = edit.table, edit
            self._redirect(name, name, edit.new_names)
            self._distrust_shadows(name)
            if shadow and (shadow := shadows.altered(shadow, before, clauses, edit)):
                effects.shadows[name] = shadow
            if edit.loss:
                self._gap(name, "recopy", effects.edits.pop(name).loss or "")
        self._repartition(name, clauses.repartition)
        if clauses.name and clauses.name != name:
            self._rename(((name, clauses.name),))

    def _remove_rows(self, name: TableName, change: Repartition, algorithm: str) -> bool:
        """Record which rows a partition clause removes. Return False if that cannot be worked out."""
        effects = self.effects
        if change.clause == "DROP PARTITION" and self._is_by_copy(algorithm):
            return False  # the server then moves the rows into the next partition
        if change.empties:
            effects.emptied.add(name)
        elif name in effects.tables and (deletion := change.deletion(effects.tables[name], self.statement.query)):
            effects.deleted[name] = deletion
        else:
            return False
        self._distrust_shadows(name)
        return True

    def _is_by_copy(self, algorithm: str) -> bool:
        return self.server.alters_by_copy() if algorithm == "default" else algorithm == "copy"

    def _repartition(self, name: TableName, change: Repartition | None) -> None:
        if change and (table := self.effects.tables.get(name)):
            partitioning = partitions.repartitioned(table, change, self.statement.query, self.server)
            self.effects.tables[name] = replace(table, partitioning=partitioning)
            if change.may_leave_rows_out(table, partitioning):  # the server removes such rows, or misplaces them
                self.effects.tables[name] = replace(table, partitioning=partitioning, has_misplaced_rows=True)
                self._gap_all("recopy", f"{change.clause} changed its rows.", cascades=False)

    def _rename(self, pairs: tuple[tuple[TableName, TableName], ...]) -> None:
        """Apply the renames in order. A shadow table that takes its original's name counts as an ALTER."""
        effects, before = self.effects, dict(self.effects.tables)
        # By new name, the table's earlier name. None for a name that is left free.
        holders: dict[TableName, TableName | None] = {}
        for old, new in pairs:
            holders[new], holders[old] = holders.get(old) or old, None
            effects.tables.pop(new, None)
            if table := effects.tables.pop(old, None):
                # The server renames the constraints that it named itself.
                keys = [("" if "_ibfk_" in label else label, key) for label, key in named_keys(table)]
                effects.tables[new] = with_foreign_keys(replace(table, name=new), keys)
            self._redirect(old, new, {})
        known_shadows = dict(effects.shadows)
        for name, earlier in ((name, earlier) for name, earlier in holders.items() if earlier != name):
            effects.edits.pop(name, None)
            self._distrust_shadows(name)
            shadow = known_shadows.get(earlier) if earlier else None
            if shadow and shadow.of == name and (edit := shadows.swapped(shadow, effects.tables[name], before[name])):
                effects.edits[name], effects.copied_rows[name] = edit, shadow.rows
            elif earlier is None:
                self._gap(name, "dropped", "It was renamed in MySQL.")
            elif name in shadows.originals(earlier):
                self._gap(name, "recopy", f"{earlier} took its place, and may hold other rows than ALTER would leave.")
            else:
                self._gap(name, "replaced", f"{earlier} took its name.")

    def _redirect(self, old: TableName, new: TableName, columns: Mapping[str, str]) -> None:
        """Make foreign keys follow their parent, and its columns, to their new names."""
        for name, table in self.effects.tables.items():
            if any(key.parent == old for key in table.foreign_keys):
                keys = []
                for label, key in named_keys(table):
                    referenced = tuple(columns.get(column, column) for column in key.parent_columns)
                    keys.append(
                        (label, replace(key, parent=new, parent_columns=referenced) if key.parent == old else key)
                    )
                self.effects.tables[name] = with_foreign_keys(table, keys)
