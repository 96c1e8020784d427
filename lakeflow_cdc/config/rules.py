"""The keys of `rules` and `views`."""

import re
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from typing import Annotated, Literal, Self

import regex
from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, StringConstraints, model_validator

from lakeflow_cdc.config.limits import compiled, require_few_repeats, require_short_pattern
from lakeflow_cdc.config.values import Columns, Duration, Freshness, Section, Settings, as_text, lowered, table_glob
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.rules.table_rule import HistoryFrom, Mode, SchemaChanges
from lakeflow_cdc.model.schema.table import RESERVED_PREFIX

REGEX_PREFIX = "re:"
PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
NAME_PARTS = ("source", "database", "table")


def _match(value: str) -> str:
    if not value.startswith(REGEX_PREFIX):
        return table_glob(value)
    require_short_pattern(value)
    require_few_repeats(value)
    try:
        re.compile(value.removeprefix(REGEX_PREFIX))
        compiled(value.removeprefix(REGEX_PREFIX))
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        raise ValueError(f"this is not a regular expression: {error}") from None
    return value


def _table_properties(properties: dict[str, str]) -> dict[str, str]:
    for key, value in properties.items():
        if key.startswith("lakeflow-cdc.") or (key, value.lower()) in {
            ("delta.appendOnly", "true"),
            ("format-version", "1"),
        }:
            raise ValueError(f"a table cannot follow its source with {key} set to {value}. Remove it")
    return properties


def _target_entries(value: object) -> object:
    if isinstance(value, list | tuple) and not value:
        raise ValueError("this list is empty. To land a table nowhere, `exclude` it in its source")
    return _sections("target", value)


def _sections(key: str, value: object) -> object:
    """Return a list of sections, from one or several. A text is short for a section that has only `key`."""
    entries = [value] if isinstance(value, str | Mapping) else value
    if not isinstance(entries, list | tuple):
        return value
    return [{key: entry} if isinstance(entry, str) else entry for entry in entries]


def _require_name(target: str, placeholders: tuple[str, ...]) -> None:
    for name in PLACEHOLDER.findall(target):
        if name not in placeholders:
            available = ", ".join(f"{{{placeholder}}}" for placeholder in placeholders) or "none"
            raise ValueError(
                f"the target {target} holds {{{name}}}, which is no placeholder. Here there are: {available}"
            )
    if not re.fullmatch(r"[^.{}]+\.[^.{}]+", PLACEHOLDER.sub("x", target)):
        raise ValueError(f"the target {target} is not of the form `database.table`. Write it with one dot")
    if any(part.lower().startswith(RESERVED_PREFIX) for part in target.split(".")):
        raise ValueError(f"names that start with {RESERVED_PREFIX} are lakeflow-cdc's own. Choose another target")


Expression = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1), BeforeValidator(as_text)]


class Located(Section):
    """A section that knows where it is written, so that a later message can point to it."""

    _origin: str = PrivateAttr("a rule")

    @property
    def origin(self) -> str:
        """The section's file and line."""
        return self._origin


class Exclusion(Located):
    """An entry of a source's `exclude`."""

    match: Annotated[str, AfterValidator(table_glob)]
    optional: bool = False


Exclusions = Annotated[tuple[Exclusion, ...], BeforeValidator(partial(_sections, "match"))]


class ColumnsConfig(Section):
    include: Columns | None = None
    exclude: Columns = ()
    hash: Columns = ()

    @property
    def hidden(self) -> tuple[str, ...]:
        return (*self.exclude, *self.hash)


class TargetKeys(Located):
    """The keys that both a rule and an entry of its `target` can have."""

    columns: ColumnsConfig = ColumnsConfig()
    derive: dict[str, Expression] = Field(default_factory=dict)
    where: Expression | None = None
    mode: Annotated[Mode | None, BeforeValidator(lowered)] = None
    on_recopy: Annotated[Literal["copy", "stop"] | None, BeforeValidator(lowered)] = None
    on_drop: Annotated[Literal["keep", "drop"] | None, BeforeValidator(lowered)] = None
    schema_changes: Annotated[SchemaChanges | None, BeforeValidator(lowered)] = None
    on_bad_row: Annotated[Literal["stop", "reject"] | None, BeforeValidator(lowered)] = None
    history_from: Annotated[HistoryFrom | None, BeforeValidator(lowered)] = None
    freshness: Freshness | None = None
    table_properties: Annotated[Settings, AfterValidator(_table_properties)] = Field(default_factory=dict)
    partition_by: Columns | None = None
    cluster_by: Columns | None = None


class TargetConfig(TargetKeys):
    target: str


class RuleConfig(TargetKeys):
    match: Annotated[str, AfterValidator(_match)]
    target: Annotated[tuple[TargetConfig, ...], BeforeValidator(_target_entries)] = ()
    key: Columns | None = None
    cascades: Annotated[Literal["apply", "ignore"] | None, BeforeValidator(lowered)] = None
    optional: bool = False

    @model_validator(mode="after")
    def _targets_are_names(self) -> Self:
        groups = re.compile(self.regex).groupindex if self.regex else {}
        for entry in self.target:
            _require_name(entry.target, (*NAME_PARTS, *groups))
        if len({entry.target.casefold() for entry in self.target}) < len(self.target):
            raise ValueError("a target is listed twice. Keep one of the two")
        return self

    @property
    def layers(self) -> tuple[TargetKeys, ...]:
        """The rule itself, and then each entry of its `target`."""
        return (self, *self.target)

    @property
    def hides(self) -> bool:
        """Whether the rule keeps columns or rows out of the lake."""
        return any(layer.columns != ColumnsConfig() or layer.where for layer in self.layers)

    @property
    def regex(self) -> str | None:
        return self.match.removeprefix(REGEX_PREFIX) if self.match.startswith(REGEX_PREFIX) else None


class ViewConfig(Located):
    target: str
    sql: Expression
    every: Duration = Field(default=timedelta(minutes=1), gt=timedelta())

    @model_validator(mode="after")
    def _target_is_a_name(self) -> Self:
        _require_name(self.target, ())
        return self

    @property
    def name(self) -> TableName:
        return TableName(*self.target.split("."))
