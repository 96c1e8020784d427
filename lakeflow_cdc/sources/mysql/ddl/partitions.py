"""Parses partitions, from DDL and from SHOW CREATE TABLE. Anything not understood leaves the partitions unknown."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal

from lakeflow_cdc.model.log.deletions import Deletion
from lakeflow_cdc.sources.mysql.ddl.context import LoggedQuery, Server
from lakeflow_cdc.sources.mysql.ddl.tokens import tokenize
from lakeflow_cdc.sources.mysql.ddl.widening import storage
from lakeflow_cdc.sources.mysql.ddl.words import NotUnderstoodError, Words
from lakeflow_cdc.sources.mysql.schema import types
from lakeflow_cdc.sources.mysql.schema.definition import MySqlColumn, MySqlTable
from lakeflow_cdc.sources.mysql.schema.partitioning import (
    DATE_PARTS,
    DAYS_TO_1970,
    MICROS_A_DAY,
    Kind,
    Partition,
    Partitioning,
    Term,
    Value,
)

_KINDS: dict[str, Kind] = dict.fromkeys((*types.INTEGERS, "year"), "integer")
_KINDS |= {"date": "date", "datetime": "datetime", "timestamp": "timestamp", "char": "text", "varchar": "text"}
_OF_DATES = ("YEAR", "TO_DAYS", "TO_SECONDS", *DATE_PARTS)
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d(\.\d{1,6})?)?", re.A)
_MAX_REPR_LENGTH = 600_000  # the most characters in a partitioning's repr, since a definition must fit in a message


@dataclass(frozen=True)
class Repartition:
    """A clause that changes a table's partitions or their rows."""

    clause: str
    rest: str  # the text after the clause's keywords

    def deletion(self, table: MySqlTable, query: LoggedQuery) -> Deletion | None:
        """Return the rows that the clause removes, or None if they cannot be worked out."""
        if (
            self.clause in ("DROP PARTITION", "TRUNCATE PARTITION")
            and table.partitioning
            and not table.has_misplaced_rows
        ):
            words = _words(self.rest, query)
            words.take("IF EXISTS")
            with suppress(NotUnderstoodError):
                return table.partitioning.deletion(self.clause, _names(words))
        return None

    def may_leave_rows_out(self, table: MySqlTable, after: Partitioning | None) -> bool:
        """Return whether REORGANIZE PARTITION may leave some rows with no partition.

        The server is meant to refuse a narrower range, but it compares the bounds as signed numbers.
        """
        is_narrower = bool(after and table.partitioning and after.ends_below(table.partitioning))
        return self.clause == "REORGANIZE PARTITION" and (is_narrower or table.has_misplaced_rows)

    @property
    def empties(self) -> bool:
        return (self.clause, self.rest.upper()) == ("TRUNCATE PARTITION", "ALL")


def described(table: MySqlTable, statement: str) -> Partitioning | None:
    """Return the partitions in the text of SHOW CREATE TABLE."""
    if "PARTITION BY" not in statement:
        return None
    query = LoggedQuery(statement, table.name.database)
    words = Words(tokenize(statement), query)
    words.until({"PARTITION"})
    if not words.take("PARTITION BY"):
        return None
    return repartitioned(table, Repartition("PARTITION BY", words.until(()).text()), query, None)


def repartitioned(
    table: MySqlTable, change: Repartition, query: LoggedQuery, server: Server | None
) -> Partitioning | None:
    """Return the table's partitions after the clause, or None if they are unknown."""
    try:
        partitioning = _PartitionParser(table, server).after(change.clause, _words(change.rest, query))
    except NotUnderstoodError:
        return None
    names = [partition.name for partition in partitioning.partitions]
    return partitioning if 0 < len(names) == len(set(names)) and len(repr(partitioning)) <= _MAX_REPR_LENGTH else None


