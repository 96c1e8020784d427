"""How a table's rows are spread over RANGE or LIST partitions, and so which rows some of them hold."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import groupby, product
from math import inf
from typing import Literal, cast, get_args

from lakeflow_cdc.model.log.deletions import Condition, DatePart, Deletion, Match
from lakeflow_cdc.model.stored import stored

DATE_PARTS: tuple[str, ...] = get_args(DatePart)
DAYS_TO_1970 = 719_528  # as TO_DAYS counts
MICROS_A_DAY = 86_400_000_000
_MICROS_A_SECOND = 1_000_000
_UNIX_ORDINAL = date(1970, 1, 1).toordinal()
_FIRST_DAY, _END_DAY = date.min.toordinal() - _UNIX_ORDINAL, date.max.toordinal() + 1 - _UNIX_ORDINAL
_LONGEST_DELETION = 30_000  # in its repr. It must fit in a message's header.

Kind = Literal["integer", "date", "datetime", "timestamp", "text"]
Value = int | str | None


@stored("column kind function")
@dataclass(frozen=True)
class Term:
    """One thing by which rows are placed: a column, or a function of it."""

    column: str
    kind: Kind
    function: str | None = None  # YEAR, TO_DAYS, TO_SECONDS, UNIX_TIMESTAMP, or one of DATE_PARTS

    @property
    def is_temporal(self) -> bool:
        return self.kind not in ("integer", "text")


@stored("name values")
@dataclass(frozen=True)
class Partition:
    """`values` has a tuple for each entry of a list, where None is NULL.

    A range has one, its upper bound, which stops short where MAXVALUE stands. A date is as in `Bounds`.
    """

    name: str  # in lower case
    values: tuple[tuple[Value, ...], ...]


@stored("method terms partitions")
@dataclass(frozen=True)
class Partitioning:
    method: Literal["RANGE", "LIST"]
    terms: tuple[Term, ...]
    partitions: tuple[Partition, ...]

    def deletion(self, clause: str, names: Collection[str]) -> Deletion | None:
        """Of the rows in those partitions. None if they cannot be told, as for the name of a subpartition."""
        if not {partition.name for partition in self.partitions} >= set(names):
            return None
        if self.method == "RANGE":
            found = Deletion(clause, tuple(self._in_ranges(names)), self._placed_by_range())
        else:
            chosen = (partition for partition in self.partitions if partition.name in names)
            found = Deletion(clause, tuple(_listed(self.terms, chosen)), self._placed_by_list())
        return found if len(repr(found)) <= _LONGEST_DELETION else None

    def ends_below(self, other: "Partitioning") -> bool:
        """Whether both are ranges, and the last bound of this one is the lower."""
        ends = [(*scheme.partitions[-1].values[0], inf) for scheme in (self, other) if scheme.method == "RANGE"]
        return len(ends) == 2 and ends[0] < ends[1]

    def _in_ranges(self, names: Collection[str]) -> Iterator[tuple[Match, ...]]:
        lower: tuple[Value, ...] | None = None
        for is_chosen, run in groupby(self.partitions, lambda partition: partition.name in names):
            [upper] = list(run)[-1].values
            if is_chosen:
                above = [()] if lower is None else _at_least(self.terms, lower)
                yield from (first + second for first, second in product(above, _less_than(self.terms, upper)))
            lower = upper

    def _placed_by_range(self) -> Condition | None:
        """A zero date lands as NULL, and a function may make 0 of it. Mostly both lie in the first partition."""
        term, first_bound = self.terms[0], self.partitions[0].values[0]
        return ((Match(term.column),),) if term.function and first_bound and cast(int, first_bound[0]) <= 0 else None

    def _placed_by_list(self) -> Condition | None:
        """A collation may take other spellings for a listed text, and a zero date may be listed apart from NULL."""
        texts = [index for index, term in enumerate(self.terms) if term.kind == "text"]
        dates = [Match(term.column) for term in self.terms if term.is_temporal]
        entries = [entry for partition in self.partitions for entry in partition.values]
        if len(self.terms) > 1 and texts:  # two spellings of one text may each be listed, beside other values
            return tuple((*group, *dates) for group in _listed(self.terms, self.partitions))
        known = [_one_of(self.terms[index], [entry[index] for entry in entries]) for index in texts]
        return ((*known, *dates),) if known or dates else None


def _less_than(terms: Sequence[Term], bound: Sequence[Value]) -> Iterator[tuple[Match, ...]]:
    """MySQL compares tuples column by column, and takes NULL for less than any value."""
    equal: tuple[Match, ...] = ()
    for term, value in zip(terms, cast(Sequence[int], bound), strict=False):
        yield (*equal, _between(term, None, value, null=True))
        equal += (_between(term, value, value + 1),)
    if len(bound) < len(terms):
        yield equal


def _at_least(terms: Sequence[Term], bound: Sequence[Value]) -> Iterator[tuple[Match, ...]]:
    equal: tuple[Match, ...] = ()
    for index, (term, value) in enumerate(zip(terms, cast(Sequence[int], bound), strict=False)):
        yield (*equal, _between(term, value + (index < len(terms) - 1), None))
        equal += (_between(term, value, value + 1),)


def _listed(terms: Sequence[Term], partitions: Iterable[Partition]) -> Iterator[tuple[Match, ...]]:
    entries, [first, *others] = [entry for partition in partitions for entry in partition.values], terms
    if others:
        yield from (tuple(map(_one_of, terms, ([value] for value in entry))) for entry in entries)
    elif first.function in (None, *DATE_PARTS):
        yield (_one_of(first, [value for (value,) in entries]),)
    else:
        yield from ((_between(first, value, value + 1),) for (value,) in entries if isinstance(value, int))


def _one_of(term: Term, values: Sequence[Value]) -> Match:
    listed = tuple(value for value in values if value is not None)
    return Match(term.column, cast(DatePart | None, term.function), values=listed, null=None in values)


def _between(term: Term, start: int | None, end: int | None, null: bool = False) -> Match:
    """The rows for which the term is in `[start, end)`. Limits on the column itself let files be skipped."""
    if term.function in DATE_PARTS or not term.is_temporal:
        return Match(term.column, cast(DatePart | None, term.function), start, end, null=null)
    day = 1 if term.kind == "date" else MICROS_A_DAY
    least, beyond = _FIRST_DAY * day, _END_DAY * day
    low = least if start is None else max(_first_reaching(term, start), least)
    high = beyond if end is None else min(_first_reaching(term, end), beyond)
    if low >= high:
        return Match(term.column, values=(), null=null)
    return Match(term.column, None, low if low > least else None, high if high < beyond else None, null=null)


def _first_reaching(term: Term, value: int) -> int:
    """The column's least value for which the term is at least that."""
    match term.function:
        case None:
            return value
        case "YEAR":
            year = max(value, date.min.year)
            days = _END_DAY if year > date.max.year else date(year, 1, 1).toordinal() - _UNIX_ORDINAL
            micros = days * MICROS_A_DAY
        case "TO_DAYS":
            micros = (value - DAYS_TO_1970) * MICROS_A_DAY
        case "TO_SECONDS":
            micros = value * _MICROS_A_SECOND - DAYS_TO_1970 * MICROS_A_DAY
        case _:
            micros = value * _MICROS_A_SECOND
    return -(-micros // MICROS_A_DAY) if term.kind == "date" else micros
