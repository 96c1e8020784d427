"""Spark's column expressions and windows, as far as the jobs use them, over lists of Python values."""

import json
import operator
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from functools import cache, partial
from types import SimpleNamespace

import pyarrow as pa
import pytest
import sqlglot
from pyspark.errors import AnalysisException, SparkRuntimeException
from sqlglot import exp

from lakeflow_cdc.model.schema.table import arrow_type


def unsupported(what):
    """Not an Exception, so that no job takes it for a table's error."""
    pytest.fail(f"The in-memory rig has no {what}. Add it, or use a real pipeline.")


class Partial:
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        unsupported(f"{type(self).__name__}.{name}")


@dataclass(frozen=True)
class Rows:
    names: tuple
    tuples: list

    def index(self, name):
        found = [index for index, candidate in enumerate(self.names) if candidate.casefold() == name.casefold()]
        if len(found) != 1:
            raise AnalysisException(f"[UNRESOLVED_COLUMN] {len(found)} of {self.names} are named {name}.")
        return found[0]

    def values(self, expression):
        return list(map(column(expression).bind(self), range(len(self.tuples))))


@dataclass(frozen=True, eq=False)
class Column(Partial):
    bind: Callable  # takes Rows, and gives a function of a row's index
    name: str = "?"
    descending: bool = False
    branches: tuple = ()  # of a `when`
    explodes: bool = False  # as the last column of a `select`, into a row for each element

    def alias(self, name):
        return replace(self, name=name)

    def cast(self, lake_type):
        return _strict(partial(cast, lake_type=lake_type), self)

    def isin(self, *values):
        wanted = values[0] if isinstance(values[0], list) else values
        return _strict(lambda value: value in wanted, self)

    def getField(self, name):
        """The jobs name a struct's fields by their places."""
        return _strict(operator.itemgetter(int(name.removeprefix("c"))), self)

    def isNull(self):
        return _each(lambda value: value is None, self)

    def isNotNull(self):
        return ~self.isNull()

    def eqNullSafe(self, other):
        return _each(operator.eq, self, other)

    def when(self, condition, value):
        return _case((*self.branches, (condition, lit(value))))

    def otherwise(self, value):
        return self.when(lit(True), value)

    def __and__(self, other):
        return _each(lambda *both: False if False in both else None if None in both else True, self, other)

    def __or__(self, other):
        return ~(~self & ~lit(other))

    def __rand__(self, other):
        return self & other

    def __invert__(self):
        return _strict(operator.not_, self)

    def __neg__(self):
        return _strict(operator.neg, self)

    def __rmul__(self, other):
        return self * other


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul"):
    setattr(Column, f"__{_name}__", lambda self, other, name=_name: _strict(getattr(operator, name), self, other))


def column(expression):
    """A text is a name, perhaps between backticks."""
    if isinstance(expression, Column):
        return expression
    return _named(re.sub("`((?:[^`]|``)*)`", lambda found: found[1].replace("``", "`"), expression))


def _named(name):
    def bind(rows):
        place = rows.index(name)
        return lambda index: rows.tuples[index][place]

    return Column(bind, name)


def lit(value):
    return value if isinstance(value, Column) else Column(lambda _: lambda _: value)


def _each(function, *arguments):
    def bind(rows):
        bound = [lit(argument).bind(rows) for argument in arguments]
        return lambda index: function(*(evaluate(index) for evaluate in bound))

    return Column(bind)


def _strict(function, *arguments):
    """NULL if an argument is."""
    return _each(lambda *values: None if None in values else function(*values), *arguments)


def when(condition, value):
    return _case(((condition, lit(value)),))


def _case(branches):
    def bind(rows):
        bound = [(condition.bind(rows), value.bind(rows)) for condition, value in branches]
        return lambda index: next((value(index) for condition, value in bound if condition(index)), None)

    return Column(bind, branches=branches)


def cast(value, lake_type):
    if isinstance(value, str) and lake_type == "string":  # the usual case, which Arrow would make slow
        return value
    if isinstance(value, list):
        return repr(value) if lake_type == "string" else value
    return pa.scalar(value).cast(arrow_type("bigint" if lake_type == "long" else lake_type)).as_py()


def hashable(values):
    return tuple(tuple(value) if isinstance(value, list) else value for value in values)


@dataclass(frozen=True)
class Window:
    partition: tuple
    order: tuple = ()
    holds_ties: bool = True

    def rowsBetween(self, start, end):
        if (start, end) != (-sys.maxsize, 0):
            unsupported(f"frame from {start} to {end}")
        return replace(self, holds_ties=False)

    def orderBy(self, *order):
        return replace(self, order=tuple(map(column, order)))

    def groups(self, rows):
        """The indexes of each partition in order, each with what it is ordered by."""
        keys, ranks = ([rows.values(expression) for expression in part] for part in (self.partition, self.order))
        indexes, groups = list(range(len(rows.tuples))), {}
        for expression, values in reversed(list(zip(self.order, ranks, strict=True))):
            indexes.sort(
                key=lambda at, values=values: (values[at] is not None, values[at]), reverse=expression.descending
            )
        for index in indexes:
            groups.setdefault(hashable(key[index] for key in keys), []).append(
                (index, [rank_values[index] for rank_values in ranks])
            )
        return groups.values()


