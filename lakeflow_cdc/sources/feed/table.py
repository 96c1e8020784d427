"""One table of a feed: decides what each of its messages comes to, and gathers its rows."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.log.schema_change import Origin, SchemaChange
from lakeflow_cdc.model.log.segment import BEFORE, DELETE, INSERT, UPDATE, Changes
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.schema.source_types import SqlType
from lakeflow_cdc.model.schema.table import arrow_type
from lakeflow_cdc.sources.feed import deduplication
from lakeflow_cdc.sources.feed.config import FeedTableConfig
from lakeflow_cdc.sources.feed.converters import UNFIT
from lakeflow_cdc.sources.feed.message import BadMessageError, Image, Incoming, Raw, UnheldError
from lakeflow_cdc.sources.feed.rows import Row, as_table, inherit, rows_of
from lakeflow_cdc.sources.feed.schema_diff import Shaping, parsed, shaping
from lakeflow_cdc.sources.feed.state import TableState
from lakeflow_cdc.telemetry.logs import log


@dataclass(frozen=True)
class Outcome:
    """What a message comes to. Making one changes nothing."""

    message: Incoming
    partition: str
    shape: Shaping | None = None
    rows: list[Row] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    zero_dates: Counter[str] = field(default_factory=Counter)
    completes_move: bool = False  # its row is the one that the table's last change took from another key


class FeedTable:
    def __init__(self, name: TableName, state: TableState, given: FeedTableConfig, rule: TableRule) -> None:
        self.name, self.state, self._given, self._rule = name, state, given, rule
        self._rows: list[Row] = []
        self._zero_dates: Counter[str] = Counter()
        self._last_shape: tuple[tuple[object, ...], Shaping, dict[str, Any]] | None = None
        self._adopted: Shaping | None = None
        self._departed: Raw | None = None  # the row, if the last change was the first half of a key change

    @property
    def awaits_move(self) -> bool:
        return self._departed is not None

    def judge(self, message: Incoming, partition: str) -> Outcome | None:
        """None if it is a repeat, or has been overtaken."""
        state = self.state
        if state.origin not in (None, message.origin):
            raise BadMessageError(
                f"It comes from {message.origin!r}, and the table's earlier ones from {state.origin!r}. "
                "Make each connector and database a source of its own, with its own `topics`."
            )
        if message.kind == "ddl":
            if message.ends_table and state.columns:
                raise BadMessageError("The source has dropped the table, or renamed one to it. Exclude the table.")
            return Outcome(message, partition)
        outcome = Outcome(message, partition) if message.kind == "truncate" else self._with_rows(message, partition)
        if deduplication.is_spent(state, partition, message, outcome.keys):
            return None
        deduplication.require_in_time(state, partition, message, bool(outcome.left))
        deduplication.require_ordered(state, partition, message)
        if (
            any(row.op not in (BEFORE, UPDATE, DELETE) and row.unchanged for row in outcome.rows)
            and not outcome.completes_move
        ):
            raise BadMessageError(
                "It inserts a row, with a placeholder for a value that no earlier message gives. "
                "Have the source log whole rows: with REPLICA IDENTITY FULL, or binlog_row_image=FULL."
            )
        return outcome

    def schema_change(self, outcome: Outcome, position: Position) -> SchemaChange | None:
        had, shape = self.state.columns, outcome.shape
        if had and outcome.message.kind == "truncate":
            return SchemaChange(position, self.name)
        if not (had and shape) or not shape.alters(had):
            return None
        return SchemaChange(position, self.name, shape.schema, shape.origins, had.fingerprint)

    def reshape(self, outcome: Outcome, position: Position) -> None:
        """The rows that were gathered must have been taken, if the columns change."""
        state, shape = self.state, outcome.shape
        if shape is None or shape is self._adopted:
            return
        types, self._adopted = {}, shape
        for column, own, origin in zip(shape.schema.columns, shape.suppliers, shape.origins, strict=True):
            fits = own and own.lake_type == column.lake_type
            earlier = state.types.get(origin.column or "") or SqlType.holding(arrow_type(column.lake_type))
            types[column.name] = str(own.declared if own and fits else earlier)
            if state.columns and not origin.column:
                state.fills.pop(column.name, None)
                state.fills |= {} if origin.value is None else {column.name: origin.value}
                if origin == Origin() and column.name not in (*self._given.defaults, *state.added):
                    log.warning(
                        "%s has a new column, %s. The rows that were there hold NULL in it", self.name, column.name
                    )
        state.types, names = types, list(types)
        fresh = {name for name, origin in zip(names, shape.origins, strict=True) if not origin.column}
        state.added = [name for name in state.added if name not in fresh]
        state.renamed = {old: new for old, new in state.renamed.items() if old not in fresh}
        if not outcome.message.is_tombstone:
            state.maybe_unsigned = [own.name for own in shape.suppliers if own and own.may_be_unsigned]
        if state.columns and not shape.alters(state.columns):
            return
        state.gone = {name: new for name, new in (state.gone | dict(shape.gone)).items() if name not in names}
        state.first = state.first or (position, shape.schema)
        state.columns, state.shaped, self._last_shape = shape.schema, outcome.message.stamp, None

    def take(self, outcome: Outcome, position: Position) -> None:
        state, message = self.state, outcome.message
        state.origin = message.origin
        added = message.hints.added  # of which an earlier column of that name tells nothing
        state.defaults = {name: one for name, one in state.defaults.items() if name not in added}
        state.defaults |= message.hints.defaults
        state.added = [*(name for name in state.added if name not in (*added, *message.hints.renamed)), *added]
        state.renamed |= message.hints.renamed
        if message.kind == "ddl":
            self._last_shape = None
        else:
            deduplication.note(state, outcome.partition, message, outcome.keys, outcome.left)
        sequence = 1
        if outcome.completes_move:  # as one update, so that apply can carry over what the message lacks
            last = self._rows[-1]
            assert state.columns
            inherit(last, outcome.rows[0], state.columns)
            last.op, outcome.rows[0].op, position, sequence = BEFORE, UPDATE, last.position, last.sequence + 1
        for index, row in enumerate(outcome.rows):
            row.position, row.sequence, row.micros = position, sequence + index, message.micros
        self._rows += outcome.rows
        self._zero_dates += outcome.zero_dates
        self._departed = message.images[0].before if message.has_new_key and outcome.rows else None

    def changes(self) -> Changes | None:
        """Those gathered since the last call."""
        schema, rows, zero_dates = self.state.columns, self._rows, self._zero_dates
        self._rows, self._zero_dates, self._departed = [], Counter(), None
        if not (schema and rows):
            return None
        key = tuple(schema.key_names)
        return Changes(
            self.name, schema.fingerprint, key, as_table(rows, schema), zero_dates, declared=self.state.declared
        )

    def _with_rows(self, message: Incoming, partition: str) -> Outcome:
        shape, fills = self._shape(message)
        outcome = Outcome(message, partition, shape)
        for image in message.images:
            if _lacks_old_row(image, message) and (not message.key or set(shape.schema.key_names) != set(message.key)):
                raise BadMessageError(
                    "It lacks the old row, so a change of its `key` would not show. Have the source log whole rows."
                )
            rows = rows_of(image, shape, fills, outcome.zero_dates)
            keys = [deduplication.digest(row.key) for row in rows] if shape.schema.key else []
            outcome.left.extend(keys[:1] if len(set(keys)) > 1 else [])
            if len(set(keys)) == 1 and deduplication.is_overtaken(self.state, message.stamp, keys[0]):
                continue
            outcome.rows.extend(rows)
            outcome.keys.extend(keys)
        is_move = bool(self._departed and _has_old_key(self._departed, message))
        is_insert = [row.op for row in outcome.rows] == [INSERT] and shape.schema == self.state.columns
        return replace(outcome, completes_move=is_move and is_insert)

    def _shape(self, message: Incoming) -> tuple[Shaping, dict[str, Any]]:
        sent, state = message.columns(), self.state
        key = message.key if self._rule.key is None else self._rule.key
        if not key and self._rule.key is None:
            raise BadMessageError(
                "It has no key, and without one a repeat cannot always be told from a twin. "
                "Name a `key` in a rule, or accept that with `key: []`."
            )
        is_newest = deduplication.is_newest(state, message)
        made_of = (sent, key, is_newest)
        if not self._last_shape or self._last_shape[0] != made_of:
            shape = shaping(state, message, key, self._given, is_newest)
            absent = (one for one, own in zip(shape.schema.columns, shape.suppliers, strict=True) if not own)
            fills = {
                one.name: parsed(state.fills[one.name], one.lake_type) for one in absent if one.name in state.fills
            }
            self._last_shape = made_of, shape, fills
        return self._last_shape[1:]


def _lacks_old_row(image: Image, message: Incoming) -> bool:
    if image.before is None:
        return image.op == "u"
    return bool(image.doubtful) and image.doubtful >= image.before.keys() - set(message.key)


def _has_old_key(row: Raw, message: Incoming) -> bool:
    """By converted values, since a header may spell a value otherwise than a row does."""
    if not (old_key := message.old_key):
        return False
    converters = {column.name: column.convert for column in message.columns()}
    try:
        return all(
            row[name] == old_key[name] or converters[name](row[name]) == converters[name](old_key[name])
            for name in message.key
        )
    except (BadMessageError, UnheldError, *UNFIT):
        return False
