"""Keeps what the rules hide in a table hidden in the tables that come from it, until a rule says otherwise."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.derivations import Derivation
from lakeflow_cdc.model.names import SourceTable, TableName
from lakeflow_cdc.model.rules.masks import Hiding, Mask, hides_more, least_hidden, possible_renames
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.schema.table import Generated, TableSchema
from lakeflow_cdc.model.text.globs import glob_matches, is_exact, literal_glob
from lakeflow_cdc.model.text.yaml_text import scalar
from lakeflow_cdc.rules.matching import matches
from lakeflow_cdc.rules.routing import masks_of, rules_if_included
from lakeflow_cdc.topic.messages import MaskedColumns


@dataclass(frozen=True)
class SourceRules:
    """The rules that hide data, for the tables of one source. An *origin* is a table that another table came from."""

    config: PipelineConfig
    source: str

    def masks_of(self, table: TableName) -> list[Mask]:
        return masks_of(self.config, self.source, table)

    def mention(self, table: TableName) -> bool:
        """Return whether a rule or an exclusion names the table, so that it matters which tables come from it."""
        source_table = SourceTable(self.source, table)
        return self._is_excluded(table) or any(matches(rule, source_table) for rule in self.config.rules)

    def hide_any(self, origins: Iterable[Derivation]) -> bool:
        """Return whether any of the origins is excluded or has a hidden column."""
        return any(self._bars(step) or any(mask != Mask() for mask in self._masks_at(step.origin)) for step in origins)

    def inherited(
        self,
        origin: Derivation,
        table_mask: Mask,
        names: Sequence[str],
        generated: Generated | None,
        masked_columns: Mapping[TableName, MaskedColumns],
    ) -> dict[str, Hiding]:
        """Return the columns that `table_mask` hides less than the origin's rules do, with their forms there."""
        if self._bars(origin):
            return dict.fromkeys(names, "exclude")
        masks = [mask.with_generated(generated) for mask in self._masks_at(origin.origin)]
        forms = {name: least_hidden(masks, name) for name in names}
        # A hidden column may have another name by now.
        if origin.origin and (masked := masked_columns.get(origin.origin)):
            hidden = [now for now, was in masked.hidden.items() if all(mask.hiding(was) for mask in masks)]
            hidden = [name for name in hidden if not table_mask.names(name)]
            renamed = [*hidden, *possible_renames(masked.columns, hidden, names)]
            forms |= {name: "exclude" for name in renamed if name in forms and not forms[name]}
        return {
            name: form
            for name, form in forms.items()
            if form and hides_more(form, table_mask.hiding(name)) and not table_mask.names(name)
        }

    def require_as_hidden(
        self,
        origin: Derivation,
        rule: TableRule,
        schema: TableSchema,
        masked_columns: Mapping[TableName, MaskedColumns],
    ) -> None:
        """Raise TableError if a copy under this rule would show what the origin's rules hide."""
        exact = scalar(f"{literal_glob(origin.table.database)}.{literal_glob(origin.table.table)}")
        if self._bars(origin):
            raise TableError(
                f"It comes from {origin.origin}, which is excluded. "
                f"Add {exact} to the source's `exclude`, or to its `include` to have it land."
            )
        mask, names = rule.mask.with_generated(schema.generated), [column.name for column in schema.columns]
        if shown := self.inherited(origin, mask, names, schema.generated, masked_columns):
            listed = ", ".join(scalar(literal_glob(name) if "[" in name else name) for name in shown)
            came = f"It comes from {origin.origin}" if origin.origin else "It may be a copy of another table"
            raise TableError(
                f"{came}, where a rule hides what it would show in {', '.join(shown)}. Exclude it, or add a rule such "
                f"as `{{match: {exact}, columns: {{exclude: [{listed}]}}}}`; `include: ['*', {listed}]` shows them."
            )
        if origin.origin and not rule.where and all(origin_rule.where for origin_rule in self._rules_at(origin.origin)):
            raise TableError(
                f"It comes from {origin.origin}, where a rule leaves rows out. "
                f"Exclude it, or give it a `where` too; `{{match: {exact}, where: 'true'}}` shows every row."
            )

    def _masks_at(self, origin: TableName | None) -> list[Mask]:
        """Return the origin's masks. An unknown origin may be any table, so every column that any rule names counts."""
        if origin:
            return [rule.mask for rule in self._rules_at(origin)]
        columns = [layer.columns for rule in self.config.rules for layer in rule.layers]
        excluded, hashed = ([name for lists in columns for name in getattr(lists, key)] for key in ("exclude", "hash"))
        return [Mask(exclude=tuple(excluded), hash=tuple(hashed))]

    def _rules_at(self, origin: TableName) -> list[TableRule]:
        return rules_if_included(self.config, SourceTable(self.source, origin))

    def _bars(self, origin: Derivation) -> bool:
        """Return whether the origin is excluded, and `include` does not name the derived table exactly."""
        include = self.config.sources[self.source].include
        return bool(origin.origin and self._is_excluded(origin.origin)) and not _names(include, origin.table)

    def _is_excluded(self, table: TableName) -> bool:
        """Return whether `exclude` names the table exactly.

        A glob such as `tmp_*` does not count, since it is for tables that are filled first and then renamed into place.
        """
        selection = self.config.sources[self.source].selection
        return not selection.is_scratch(table) and _names(selection.exclude, table)


def _names(globs: Sequence[str], table: TableName) -> bool:
    """Return whether one of the globs is the table's exact name."""
    return any(is_exact(glob) and glob_matches(glob, table.database, table.table) for glob in globs)
