"""Whether a message of a source may hold something that the rules keep out of the lake."""

from collections.abc import Sequence

from lakeflow_cdc.config.rules import RuleConfig
from lakeflow_cdc.model.names import SourceTable, TableName
from lakeflow_cdc.rules.matching import matches


def may_hide(rules: Sequence[RuleConfig], source: str, name: TableName | None) -> bool:
    """With no name, of any table that the source has or may get. It errs towards yes."""
    own = (rule for rule in rules if name is None or matches(rule, SourceTable(source, name)))
    return any(rule.hides for rule in own)