@dataclass(frozen=True)
class Aggregate:
    """Or any other function of several rows."""

    value: object
    result: Callable  # of a partition's values, a row's place among them, and the end of that row's frame

    def of_all(self, rows):
        return self.result(rows.values(self.value), 0, len(rows.tuples))

    def over(self, window):
        def bind(rows):
            values, results = rows.values(self.value), {}
            for group in window.groups(rows):
                group_values = [values[index] for index, _ in group]
                ends = {hashable(rank): place + 1 for place, (_, rank) in enumerate(group)}
                for place, (index, rank) in enumerate(group):
                    end = ends[hashable(rank)] if window.holds_ties else place + 1
                    results[index] = self.result(group_values, place, end)
            return results.__getitem__

        return Column(bind)


def _lead(value, offset=1):
    return Aggregate(
        value,
        lambda group_values, place, _: (
            group_values[place + offset] if 0 <= place + offset < len(group_values) else None
        ),
    )


def _without_nulls(function, values):
    present = [value for value in values if value is not None]
    return function(present) if present else None


def _aggregate(function):
    return lambda value: Aggregate(value, lambda group_values, _, end: _without_nulls(function, group_values[:end]))


def _across(function):
    return lambda *values: _each(lambda *row_values: _without_nulls(function, row_values), *map(column, values))


def _raise(message):
    raise SparkRuntimeException(f"[USER_RAISED_EXCEPTION] {message}")


FUNCTIONS = {
    "col": column,
    "lit": lit,
    "when": when,
    "expr": lambda sql: parsed(sql),
    "array": lambda *values: _each(lambda *row_values: row_values, *values),
    "array_compact": partial(_strict, lambda values: [value for value in values if value is not None]),
    "array_contains": lambda values, value: _strict(operator.contains, column(values), value),
    "size": lambda values: _strict(len, column(values)),
    "coalesce": _across(operator.itemgetter(0)),
    "explode": lambda value: replace(value, explodes=True),
    "desc": lambda name: replace(column(name), descending=True),
    "abs": lambda value: _strict(abs, column(value)),
    "substring": lambda value, start, length: _strict(lambda text: text[start - 1 :][:length], column(value)),
    "struct": lambda *values: _each(lambda *row_values: row_values, *map(column, values)),
    "timestamp_micros": partial(_strict, lambda micros: datetime.fromtimestamp(0, UTC) + timedelta(0, 0, micros)),
    "get_json_object": lambda value, path: _strict(lambda text: json.loads(text).get(path[2:]), value),
    "raise_error": partial(_each, _raise),
    "greatest": _across(max),
    "least": _across(min),
    "lead": _lead,
    "lag": lambda value: _lead(value, -1),
    "first": lambda value: Aggregate(value, lambda group_values, *_: group_values[0]),
    "last": lambda value, _ignores_nulls: _aggregate(operator.itemgetter(-1))(value),
    "row_number": lambda: Aggregate(lit(None), lambda _, place, __: place + 1),
    "sum": _aggregate(sum),
    "min": _aggregate(min),
    "max": _aggregate(max),
    "count": lambda value: Aggregate(
        value, lambda group_values, _, end: sum(item is not None for item in group_values[:end])
    ),
    "collect_list": lambda name: SimpleNamespace(
        alias=lambda alias: lambda rows: {alias: [value for value in rows.values(name) if value is not None]}
    ),
}
_OPERATORS = {
    exp.And: operator.and_,
    exp.Or: operator.or_,
    exp.EQ: operator.eq,
    exp.NEQ: operator.ne,
    exp.LT: operator.lt,
    exp.LTE: operator.le,
    exp.GT: operator.gt,
    exp.GTE: operator.ge,
    exp.Is: Column.eqNullSafe,
}


@cache
def parsed(sql):
    return _of(sqlglot.parse_one(sql, dialect="spark"))


def _of(node):
    match node:
        case exp.Alias():
            return _of(node.this).alias(node.alias)
        case exp.Column():
            return _named(node.name)
        case exp.Null() | exp.Boolean() | exp.Literal() | exp.Neg():
            return lit(node.to_py())
        case exp.Cast():
            return _of(node.this).cast(node.to.sql("spark").lower().replace(" ", ""))
        case exp.Coalesce():
            return _across(operator.itemgetter(0))(*map(_of, (node.this, *node.expressions)))
        case exp.DateFromUnixDate():
            return lit(date(1970, 1, 1) + timedelta(node.this.to_py()))
        case exp.Paren():
            return _of(node.this)
        case exp.Not():
            return ~_of(node.this)
        case exp.If():
            return when(_of(node.this), _of(node.args["true"])).otherwise(_of(node.args["false"]))
        case exp.Min() | exp.Max():
            return FUNCTIONS[node.key](_of(node.this))
        case exp.In():
            return _of(node.this).isin([literal.to_py() for literal in node.expressions])
    if type(node) not in _OPERATORS:
        unsupported(f"SQL such as {node.sql('spark')}")
    return _OPERATORS[type(node)](_of(node.left), _of(node.right))
