"""Reads Debezium's JSON messages, with or without their schemas."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.source_types import SqlType
from lakeflow_cdc.sources.feed import converters as to
from lakeflow_cdc.sources.feed.config import ConnectorConfig, FeedConfig
from lakeflow_cdc.sources.feed.debezium.blanks import doubtful, tells_earlier_rows
from lakeflow_cdc.sources.feed.debezium.fields import Schema, logical_name, placeholders, reading_of
from lakeflow_cdc.sources.feed.debezium.headers import header_content
from lakeflow_cdc.sources.feed.debezium.stamps import micros_of, stamp_of
from lakeflow_cdc.sources.feed.debezium.types import reading_by_type, time_digits
from lakeflow_cdc.sources.feed.message import (
    BadMessageError,
    FeedColumn,
    Image,
    Incoming,
    Raw,
    Tombstone,
    UnheldError,
    UntoldError,
    table_keys,
)

_LARGE = ("string", "binary", "array<float>")
_NOT_ONE = "It is not one of Debezium's change events in JSON. Check the connector's converter and transforms."
_NO_SCHEMA = "Its schema is not one of Kafka Connect's. Check the connector's converter."
_UNSIGNED, _IS_UNSIGNED = SqlType("bigint", unsigned=True), re.compile("(BIGINT|INT8) UNSIGNED|SERIAL")
_OLD_KEY, _NEW_KEY, _SOURCE_TYPE = "__debezium.oldkey", "__debezium.newkey", "__debezium.source.column.type"
_MODES_OF_TAIL = ConnectorConfig.model_validate(
    {"decimal.handling.mode": "precise", "time.precision.mode": "adaptive", "binary.handling.mode": "bytes"}
)


class DebeziumReader:
    def __init__(self, config: FeedConfig) -> None:
        self._config, self._placeholders = config, placeholders(config.connector.unavailable_value_placeholder)
        self._shapes: dict[
            TableName, tuple[object, tuple[FeedColumn, ...]]
        ] = {}  # the last of each, by what it was made of
        self._ours: set[TableName] = set()  # those that `tail` sends, which a tombstone does not tell

    def read(self, key: bytes | None, value: bytes | None, headers: Mapping[str, Any]) -> Incoming | Tombstone | None:
        """None for one that says nothing of rows, such as a heartbeat."""
        try:
            schema, event = _unwrapped(value)
            if event is None:
                key_schema, found = _unwrapped(key)
                return Tombstone(found, partial(self._key_columns, key_schema)) if isinstance(found, dict) else None
            if "op" not in event and (event.keys() & {"ddl", "tableChanges"} or _is_marker(event)):
                return None
            return None if event["op"] == "m" else self._event(key, schema, event, headers)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise BadMessageError(_NOT_ONE) from None

    def _event(self, key: bytes | None, schema: Any, event: Any, headers: Mapping[str, Any]) -> Incoming:
        source, op = event["source"], event["op"]
        connector = {"mariadb": "mysql", None: "mysql"}.get(source.get("connector")) or source["connector"]
        name = TableName(to.text(source.get("schema") or source["db"]), to.text(source["table"]))
        told = partial(
            Incoming, name, origin=f"{connector} {source.get('name')} {source.get('db')}", micros=micros_of(source)
        )
        stamp = stamp_of(source, connector)
        if op == "t":
            return told("truncate", stamp=stamp, may_repeat=True)
        before, after = event.get("before"), event.get("after")
        row = before if op == "d" else after
        if op not in ("r", "c", "u", "d") or not isinstance(row, dict) or not isinstance(before, dict | None):
            return told(
                "rows", columns=partial(_refuse, "Its `op` is unknown, or it lacks its row. Check the connector.")
            )
        try:
            key_names = tuple(dict(_unwrapped(key)[1] or {}))
        except (ValueError, TypeError):
            return told("rows", columns=partial(_refuse, "Its key is not a JSON object. Check `key.converter`."))
        key_names = tuple(one for one in key_names if one in row)  # a transform may have added a field
        if is_ours := str(source.get("version")).startswith("lakeflow-cdc"):
            self._ours.add(name)
        may_leave_out = connector != "mysql" or is_ours
        image = Image(
            op,
            before,
            after,
            # PostgreSQL logs only a row's key, unless the table has REPLICA IDENTITY FULL.
            has_only_key=(op == "u" and before is None) or (op == "d" and connector == "postgresql"),
            doubtful=self._doubtful(before, after, key_names, schema) if connector == "postgresql" else frozenset(),
            has_placeholders=may_leave_out or self._lacks_blobs(op, before, key_names, headers),
        )
        return told(
            "rows",
            stamp=stamp,
            may_repeat=op != "r",
            images=(image,),
            key=key_names,
            columns=partial(self._columns, name, connector, schema, tuple(row), is_ours),
            old_key=_key_in(headers[_OLD_KEY]) if may_leave_out and headers.get(_OLD_KEY) else None,
            has_new_key=may_leave_out and _NEW_KEY in headers,
        )

    def _doubtful(self, before: Raw | None, after: Raw | None, key: tuple[str, ...], schema: Any) -> frozenset[str]:
        if not before:
            return frozenset()
        with suppress(BadMessageError):  # which `columns` raises again, once the table is known
            if fields := _fields(schema):
                return doubtful(before, key, fields)
        # No default is known. But with a whole old row, the connector would have put its value for the placeholder.
        left_out = (name for name, value in (after or {}).items() if key and value in self._placeholders)
        return doubtful(before, key, {}).union(left_out)

    def _lacks_blobs(self, op: str, before: Raw | None, key: tuple[str, ...], headers: Mapping[str, Any]) -> bool:
        """With binlog_row_image=NOBLOB, MySQL leaves them out of an old row that has a key, and of a new one."""
        if op in ("r", "c"):
            return _OLD_KEY in headers
        return not key or any(value in self._placeholders for value in (before or {}).values())

    def _key_columns(
        self, schema: Any, table: TableName, origin: str, names: tuple[str, ...]
    ) -> tuple[FeedColumn, ...]:
        as_row = schema and {"fields": [schema | {"field": "before"}]}
        columns = self._columns(table, origin.partition(" ")[0], as_row, names, table in self._ours)
        return tuple(one for one in columns if one.name in names)

    def _columns(
        self, table: TableName, connector: str, schema: Any, names: tuple[str, ...], is_ours: bool
    ) -> tuple[FeedColumn, ...]:
        sent = _fields(schema)
        if self._shapes.get(table, (None,))[0] != (names, sent):
            given = self._config.table(table).columns
            if missing := [name for name in names if name not in sent and name not in given]:
                raise UntoldError(
                    f"It has no schema, and without one the type of {', '.join(missing)} cannot be told. Under the "
                    f"source, give {table_keys(table, 'columns', dict.fromkeys(missing, 'TYPE'))}, "
                    "as the database declares it."
                )
            try:
                columns = tuple(
                    self._column(table, name, connector, sent.get(name), given.get(name), is_ours)
                    for name in sent or names
                )
            except (ValueError, KeyError, TypeError, AttributeError):
                raise BadMessageError(_NO_SCHEMA) from None
            self._shapes[table] = (names, sent), columns
        return self._shapes[table][1]

    def _column(
        self, table: TableName, name: str, connector: str, sent: Schema | None, given: str | None, is_ours: bool
    ) -> FeedColumn:
        kind = SqlType.parse(given) if given else None
        is_named = sent and (logical_name(sent) or logical_name(sent.get("items") or {}))
        may_be_unsigned = False
        if sent and not (kind or is_named or is_ours) and (connector, sent["type"]) == ("mysql", "int64"):
            told = (sent.get("parameters") or {}).get(_SOURCE_TYPE)
            kind, may_be_unsigned = _UNSIGNED if told and _IS_UNSIGNED.match(told) else None, not told
        if sent and (is_named or not kind):
            lake_type, declared, convert = reading_of(sent, connector, time_digits(kind, connector))
        else:
            assert kind
            modes = _MODES_OF_TAIL if is_ours else self._config.connector
            lake_type, declared, convert = reading_by_type(kind, connector, modes, sent)
        if may_be_unsigned:
            convert = partial(_unless_negative, table, name, convert)
        default = None
        if sent and sent.get("default") is not None:
            with suppress(ValueError, UnheldError, UntoldError):
                default = convert(sent["default"])
        return FeedColumn(
            name,
            lake_type,
            declared,
            convert,
            default,
            self._placeholders if lake_type in _LARGE else (),
            # The schemas of `tail` have no defaults.
            tells_earlier_rows=bool(sent and not is_ours and tells_earlier_rows(sent, default, connector)),
            may_be_unsigned=may_be_unsigned,
        )


def _unless_negative(table: TableName, name: str, convert: to.Convert, value: Any) -> Any:
    if (number := convert(value)) < 0:
        raise UntoldError(
            f"Its value for {name} is negative, which is also how Debezium sends a large BIGINT UNSIGNED. Under the "
            f"source, give {table_keys(table, 'columns', {name: 'bigint'})}, or bigint unsigned if that is its type."
        )
    return number


def _fields(schema: Any) -> dict[str, Schema]:
    """Of a row. Empty if there is no schema."""
    try:
        fields = schema and next(one["fields"] for one in schema["fields"] if one["field"] in ("before", "after"))
        return {one["field"]: one for one in fields or ()}
    except (KeyError, TypeError, StopIteration):
        raise BadMessageError(_NO_SCHEMA) from None


def _key_in(header: bytes) -> Raw:
    """Empty if it cannot be read. The halves then land apart, unless the second needs a value of the first."""
    key = _parts(header_content(header))[1]
    return key if isinstance(key, dict) else {}


def _unwrapped(data: bytes | None) -> tuple[Any, Any]:
    return _parts(to.loads(data) if data else None)


def _parts(content: Any) -> tuple[Any, Any]:
    """The schema, if it has one, and the payload."""
    if (
        isinstance(content, dict)
        and content.keys() == {"schema", "payload"}
        and isinstance(content["schema"], dict | None)
    ):
        return content["schema"], content["payload"]
    return None, content


def _is_marker(event: Mapping[str, Any]) -> bool:
    return event.keys() == {"ts_ms"} or (event.get("status") in ("BEGIN", "END") and "event_count" in event)


def _refuse(reason: str) -> tuple[FeedColumn, ...]:
    raise BadMessageError(reason)
