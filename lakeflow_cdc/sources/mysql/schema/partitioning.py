"""Describes a table's RANGE or LIST partitions, and turns a set of partitions into a condition on their rows."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import groupby, product
from math import inf
from typing import Literal, cast, get_args

from lakeflow_cdc.model.log.deletions import ColumnMatch, Condition, DatePart, Deletion
from lakeflow_cdc.model.stored import stored

DATE_PARTS: tuple[str, ...] = get_args(DatePart)
DAYS_TO_1970 = 719_528  # as TO_DAYS counts
MICROS_A_DAY = 86_400_000_000
_MICROS_A_SECOND = 1_000_000
_UNIX_ORDINAL = date(1970, 1, 1).toordinal()
_FIRST_DAY, _END_DAY = date.min.toordinal() - _UNIX_ORDINAL, date.max.toordinal() + 1 - _UNIX_ORDINAL
_MAX_DELETION_LENGTH = 30_000  # characters of its repr. A deletion must fit in a message's header.

Kind = Literal["integer", "date", "datetime", "timestamp", "text"]
Value = int | str | None


@stored("column kind function")
@dataclass(frozen=True)
class Term:
    """One part of the partitioning expression: a column, or a function of a column."""

    column: str
    kind: Kind
    function: str | None = None  # YEAR, TO_DAYS, TO_SECONDS, UNIX_TIMESTAMP, or one of DATE_PARTS

    @property
    def is_temporal(self) -> bool:
        return self.kind not in ("integer", "text")


@stored("name values")
@dataclass(frozen=True)
class Partition:
    """One partition and its values. A date is a number, as in `Bounds`.

    For LIST, `values` has a tuple for each entry, in which None is NULL. For RANGE, the only tuple is the upper bound,
    which stops short at MAXVALUE.
    """

    name: str  # in lower case
    values: tuple[tuple[Value, ...], ...]


@stored("method terms partitions")
@dataclass(frozen=True)
class Partitioning:
    """A table's PARTITION BY clause."""

    method: Literal["RANGE", "LIST"]
    terms: tuple[Term, ...]
    partitions: tuple[Partition, ...]

    def deletion(self, clause: str, names: Collection[str]) -> Deletion | None:
        """Return the deletion of these partitions' rows, or None if it cannot be expressed, as for a subpartition."""
        if not {partition.name for partition in self.partitions} >= set(names):
            return None
        if self.method == "RANGE":
            deletion = Deletion(clause, tuple(self._in_ranges(names)), self._placed_by_range())
        else:
            chosen = (partition for partition in self.partitions if partition.name in names)
            deletion = Deletion(clause, tuple(_listed(self.terms, chosen)), self._placed_by_list())
        return deletion if len(repr(deletion)) <= _MAX_DELETION_LENGTH else None

    def ends_below(self, partitioning: "Partitioning") -> bool:
        """Return whether both partitionings are by RANGE, and this one has the lower last bound."""
        ends = [(*scheme.partitions[-1].values[0], inf) for scheme in (self, partitioning) if scheme.method == "RANGE"]
        return len(ends) == 2 and ends[0] < ends[1]

    def _in_ranges(self, names: Collection[str]) -> Iterator[tuple[ColumnMatch, ...]]:
        lower: tuple[Value, ...] | None = None
        for is_chosen, run in groupby(self.partitions, lambda partition: partition.name in names):
            [upper] = list(run)[-1].values
            if is_chosen:
                above = [()] if lower is None else _at_least(self.terms, lower)
                yield from (first + second for first, second in product(above, _less_than(self.terms, upper)))
            lower = upper

    def _placed_by_range(self) -> Condition | None:
        """Return a condition for the rows whose partition is certain, or None if that holds for all rows.

        A zero date lands as NULL, and a function may turn it into 0. Usually NULL and 0 are both in the first
        partition.
        """
        term, first_bound = self.terms[0], self.partitions[0].values[0]
        return (
            ((ColumnMatch(term.column),),) if term.function and first_bound and cast(int, first_bound[0]) <= 0 else None
        )

    def _placed_by_list(self) -> Condition | None:
        """Return a condition for the rows whose partition is certain, or None if that holds for all rows.

        A collation may accept other spellings of a listed text, and a zero date may be listed apart from NULL.
        """
        texts = [index for index, term in enumerate(self.terms) if term.kind == "text"]
        dates = [ColumnMatch(term.column) for term in self.terms if term.is_temporal]
        entries = [entry for partition in self.partitions for entry in partition.values]
        if len(self.terms) > 1 and texts:  # two spellings of one text may each be listed, beside other values
            return tuple((*group, *dates) for group in _listed(self.terms, self.partitions))
        listed_texts = [_one_of(self.terms[index], [entry[index] for entry in entries]) for index in texts]
        return ((*listed_texts, *dates),) if listed_texts or dates else None


def _less_than(terms: Sequence[Term], bound: Sequence[Value]) -> Iterator[tuple[ColumnMatch, ...]]:
    """Yield the alternatives for a row below the bound. MySQL compares column by column, and sorts NULL first."""
    equal: tuple[ColumnMatch, ...] = ()
    for term, value in zip(terms, cast(Sequence[int], bound), strict=False):
        yield (*equal, _between(term, None, value, null=True))
        equal += (_between(term, value, value + 1),)
    if len(bound) < len(terms):
        yield equal


def _at_least(terms: Sequence[Term], bound: Sequence[Value]) -> Iterator[tuple[ColumnMatch, ...]]:
    equal: tuple[ColumnMatch, ...] = ()
    for index, (term, value) in enumerate(zip(terms, cast(Sequence[int], bound), strict=False)):
        yield (*equal, _between(term, value + (index < len(terms) - 1), None))
        equal += (_between(term, value, value + 1),)


def _listed(terms: Sequence[Term], partitions: Iterable[Partition]) -> Iterator[tuple[ColumnMatch, ...]]:
    entries, [first, *others] = [entry for partition in partitions for entry in partition.values], terms
    if others:
        yield from (tuple(map(_one_of, terms, ([value] for value in entry))) for entry in entries)
    elif first.function in (None, *DATE_PARTS):
        yield (_one_of(first, [value for (value,) in entries]),)
    else:
        yield from ((_between(first, value, value + 1),) for (value,) in entries if isinstance(value, int))


def _one_of(term: Term, values: Sequence[Value]) -> ColumnMatch:
    listed = tuple(value for value in values if value is not None)
    return ColumnMatch(term.column, cast(DatePart | None, term.function), values=listed, null=None in values)


def _between(term: Term, start: int | None, end: int | None, null: bool = False) -> ColumnMatch:
    """Match the rows whose term is in `[start, end)`. The limits are on the column itself, so files can be skipped."""
    if term.function in DATE_PARTS or not term.is_temporal:
        return ColumnMatch(term.column, cast(DatePart | None, term.function), start, end, null=null)
    day = 1 if term.kind == "date" else MICROS_A_DAY
    earliest, beyond = _FIRST_DAY * day, _END_DAY * day
    low = earliest if start is None else max(_first_reaching(term, start), earliest)
    high = beyond if end is None else min(_first_reaching(term, end), beyond)
    if low >= high:
        return ColumnMatch(term.column, values=(), null=null)
    return ColumnMatch(term.column, None, low if low > earliest else None, high if high < beyond else None, null=null)


def _first_reaching(term: Term, value: int) -> int:
    """Return the column's smallest value for which the term is at least `value`."""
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
