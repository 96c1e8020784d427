"""Checks that the rules can be applied to the tables that they match. Each error names its rule's line."""

from collections.abc import Sequence

from lakeflow_cdc.config.rules import TargetKeys
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.rules.masks import Mask
from lakeflow_cdc.model.rules.table_rule import TableRule, TargetSpec
from lakeflow_cdc.model.schema.table import RESERVED_PREFIX, Column, TableSchema
from lakeflow_cdc.model.schema.target import find
from lakeflow_cdc.model.state.recopy_policy import why_history_from_is_misplaced
from lakeflow_cdc.model.text.spark_sql import SparkSource, require_quotable
from lakeflow_cdc.rules.expressions import settings_of, type_of
from lakeflow_cdc.rules.routing import masks_of, origin_of


def target_spec_of(
    config: PipelineConfig, route: Route, rule: TableRule, schema: TableSchema, spark: SparkSource
) -> TargetSpec:
    """Return the rule with the types of its derived columns, or raise TableError if it does not fit the table."""
    require_readable(config, route, rule, schema)
    if misplaced := why_history_from_is_misplaced(rule):
        raise TableError(f"{origin_of(config, route, lambda layer: layer.history_from)}: {misplaced}")
    columns, derived = rule.mask.schema(schema).columns, list[Column]()
    if rule.where:
        origin = origin_of(config, route, lambda layer: layer.where)
        if (kind := _type_of(config, spark, rule.where, columns, f"{origin}: `where`")) != "boolean":
            raise TableError(f"{origin}: `where` gives a {kind}, and not true or false. Correct the rule.")
    for name, expression in rule.derive:
        origin = _derive_origin(config, route, name)
        if find((*columns, *derived), name) or name.lower().startswith(RESERVED_PREFIX):
            raise TableError(f"{origin}: the name {name} is taken. Give the derived column another.")
        derived.append(Column(name, _type_of(config, spark, expression, columns, f"{origin}: `derive.{name}`")))
    return TargetSpec(rule, tuple(derived), settings_of(spark()) if rule.expressions else None)


def require_readable(config: PipelineConfig, route: Route, rule: TableRule, schema: TableSchema) -> None:
    """Raise TableError unless the columns that the mask leaves are enough to follow the table's changes."""
    mask, name = rule.mask, route.table.name

    def origin(column: str) -> str:
        return origin_of(config, route, lambda layer: _mask(layer).hiding(column))

    for column in mask.schema(schema).columns:
        require_quotable(column.name)
    if hidden := next(filter(mask.hiding, schema.key_names), None):
        raise TableError(
            f"{origin(hidden)}: {hidden} is part of its key, and cannot be excluded or hashed. "
            "Keep the column, or name another `key`."
        )
    for key in schema.own_foreign_keys(name):
        if hidden := next(filter(mask.hiding, key.columns), None):
            raise TableError(
                f"{origin(hidden)}: changes to {key.parent} cascade through {hidden}, so it cannot be excluded or "
                "hashed. Keep the column, or set `cascades: ignore`."
            )
        parent_masks = masks_of(config, route.table.source, key.parent)
        unlanded = (part for part in key.parent_columns if all(parent.hiding(part) for parent in parent_masks))
        if parent_masks and (hidden := next(unlanded, None)):
            raise TableError(
                f"Changes to {hidden} of {key.parent} cascade into it, and a rule hides that column. "
                "Keep the column, or give this table `cascades: ignore`."
            )
    for column in schema.columns:
        if mask.hiding(column.name) == "hash" and column.zero_fill:
            raise TableError(f"{origin(column.name)}: the type of {column.name} cannot be hashed. Exclude the column.")
    if not mask.schema(schema).columns:
        raise TableError(f"{origin(schema.columns[0].name)}: none of its columns is left. Exclude the table instead.")
    if not schema.key and rule.mode in ("soft_delete", "history"):
        raise TableError(
            f"{origin_of(config, route, lambda layer: layer.mode)}: it has no key, and `{rule.mode}` needs one. "
            "Name one with `key`, or use `append`."
        )


def _mask(layer: TargetKeys) -> Mask:
    return Mask(layer.columns.include, layer.columns.exclude, layer.columns.hash)


def _derive_origin(config: PipelineConfig, route: Route, name: str) -> str:
    return origin_of(config, route, lambda layer: name in layer.derive)


def _type_of(
    config: PipelineConfig, spark: SparkSource, expression: str, columns: Sequence[Column], subject: str
) -> str:
    try:
        return type_of(spark(), expression, columns)
    except TableError as error:
        raise TableError(f"{subject} {config.redacted(str(error))}. Correct the rule.") from None
