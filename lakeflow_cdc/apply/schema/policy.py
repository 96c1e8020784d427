"""Decides whether a route can follow a schema change in place, and what the change is under the route's rules."""

from dataclasses import replace

from lakeflow_cdc.apply.schema import deletion
from lakeflow_cdc.lake.schema_diff import SchemaDiff
from lakeflow_cdc.model.log.schema_change import Origin, SchemaChange
from lakeflow_cdc.model.rules.masks import hides_more
from lakeflow_cdc.model.rules.table_rule import may_use
from lakeflow_cdc.model.schema.table import Column
from lakeflow_cdc.model.schema.target import find, key_mismatch
from lakeflow_cdc.model.schema.text_columns import text_column
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.progress import Halt


def halt_for_schema_change(copy: Copy, schema_change: SchemaChange) -> Halt | None:
    """Return the halt that the schema change calls for, or None if the route can follow it in place."""
    mask, pairs = copy.rule.mask, _origins(copy, schema_change)
    for column, origin in pairs if schema_change.before == copy.schema.fingerprint else ():
        if (
            origin.column
            and not mask.names(column.name)
            and mask.guards(origin.column)
            and hides_more(mask.hiding(origin.column), mask.hiding(column.name))
        ):
            return Halt(
                "stop",
                f"Its column {origin.column}, which a rule hides, was renamed to {column.name}. "
                "Add the new name to the rule's `columns`, and run `resume`.",
            )
    reason = _reason(copy, schema_change)
    return Halt("recopy", reason) if reason else None


def schema_diff(copy: Copy, schema_change: SchemaChange) -> SchemaDiff:
    """Return what the schema change does to the landed columns."""
    kept = [
        origin for column, origin in _origins(copy, schema_change) if copy.rule.mask.hiding(column.name) != "exclude"
    ]
    derived = [Origin(column.name) for column in copy.spec.derived]
    after, earlier = altered(copy, schema_change), _texts_kept(copy, schema_change)
    texts = [Origin(text_column(earlier[name]).name) for name in after.schema.texts]
    return SchemaDiff(copy.landed, after.landed, (*kept, *texts, *derived))


def altered(copy: Copy, schema_change: SchemaChange) -> Copy:
    """Return the copy with its schema after the change."""
    return replace(copy, schema=schema_change.schema or copy.schema).without_texts.with_texts(
        _texts_kept(copy, schema_change)
    )


def _texts_kept(copy: Copy, schema_change: SchemaChange) -> dict[str, str]:
    """Return the old name of each column that keeps its text column, by its new name."""
    pairs = _origins(copy, schema_change)
    return {
        column.name: origin.column for column, origin in pairs if origin.column in copy.schema.texts and origin.column
    }


def _origins(copy: Copy, schema_change: SchemaChange) -> list[tuple[Column, Origin]]:
    """Return each column after the change, with where its values come from."""
    columns = (schema_change.schema or copy.schema).columns
    fresh = tuple(Origin(column.name if column in copy.schema.columns else None) for column in columns)
    return list(zip(columns, schema_change.origins or fresh, strict=True))


def _reason(copy: Copy, schema_change: SchemaChange) -> str | None:
    """Return why the schema change needs a new copy, or None if it does not."""
    after, mask = altered(copy, schema_change), copy.rule.mask
    if schema_change.position < copy.high and schema_change.origins is not None:
        return "DDL changed it during its copy."
    if schema_change.before not in (None, copy.schema.fingerprint):
        return "Its columns are no longer those that were copied."
    if schema_change.deleted:
        return deletion.why_undecidable(copy, schema_change.deleted)
    if not schema_change.keeps_key(copy.schema) or (
        schema_change.empties and copy.spec.target_id and key_mismatch(after.landed, copy.landed)
    ):
        return "Its key has changed."
    if schema_change.rows is not None and copy.rule.where:
        return "A shadow table took its place, and with `where` its rows cannot be counted."
    if unhidden := set(mask.with_generated(after.schema.generated).generated) - set(mask.generated):
        return f"Its column {min(unhidden)} is generated from a hidden one, and is left out."
    for name in _texts_kept(copy, schema_change).values():
        # A tool copies rows under its own `sql_mode`, which may turn such a date into zeros.
        if name in schema_change.reprinted or schema_change.rows is not None:
            return f"DDL may have changed the values of {name} whose text is kept."
    for column, origin in _origins(copy, schema_change):
        form, old = mask.hiding(column.name), origin.column and find(copy.schema.columns, origin.column)
        is_derivable = not origin.withheld and (not old or mask.hiding(old.name) == form)
        if form == "hash":
            is_derivable = is_derivable and origin.value is None and (not old or _hashes_alike(old, column))
        if form != "exclude" and not is_derivable:
            return f"What its rows hold in {column.name} cannot be worked out from what has landed."
    change = schema_diff(copy, schema_change)
    unchanged = {
        column
        for column, origin in zip(change.new.columns, change.origins, strict=True)
        if origin == Origin(column.name)
    }
    for column in {*change.old.columns, *change.new.columns} - (unchanged & set(change.old.columns)):
        if any(may_use(expression, column.name) for expression in copy.rule.expressions):
            return f"DDL changed {column.name}, which an expression of its rules may use."
    return None


def _hashes_alike(old: Column, new: Column) -> bool:
    whole = all(column.lake_type in ("int", "bigint") or column.lake_type.endswith(",0)") for column in (old, new))
    return whole or (old.lake_type, old.zero_fill) == (new.lake_type, new.zero_fill)
