"""Removes from a segment what the rules hide, before any of the segment is sent.

A column is sent in the least hidden form that one of its table's targets needs. Apply hides the rest.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from lakeflow_cdc.capture.isolation import map_or_gap
from lakeflow_cdc.config.watch import require_current
from lakeflow_cdc.model.error_policy import blame
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.derivations import Derivation, extended
from lakeflow_cdc.model.log.schema_change import Origin, SchemaChange
from lakeflow_cdc.model.log.segment import Changes, Ddl, ParentChanges, Segment
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.rules.masks import FORMS, LETTERS, Hiding, Mask, hides_more, least_hidden, possible_renames
from lakeflow_cdc.model.schema.source_types import Declared
from lakeflow_cdc.model.schema.table import RESERVED_PREFIX, Generated
from lakeflow_cdc.rules.inheritance import SourceRules
from lakeflow_cdc.rules.masking import Masker, key_id
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.topic.messages import DerivedTable, MaskedColumns
from lakeflow_cdc.topic.positions import Positions

Forms = dict[str, Hiding | None]
_NOT_HIDDEN, _WITHHELD = "Capture could not apply its rules", "A rule hides the columns that they go by."


class SegmentMasker:
    """Masks segments, and follows hidden columns through renames. Capture must commit `unsaved` with each segment."""

    def __init__(
        self,
        rules: SourceRules,
        masker: Masker,
        declared_in: Callable[[str], Declared],
        saved: Positions,
        missed_log: bool = False,
    ) -> None:
        """With `missed_log`, a table that is new since `saved` may have been derived from any other table."""
        self._rules, self._masker, self._declared_in = rules, masker, declared_in
        self._masks_of = cache(rules.masks_of)
        self._masked_columns = {record.table: record for record in saved.masked_columns}
        self._provenance = dict(saved.provenance)
        self._generated: dict[TableName, Generated] = {}
        self._unlearnt: dict[TableName, str] = {}  # the definitions that could not be read
        self._earlier_tables = set(saved.definitions) if missed_log else None
        self.unsaved: dict[bytes, MaskedColumns | DerivedTable] = {}

    def learn(self, definitions: Mapping[TableName, str | None]) -> None:
        """Record the tables' columns, since DDL may rename or drop one before its table has had a single change."""
        for table, text in definitions.items():
            self._unlearnt.pop(table, None)
            if text:
                self._unlearnt[table] = text
                try:
                    self._require_learnt(table)
                except Exception as error:  # the table's next change raises it again, which costs a new copy
                    if blame(error) != "table":
                        raise

    def hide(self, segment: Segment) -> Segment:
        """Return the masked segment. A part that cannot be masked becomes a gap."""
        require_current(self._rules.config)
        self._track_derivations(segment)
        gaps = list(segment.gaps)
        schema_changes = map_or_gap(segment.schema_changes, self._schema_change, gaps, _NOT_HIDDEN)
        changes = map_or_gap(segment.changes, self._changes, gaps, _NOT_HIDDEN)
        self.learn(segment.definitions)
        parent_changes = map_or_gap(segment.parent_changes, self._parent_changes, gaps, _NOT_HIDDEN)
        statements = tuple(map(self._statement, segment.statements))
        return replace(
            segment,
            schema_changes=schema_changes,
            changes=changes,
            parent_changes=parent_changes,
            gaps=tuple(gaps),
            statements=statements,
        )

    def _require_learnt(self, table: TableName) -> None:
        """Parse the table's pending definition. Nothing is sent until it is known which columns reveal a hidden one."""
        if table in self._unlearnt and self._has_masks(table):
            declared = self._declared_in(self._unlearnt[table])
            self._generated[table] = declared.generated
            self._forms(table, list(declared.types))
        self._unlearnt.pop(table, None)

    def _track_derivations(self, segment: Segment) -> None:
        """Record which tables the segment's new tables were derived from."""
        derivations = list(segment.derivations)
        if self._earlier_tables is not None:  # the first segment defines every table
            unseen = sorted(segment.definitions.keys() - self._earlier_tables)
            derivations += [Derivation(segment.end.position, table, None) for table in unseen]
            self._earlier_tables = None
        for table, origins in extended(self._provenance, derivations, self._rules.mention).items():
            self._provenance[table] = origins
            self._remember(DerivedTable(table=table, origins=origins))

    def _remember(self, record: MaskedColumns | DerivedTable) -> None:
        self.unsaved[record.key] = record

    def _statement(self, ddl: Ddl) -> Ddl:
        """Drop the text of a statement on a masked table, since the text may hold a hidden column's default."""
        hides = any(table and self._has_masks(TableName(database, table)) for database, table in ddl.reach)
        return replace(ddl, text=None) if hides else ddl

    def _changes(self, changes: Changes) -> Changes:
        failpoint("capture.hide", table=changes.table)
        self._require_learnt(changes.table)
        if not self._has_masks(changes.table):
            return changes
        if changes.declared:
            self._generated[changes.table] = changes.declared.generated
        forms = self._forms(
            changes.table, [name for name in changes.rows.column_names if not name.startswith(RESERVED_PREFIX)]
        )
        if not any(forms.values()):
            return changes
        letters = "".join(LETTERS[form] for form in forms.values())
        rows = self._masker.hide(changes.rows, forms)
        declared = changes.declared and changes.declared.without(name for name, form in forms.items() if form)
        return replace(
            changes,
            rows=rows,
            declared=declared,
            hidden=letters,
            key_id=key_id(self._masker.key) if "h" in letters else None,
        )

    def _parent_changes(self, parent_changes: ParentChanges) -> ParentChanges:
        self._require_learnt(parent_changes.cause.table)
        if self._hides_any(parent_changes.cause.table, parent_changes.cause.columns):
            raise TableError(_WITHHELD)
        return parent_changes

    def _schema_change(self, schema_change: SchemaChange) -> SchemaChange:
        self._require_learnt(schema_change.table)
        table, schema, origins = schema_change.table, schema_change.schema, schema_change.origins
        if (deleted := schema_change.deleted) and self._hides_any(table, [name.lower() for name in deleted.columns]):
            raise TableError(f"{deleted.reason} {_WITHHELD}")
        if schema is None or not self._has_masks(table):
            return schema_change
        self._generated[table] = schema.generated or ()
        names, hidden = [column.name for column in schema.columns], self._hidden(table)
        pairs = zip(names, origins or (), strict=False)
        forms = self._forms(
            table, names, {name: hidden.get(source.column, source.column) for name, source in pairs if source.column}
        )
        if origins is None:
            return schema_change
        kept = (
            Origin(withheld=True) if form and origin.value is not None else origin
            for origin, form in zip(origins, forms.values(), strict=True)
        )
        return replace(schema_change, origins=tuple(kept))

    def _forms(self, table: TableName, names: Sequence[str], earlier: Mapping[str, str] | None = None) -> Forms:
        """Return the form in which to send each of the table's current columns, and remember the hidden ones.

        `earlier` maps the columns to their former names, if DDL has shown those.
        """
        remembered = self._masked_columns.get(table)
        if earlier is None:
            hidden = self._hidden(table)
            gone = next((former_name for name, former_name in hidden.items() if name not in names), "")
            earlier = hidden | dict.fromkeys(
                possible_renames(remembered.columns, hidden, names) if remembered else (), gone
            )
        forms, masked_columns = self._needed(table, names), {}
        for name in names:
            is_named = any(mask.names(name) for mask in self._masks_of(table))
            former_name = name if is_named else earlier.get(name, name)
            if form := self._named(table, former_name):
                masked_columns[name] = former_name
                forms[name] = max(form, forms[name], key=FORMS.index)
        now = MaskedColumns(table=table, columns=tuple(names), hidden=masked_columns)
        if now != remembered and (remembered or masked_columns):
            self._masked_columns[table] = now
            self._remember(now)
        return forms

    def _hidden(self, table: TableName) -> dict[str, str]:
        return self._masked_columns[table].hidden if table in self._masked_columns else {}

    def _has_masks(self, table: TableName) -> bool:
        masks = self._masks_of(table)
        return any(mask != Mask() for mask in masks) or (bool(masks) and self._rules.hide_any(self._origins(table)))

    def _origins(self, table: TableName) -> tuple[Derivation, ...]:
        return self._provenance.get(table, ())

    def _needed(self, table: TableName, names: Sequence[str]) -> Forms:
        """Return the least hidden form of each column that a target needs.

        A target that would show what the table's origins hide is stopped, so it needs no more than the origins show.
        """
        generated, per_target = self._generated.get(table), list[Forms]()
        for mask in (mask.with_generated(generated) for mask in self._masks_of(table)):
            forms = {name: mask.hiding(name) for name in names}
            for origin in self._origins(table):
                inherited = self._rules.inherited(origin, mask, names, generated, self._masked_columns)
                forms |= {name: form for name, form in inherited.items() if hides_more(form, forms[name])}
            per_target.append(forms)
        return {name: min((forms[name] for forms in per_target), key=FORMS.index) for name in names}

    def _named(self, table: TableName, name: str) -> Hiding | None:
        """Return the form of a column that a rule guards under this name, or None if no rule does."""
        masks = self._masks_of(table)
        return least_hidden(masks, name) if any(mask.guards(name) for mask in masks) else None

    def _hides_any(self, table: TableName, names: Sequence[str]) -> bool:
        """Return whether any of the columns is hidden. `names` are in lower case."""
        if not self._has_masks(table):
            return False
        remembered = self._masked_columns[table].columns if table in self._masked_columns else ()
        spelt = {name.lower(): name for name in (*names, *remembered, *dict(self._generated.get(table, ())))}
        forms, renamed = self._needed(table, list(spelt.values())), {name.lower() for name in self._hidden(table)}
        return any(forms[spelt[name.lower()]] or name in renamed for name in names)
