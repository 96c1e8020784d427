"""What the rules say about one route, and what was settled from them when its copy began."""

import hmac
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from lakeflow_cdc.model.rules.masks import Mask, hides_more
from lakeflow_cdc.model.schema.table import Column, TableSchema
from lakeflow_cdc.model.stored import stored

Mode = Literal["mirror", "soft_delete", "history", "append"]
_SEALED = "#sha256:"  # with which no expression can begin


@stored("key cascades asks_before_recopy follows_drop mask derive where mode")
@dataclass(frozen=True)
class TableRule:
    key: tuple[str, ...] | None = None  # None leaves the choice to the source
    cascades: bool = True
    asks_before_recopy: bool = False
    follows_drop: bool = False
    mask: Mask = Mask()
    derive: tuple[tuple[str, str], ...] = ()  # names, with their expressions
    where: str | None = None
    mode: Mode = "mirror"

    @property
    def keeps_history(self) -> bool:
        return self.mode != "mirror"

    @property
    def expressions(self) -> list[str]:
        return [*filter(None, [self.where]), *(expression for _, expression in self.derive)]

    def for_table(self, schema: TableSchema) -> "TableRule":
        mask = self.mask.with_generated(schema.generated)
        return self if mask is self.mask else replace(self, mask=mask)

    def hides_more_than(self, earlier: "TableRule", schema: TableSchema) -> bool:
        """In the columns of that table."""
        return any(hides_more(self.mask.hiding(one.name), earlier.mask.hiding(one.name)) for one in schema.columns)

    def sealed(self, salt: str) -> "TableRule":
        """As it is stored: with digests in place of its expressions, in which a reference may have put a secret."""
        return self._with_expressions(lambda one: one if one.startswith(_SEALED) else _digest(one, salt))

    def unsealed(self, salt: str, current: "TableRule") -> "TableRule":
        """With those of its expressions that `current` still has. Without the others no row is landed."""
        known = {_digest(one, salt): one for one in current.expressions}
        return self._with_expressions(lambda one: known.get(one, one))

    def _with_expressions(self, convert: Callable[[str], str]) -> "TableRule":
        derive = tuple((name, convert(expression)) for name, expression in self.derive)
        return replace(self, where=self.where and convert(self.where), derive=derive)

    def changes_from(self, earlier: "TableRule", schema: TableSchema) -> list[str]:
        """The keys by which it would land that table otherwise than `earlier` has."""
        if self == earlier:
            return []
        forms = [(self.mask.hiding(one.name), earlier.mask.hiding(one.name)) for one in schema.columns]
        differences = {
            "key": self.key != earlier.key and self.key != tuple(schema.key_names),
            "cascades": self.cascades != earlier.cascades and (self.cascades or bool(schema.foreign_keys)),
            "columns": any(now != then for now, then in forms),
            "hash_key": self.mask.key_id != earlier.mask.key_id and ("hash", "hash") in forms,
            "derive": self.derive != earlier.derive,
            "where": self.where != earlier.where,
            "mode": self.mode != earlier.mode,
        }
        return [key for key, differs in differences.items() if differs]


def _digest(expression: str, salt: str) -> str:
    return _SEALED + hmac.digest(salt.encode(), expression.encode(), "sha256").hex()


def may_use(expression: str, column: str) -> bool:
    """It errs towards yes."""
    return "*" in expression.replace(" * ", "") or column.replace("`", "``").casefold() in expression.casefold()


@stored("rule derived settings merged label staged_in purged_at", target_created_at="founded_at", target_id="home")
@dataclass(frozen=True)
class TargetSpec:
    rule: TableRule = TableRule()
    derived: tuple[Column, ...] = ()
    settings: str | None = None  # those of Spark that the expressions' values depend on
    merged: bool = False  # the target is for many tables, and has `_cdc_source`
    # If the target outlives its copies, as a merged one or one with a past does: the id that it has as its owner.
    target_id: str | None = None
    target_created_at: datetime | None = None  # versions from before then were of a table that has since been removed
    label: str | None = None  # in `_cdc_source`, where that is not the route's own
    staged_in: str | None = None  # the database of its staging table, where that is not the target's
    purged_at: datetime | None = None  # versions from before then showed what the rules hide now

    @property
    def is_plain(self) -> bool:
        """Whether chunks can go into the target as they are read."""
        return not (self.target_id or self.rule.expressions)
