"""Decides what becomes of a table's columns when a message has others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

import pyarrow as pa

from lakeflow_cdc.model.log.schema_change import Origin
from lakeflow_cdc.model.schema.table import OWN_PREFIX, Column, KeyPart, TableSchema, arrow_type
from lakeflow_cdc.model.schema.target import common_type
from lakeflow_cdc.sources.feed.config import FeedTableConfig
from lakeflow_cdc.sources.feed.converters import UNFIT
from lakeflow_cdc.sources.feed.message import (
    BadMessageError,
    FeedColumn,
    Incoming,
    UnheldError,
    UntoldError,
    table_keys,
)
from lakeflow_cdc.sources.feed.state import TableState


@dataclass(frozen=True)
class Shaping:
    schema: TableSchema
    origins: tuple[Origin, ...]  # of the rows that are there
    suppliers: tuple[FeedColumn | None, ...]  # for each column, the message's
    gone: Mapping[str, str | None]

    def alters(self, had: TableSchema) -> bool:
        return self.schema != had or any(
            origin.column != column.name for column, origin in zip(had.columns, self.origins, strict=True)
        )


def shaping(
    state: TableState, message: Incoming, key: Sequence[str], given: FeedTableConfig, is_newest: bool
) -> Shaping:
    """A message that is not the newest may be from before the last change of columns, so it takes none away."""
    sent = message.columns()
    _require_usable(sent, key)
    had = {column.name: column for column in (state.columns.columns if state.columns else ())}
    offered, renamed = {column.name: column for column in sent}, state.renamed | given.renamed
    if not is_newest:
        offered = {new: column for name, column in offered.items() if (new := state.gone.get(name, name))}
        key = [state.gone.get(name) or name for name in key]
    # DDL may have taken a name from one column and given it to a new one, with no row in between.
    reused = {name for name in state.added if name in state.renamed and is_newest}
    kept = had.keys() & offered.keys() - reused
    lost, fresh = [name for name in had if name not in kept], [name for name in offered if name not in kept]
    possible_renames = {new: name for name in lost if (new := renamed.get(name)) in fresh}
    unexplained = [name for name in lost if name not in renamed]
    if unexplained and ((message.needs_all_columns and is_newest) or set(fresh) - possible_renames.keys()):
        fix = table_keys(message.table, "renamed", dict.fromkeys(unexplained, "NEW_NAME"))
        raise UntoldError(
            f"It lacks the column {', '.join(unexplained)}, and does not tell what became of it. "
            f"Under the source, give {fix}, or null for the name if it was dropped."
        )
    names = list(offered)
    if not is_newest and state.columns:
        names = [name for name in had if name not in possible_renames.values()] + fresh
    defaults = (
        _defaults(message, [offered[name] for name in fresh if name not in possible_renames], state, given)
        if had
        else {}
    )
    columns, origins = [], []
    for name in names:
        earlier, column = None if name in defaults else had.get(possible_renames.get(name, name)), offered.get(name)
        lake_type = _holding(name, earlier, column)
        columns.append(Column(name, lake_type))
        origins.append(Origin(earlier.name) if earlier else defaults.get(name, Origin()))
    schema = TableSchema(tuple(columns), tuple(map(KeyPart, key)))
    if state.columns and {possible_renames.get(name, name) for name in key} != set(state.columns.key_names):
        raise BadMessageError(
            "Its key is not the one that the table has had. Name the earlier key with a rule's `key`."
        )
    if state.columns:
        new_names = {old: new for new, old in possible_renames.items()}
        schema = TableSchema(schema.columns, tuple(KeyPart(new_names.get(one, one)) for one in state.columns.key_names))
    gone = {name: renamed.get(name) for name in had if name not in names}
    return Shaping(schema, tuple(origins), tuple(map(offered.get, names)), gone)


def parsed(text: str, lake_type: str) -> Any:
    """From the form that an `Origin` has."""
    if lake_type == "binary":
        return bytes.fromhex(text)
    value = pa.array([text]).cast(arrow_type("timestamp_ntz" if lake_type == "timestamp" else lake_type))[0].as_py()
    return value.replace(tzinfo=UTC) if lake_type == "timestamp" else value


def _printed(value: Any) -> str:
    if isinstance(value, date):
        return (value.replace(tzinfo=None) if isinstance(value, datetime) else value).isoformat()
    if isinstance(value, bytes | Decimal | bool):
        return (
            value.hex() if isinstance(value, bytes) else f"{value:f}" if isinstance(value, Decimal) else str(int(value))
        )
    return str(value)


def _require_usable(sent: Sequence[FeedColumn], key: Sequence[str]) -> None:
    names = [column.name for column in sent]
    if missing := [name for name in key if name not in names]:
        raise BadMessageError(f"It lacks the key column {missing[0]}. Correct the rule's `key`.")
    if not names or len({name.casefold() for name in names}) < len(names):
        raise BadMessageError("It has no columns, or two whose names differ only in case. Exclude the table.")
    if own := next((name for name in names if name.lower().startswith(OWN_PREFIX)), None):
        raise BadMessageError(f"The name {own} starts with {OWN_PREFIX}, as lakeflow-cdc's own do. Exclude the table.")


def _holding(name: str, earlier: Column | None, column: FeedColumn | None) -> str:
    first, *others = [one.lake_type for one in (earlier, column) if one]
    if found := common_type(first, others[0]) if others else first:
        return found
    raise BadMessageError(
        f"Its column {name} is a {others[0]}, and has been a {first}. No type holds both, and a feed cannot be copied "
        "again. Give one type for it under `tables`, or land a new snapshot of the connector's as a new source."
    )


def _defaults(
    message: Incoming, columns: Sequence[FeedColumn], state: TableState, given: FeedTableConfig
) -> dict[str, Origin]:
    """What the earlier rows hold in these new columns."""
    found = {one.name: origin for one in columns if (origin := _default(message, one, state, given))}
    if untold := [one.name for one in columns if one.name not in found]:
        fix = table_keys(message.table, "defaults", dict.fromkeys(untold, "VALUE"))
        raise UntoldError(
            f"What the earlier rows hold in the new column {', '.join(untold)} cannot be worked out. "
            f'Under the source, give {fix}, where "null" leaves them empty.'
        )
    return found


def _default(message: Incoming, column: FeedColumn, state: TableState, given: FeedTableConfig) -> Origin | None:
    name, known = column.name, state.defaults | given.defaults
    if given.defaults.get(name) == "null" or (name in state.added and name not in known):
        return Origin()
    if name in known:
        try:
            return None if (text := known[name]) is None else Origin(value=_printed(parsed(text, column.lake_type)))
        except (ValueError, pa.ArrowException):
            return None
    if not column.tells_earlier_rows or _shows_another_value(message, column):
        return None
    return Origin(value=None if column.default is None else _printed(column.default))


def _shows_another_value(message: Incoming, column: FeedColumn) -> bool:
    """An old row in the first message with a column holds what the DDL put there, which no schema need tell."""
    olds = (one.before for one in message.images if one.before and column.name not in one.doubtful)
    values = [old[column.name] for old in olds if column.name in old]
    try:
        return any((value if value is None else column.convert(value)) != column.default for value in values)
    except (UnheldError, *UNFIT):
        return True
