"""Which rules match a table, and what they add up to."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from lakeflow_cdc.config.schema import REGEX_PREFIX, RuleConfig
from lakeflow_cdc.model.layout import Layout, Partition
from lakeflow_cdc.model.state import Problem
from lakeflow_cdc.model.tables import SourceTable, TableName, TableRule


def matches(rule: RuleConfig, table: SourceTable) -> bool:
    names = (str(table.name), f"{table.source}:{table.name}")
    if rule.match.startswith(REGEX_PREFIX):
        return any(re.fullmatch(rule.match.removeprefix(REGEX_PREFIX), name) for name in names)
    # Only a glob with a colon is tried against the source, or `shop*` would match every table of the source `shop`.
    return any(fnmatchcase(name, rule.match) for name in names[: 2 if ":" in rule.match else 1])


def layout_of(rules: Sequence[RuleConfig], table: SourceTable) -> Layout:
    """A later rule overrides an earlier one key by key, and property by property."""
    properties: dict[str, str] = {}
    partition_by: tuple[str, ...] = ()
    cluster_by: tuple[str, ...] = ()
    for rule in rules:
        if matches(rule, table):
            properties |= rule.table_properties
            partition_by = partition_by if rule.partition_by is None else rule.partition_by
            cluster_by = cluster_by if rule.cluster_by is None else rule.cluster_by
    return Layout(properties, tuple(map(Partition.parse, partition_by)), cluster_by)


def rule_of(rules: Sequence[RuleConfig], source: str, name: TableName) -> TableRule:
    matching = [rule for rule in rules if matches(rule, SourceTable(source, name))]

    def last(key: str) -> Any:
        return next((getattr(rule, key) for rule in reversed(matching) if getattr(rule, key) is not None), None)

    return TableRule(last("key"), last("cascades") != "ignore", last("on_recopy") == "stop", last("on_drop") == "drop")


def unmatched(rules: Sequence[RuleConfig], included: Sequence[SourceTable]) -> list[Problem]:
    return [
        Problem("error", f"{rule.origin}: no included table matches {rule.match}.", "Correct the rule, or remove it.")
        for rule in rules
        if not any(matches(rule, table) for table in included)
    ]
