"""What the rules say about one route, and what was fixed from them when the route's copy began."""

import hmac
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from lakeflow_cdc.model.rules.masks import Mask, hides_more
from lakeflow_cdc.model.rules.rewrite import Rewrite
from lakeflow_cdc.model.schema.table import Column, TableSchema
from lakeflow_cdc.model.stored import stored

Mode = Literal["mirror", "soft_delete", "history", "append"]
SchemaChanges = Literal["follow", "keep", "approve"]
HistoryFrom = Literal["copy", "beginning"]
_SEALED = "#sha256:"  # with which no expression can begin


@stored(
    "key cascades asks_before_recopy follows_drop mask derive where mode schema_changes rejects_bad_rows history_from"
)
@dataclass(frozen=True)
class TableRule:
    """All the rules that match one route, combined."""

    key: tuple[str, ...] | None = None  # None leaves the choice to the source
    cascades: bool = True
    asks_before_recopy: bool = False
    follows_drop: bool = False
    mask: Mask = Mask()
    derive: tuple[tuple[str, str], ...] = ()  # names, with their expressions
    where: str | None = None
    mode: Mode = "mirror"
    schema_changes: SchemaChanges = "follow"
    rejects_bad_rows: bool = False
    history_from: HistoryFrom = "copy"

    @property
    def keeps_every_row(self) -> bool:
        """Whether the target shows even a row that one transaction inserted and deleted."""
        return self.mode in ("soft_delete", "append")

    @property
    def keeps_history(self) -> bool:
        return self.mode != "mirror"

    @property
    def expressions(self) -> list[str]:
        return [*filter(None, [self.where]), *(expression for _, expression in self.derive)]

    def for_table(self, schema: TableSchema) -> "TableRule":
        """Return the rule with a mask that also covers the table's generated columns."""
        mask = self.mask.with_generated(schema.generated)
        return self if mask is self.mask else replace(self, mask=mask)

    def hides_more_than(self, earlier: "TableRule", schema: TableSchema) -> bool:
        """Return whether this rule hides any of the table's columns more than `earlier` does."""
        return any(hides_more(self.mask.hiding(name), earlier.mask.hiding(name)) for name in _source_names(schema))

    def sealed(self, salt: str) -> "TableRule":
        """Return the rule as it is stored, with digests for its expressions, since those may contain a secret."""
        return self._with_expressions(lambda sql: sql if sql.startswith(_SEALED) else _digest(sql, salt))

    def unsealed(self, salt: str, current: "TableRule") -> "TableRule":
        """Restore the expressions that `current` still has. While any other stays sealed, no row is landed."""
        by_digest = {_digest(sql, salt): sql for sql in current.expressions}
        return self._with_expressions(lambda sql: by_digest.get(sql, sql))

    def _with_expressions(self, convert: Callable[[str], str]) -> "TableRule":
        derive = tuple((name, convert(expression)) for name, expression in self.derive)
        return replace(self, where=self.where and convert(self.where), derive=derive)

    def changes_from(self, earlier: "TableRule", schema: TableSchema) -> list[str]:
        """Return the keys of the pipeline file by which this rule lands the table differently from `earlier`."""
        if self == earlier:
            return []
        forms = [(self.mask.hiding(name), earlier.mask.hiding(name)) for name in _source_names(schema)]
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


def _source_names(schema: TableSchema) -> list[str]:
    """Return the names that a mask can hide. They include those of the dropped columns that the lake keeps."""
    return [*(column.name for column in schema.columns), *(kept.origin for kept in schema.kept)]


def _digest(expression: str, salt: str) -> str:
    return _SEALED + hmac.digest(salt.encode(), expression.encode(), "sha256").hex()


def may_use(expression: str, column: str) -> bool:
    """Return whether the expression may refer to the column. It errs towards yes."""
    return "*" in expression.replace(" * ", "") or column.replace("`", "``").casefold() in expression.casefold()


@stored(
    "rule derived settings merged label staged_in purged_at staging_id rewrites",
    target_created_at="founded_at",
    target_id="home",
)
@dataclass(frozen=True)
class TargetSpec:
    """How a copy lands in its target. It is fixed when the copy begins."""

    rule: TableRule = TableRule()
    derived: tuple[Column, ...] = ()
    settings: str | None = None  # the Spark settings that the expressions' values depend on
    merged: bool = False  # the target is for many tables, and has `_cdc_source`
    # The owner of a target that outlives its copies, as one that is merged or keeps history does. Otherwise None.
    target_id: str | None = None
    target_created_at: datetime | None = None  # versions from before then were of a table that has since been removed
    label: str | None = None  # in `_cdc_source`, where that is not the route's own
    staged_in: str | None = None  # the database of its staging table, where that is not the target's
    purged_at: datetime | None = None  # versions from before then showed what the rules hide now
    staging_id: str | None = None  # the owner of its staging table, if other shards' copies share that table
    rewrites: tuple[Rewrite, ...] = ()  # the latest edits to the rule that are carried out on the target's rows

    @property
    def takes_chunks_directly(self) -> bool:
        """Whether chunks can go into the target as they are read: it is an unshared mirror with no expressions."""
        return not (self.target_id or self.rule.expressions)