def kept(before: MySqlTable, after: MySqlTable, new_names: Mapping[str, str]) -> Partitioning | None:
    """Return the partitions, unless the ALTER has changed a column that the table is partitioned by."""
    for term in before.partitioning.terms if before.partitioning else ():
        old, new = before.column(term.column), after.column(term.column)
        if not old or not new or new_names.get(term.column.lower()) != term.column:
            return None
        if storage(old) != storage(new) or new.generated_from != old.generated_from:
            return None
    return before.partitioning


def _words(text: str, query: LoggedQuery) -> Words:
    return Words(tokenize(text, query.dialect, comments=False), query)


def _names(words: Words) -> list[str]:
    names = []
    for item in words.items():
        names.append(item.name().lower())
        item.end()
    return names


@dataclass(frozen=True)
class _PartitionParser:
    """Parses the partition clauses of one table."""

    table: MySqlTable
    server: Server | None

    def after(self, clause: str, words: Words) -> Partitioning:
        """Return the partitioning after a clause. `words` is what follows the clause's keywords."""
        if clause == "PARTITION BY":
            empty = self._scheme(words)
            if words.take("PARTITIONS"):
                words.number()
            if words.take("SUBPARTITION BY"):
                words.until({"("})
                words.group()
                words.until({"("})
            return replace(empty, partitions=self._partitions(empty, words.group()))
        if not (current := self.table.partitioning) or clause == "REMOVE PARTITIONING":
            raise NotUnderstoodError
        partitions, existing = current.partitions, [partition.name for partition in current.partitions]
        if clause == "ADD PARTITION":
            partitions += self._partitions(current, words.group())
        elif clause in ("DROP PARTITION", "REORGANIZE PARTITION"):
            words.take("IF EXISTS")
            if not (names := set(_names(words.until({"INTO"})))) or not names <= set(existing):
                raise NotUnderstoodError
            new = self._partitions(current, words.group()) if words.take("INTO") else ()
            first = min(map(existing.index, names))
            partitions = (
                *partitions[:first],
                *new,
                *(partition for partition in partitions[first:] if partition.name not in names),
            )
        else:
            return current
        words.end()
        return replace(current, partitions=partitions)

    def _scheme(self, words: Words) -> Partitioning:
        """Parse the method and the terms of PARTITION BY, and return them with no partitions yet."""
        method: Literal["RANGE", "LIST"] = "RANGE" if words.peek() == "RANGE" else "LIST"
        words.need(method)
        by_columns = words.take("COLUMNS")
        terms = tuple(self._term(item, by_columns) for item in words.group().items())
        # Only the server knows how a collation orders text.
        if not terms or (method == "RANGE" and any(term.kind == "text" for term in terms)):
            raise NotUnderstoodError
        return Partitioning(method, terms, ())

    def _term(self, words: Words, by_columns: bool) -> Term:
        if words.peek() == "FLOOR" and words.peek(2) == "UNIX_TIMESTAMP":  # for a time with a fraction
            words.token()
            words = _enclosed(words)
        function = words.token().upper() if words.peek(1) == "(" else None
        function = "DAYOFMONTH" if function == "DAY" else function
        words = _enclosed(words) if function else words
        column = self.table.column(words.name())
        words.end()
        if not column or not (kind := _KINDS.get(column.kind)) or self._depends_on_the_zone(column):
            raise NotUnderstoodError
        if function == "UNIX_TIMESTAMP":
            fits = kind == "timestamp"
        elif function:
            fits = function in _OF_DATES and kind in ("date", "datetime") and (function, kind) != ("HOUR", "date")
        else:
            fits = kind == "integer" or (by_columns and kind != "timestamp")
        if not fits:
            raise NotUnderstoodError
        return Term(column.name, kind, function)

    def _depends_on_the_zone(self, column: MySqlColumn) -> bool:
        inputs = filter(None, map(self.table.column, self.table.inputs_of(column)))
        return any(used.kind == "timestamp" or used.generated_from for used in inputs)

    def _partitions(self, scheme: Partitioning, words: Words) -> tuple[Partition, ...]:
        return tuple(self._partition(scheme, item) for item in words.items())

    def _partition(self, scheme: Partitioning, words: Words) -> Partition:
        """Parse one partition's name and values. Its options and subpartitions are skipped."""
        words.need("PARTITION")
        name, terms = words.name().lower(), scheme.terms
        if scheme.method == "RANGE":
            words.need("VALUES LESS THAN")
            return Partition(name, (() if words.take("MAXVALUE") else self._bound(terms, words.group()),))
        words.need("VALUES IN")
        entries = (_enclosed(item) if len(terms) > 1 else item for item in words.group().items())
        values = (tuple(self._value(*pair) for pair in _paired(terms, entry)) for entry in entries)
        return Partition(name, tuple(sorted(values, key=repr)))  # the catalog moves NULL to the front

    def _bound(self, terms: tuple[Term, ...], words: Words) -> tuple[Value, ...]:
        bound = []
        for term, item in _paired(terms, words):
            if item.take("MAXVALUE"):
                break
            bound.append(self._value(term, item))
        if None in bound:
            raise NotUnderstoodError
        return tuple(bound)

    def _value(self, term: Term, words: Words) -> Value:
        column = self.table.column(term.column)
        assert column
        value: Value
        if words.take("NULL"):
            value = None
        elif term.function or term.kind == "integer":
            value = self._number(words)
            if value >= 2**63 and (term.function or not column.unsigned):
                raise NotUnderstoodError  # MySQL takes it for a negative number
        elif term.kind == "text":
            value = _text(column, words)
        else:
            micros = _micros(_moment(words))
            if micros % (MICROS_A_DAY if term.kind == "date" else 10 ** (6 - column.fraction)):
                raise NotUnderstoodError  # MySQL would round it
            value = micros // MICROS_A_DAY if term.kind == "date" else micros
        words.end()
        return value

    def _number(self, words: Words) -> int:
        if words.peek(1) != "(":
            return -words.number() if words.take("-") else words.number()
        function, argument = words.token().upper(), words.group()
        moment = _moment(argument)
        argument.end()
        if moment.microsecond:
            raise NotUnderstoodError
        if function == "UNIX_TIMESTAMP":
            zone = words.query.time_zone
            utc = zone and self.server and self.server.convert(moment, zone, "+00:00")
            if not utc or not 1970 < utc.year < 2038:  # outside them, the servers differ
                raise NotUnderstoodError
            return _micros(utc) // 10**6
        seconds = _micros(moment) // 10**6 + DAYS_TO_1970 * 86_400
        if (number := {"YEAR": moment.year, "TO_DAYS": seconds // 86_400, "TO_SECONDS": seconds}.get(function)) is None:
            raise NotUnderstoodError
        return number


def _enclosed(words: Words) -> Words:
    inner = words.group()
    words.end()
    return inner


def _paired(terms: tuple[Term, ...], words: Words) -> list[tuple[Term, Words]]:
    items = list(words.items())
    if len(items) != len(terms):
        raise NotUnderstoodError
    return list(zip(terms, items, strict=True))


def _moment(words: Words) -> datetime:
    with suppress(ValueError):
        if _MOMENT.fullmatch(text := words.string()):
            return datetime.fromisoformat(text)
    raise NotUnderstoodError


def _micros(moment: datetime) -> int:
    return (moment - datetime(1970, 1, 1)) // timedelta(microseconds=1)


def _text(column: MySqlColumn, words: Words) -> str:
    """Parse a string that its column stores and returns unchanged. The catalog shows some characters as `?`."""
    text = words.string()
    is_kept = column.charset in types.UTF8 and words.query.exact_text
    is_kept = is_kept or (column.charset in (*types.UTF8, "latin1", "ascii") and text.isascii())
    if not is_kept or not text.isprintable() or re.search(r"[?\\]| $", text):
        raise NotUnderstoodError
    return text
