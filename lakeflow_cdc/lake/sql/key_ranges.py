"""Conditions that hold for the keys of some rows, and that let Spark skip files, row groups and pages.

A bounded number of ranges lets Delta skip files, which a list of values would not: Delta looks only at a list's least
and greatest value. Short lists beside the ranges let Parquet and Iceberg skip what lies between the keys of one range.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from heapq import nlargest
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from lakeflow_cdc.lake.sql.calendar import clear_of_the_gap
from lakeflow_cdc.model.log.bounds import ends_of
from lakeflow_cdc.model.schema.table import TEXT_PREFIX, Column, TableSchema
from lakeflow_cdc.model.text.spark_sql import literal, quote

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

MOST_RANGES = 512
# With many more ranges, generated code passes the JVM's limit for a method, and Spark falls back after some seconds.
CHEAP_RANGES = 64
MOST_VALUES = 2000
VALUES_IN_A_LIST = 100  # Iceberg ignores a list of over 200
# Ranges that must each stand for more keys than this skip little. So few are kept, which cost a row next to nothing.
_KEYS_FOR_A_RANGE, _FEW_RANGES = 8, 16
# Spark takes about as long to plan and compile one more range as to read so much of a table.
_BYTES_FOR_A_CHEAP_RANGE, _BYTES_FOR_A_RANGE = 512 << 10, 8 << 20
_SMALLEST_TABLE_BYTES = 16 << 20
_MOST_COLUMNS = 12
_LONGEST_END_BYTES = 200
_FEWEST_ROWS_TO_SKIP = 1000
_BYTES, _INTEGERS, _TIMES = ("string", "binary"), ("int", "bigint"), ("date", "timestamp", "timestamp_ntz")
_SUMMARY = "index int, has_null boolean, least array<string>, greatest array<string>, listed array<string>"
_TEXTS = pa.list_(pa.string())

# A range includes both ends. They are as `Bounds` has them, but text is in UTF-8, whose order is the lake's.
Range = tuple[Any, Any]


@dataclass(frozen=True)
class KeyRanges:
    """By column, the ranges that hold every row's value, and for some columns the values too. All are SQL."""

    ranges: Mapping[str, Sequence[tuple[str, str]]] = field(default_factory=dict)
    with_null: frozenset[str] = frozenset()
    values: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def conditions(self, prefix: str = "") -> list[str]:
        """Return conditions that every one of the rows meets."""
        found = []
        for name in {**self.ranges, **self.values}:
            column = prefix + quote(name)
            tests = [_in_ranges(column, self.ranges[name])] if self.ranges.get(name) else []
            if name in self.values:
                tests.append(_in_lists(column, self.values[name]))
            ways = [f"{column} IS NULL"] if name in self.with_null else []
            if tests:
                ways.append(" AND ".join(tests))
            found.append(f"({' OR '.join(ways)})")
        return found

    def narrowed(self, rows: "DataFrame") -> "DataFrame":
        return rows.where(" AND ".join(self.conditions())) if self.ranges else rows


NO_RANGES = KeyRanges()


def _in_ranges(column: str, ranges: Sequence[tuple[str, str]]) -> str:
    return f"{column} >= {ranges[0][0]} AND {column} <= {ranges[-1][1]}{_in_no_gap(column, ranges)}"


def _in_no_gap(column: str, ranges: Sequence[tuple[str, str]]) -> str:
    """The condition is a binary search, so that a row costs few comparisons and the expression is shallow."""
    if not (half := len(ranges) // 2):
        return ""
    lower = f"{column} <= {ranges[half - 1][1]}{_in_no_gap(column, ranges[:half])}"
    upper = f"{column} >= {ranges[half][0]}{_in_no_gap(column, ranges[half:])}"
    return f" AND ({lower} OR {upper})"


def _in_lists(column: str, values: Sequence[str]) -> str:
    lists = (values[start : start + VALUES_IN_A_LIST] for start in range(0, len(values), VALUES_IN_A_LIST))
    return "(" + " OR ".join(f"{column} IN ({', '.join(listed)})" for listed in lists) + ")"


def ranges_worth(table_bytes: int | None) -> int:
    """Return how many ranges pay for themselves. It is 0 for a table that is read sooner than they are found."""
    if table_bytes is None:
        return CHEAP_RANGES
    if table_bytes < _SMALLEST_TABLE_BYTES:
        return 0
    cheap = min(table_bytes // _BYTES_FOR_A_CHEAP_RANGE, CHEAP_RANGES)
    return max(cheap, min(table_bytes // _BYTES_FOR_A_RANGE, MOST_RANGES))


def ranges_of_rows(rows: "DataFrame", schema: TableSchema, most: int) -> KeyRanges:
    """Find the ranges of the key. With no key, take all columns but the text columns, which a landed row may lack."""
    columns = schema.key_columns or [column for column in schema.columns if not column.name.startswith(TEXT_PREFIX)]
    return key_ranges(rows, columns, most, are_unique=bool(schema.key))


def key_ranges(rows: "DataFrame", columns: Iterable[Column], most: int, are_unique: bool = False) -> KeyRanges:
    """Find about `most` ranges and up to MOST_VALUES values in all, of which the earlier columns take what they need.

    This computes `rows`, which must give the same again. `are_unique` says that the columns are the table's key.
    """
    given = list(columns)
    usable = [column for column in given if _is_ordered(column)][:_MOST_COLUMNS]
    if not (most and usable):
        return NO_RANGES
    counts_rows = are_unique and len(given) == 1 and usable[0].lake_type in _INTEGERS
    task = partial(_summarize, usable, most, _FEWEST_ROWS_TO_SKIP if counts_rows else 1)
    found = {usable[row["index"]].name: row for row in _in_one_task(rows, usable).mapInArrow(task, _SUMMARY).collect()}
    return KeyRanges(
        {name: list(zip(row.least, row.greatest, strict=True)) for name, row in found.items()},
        frozenset(name for name, row in found.items() if row.has_null),
        {name: row.listed for name, row in found.items() if row.listed},
    )


def listed_keys(rows: "DataFrame", columns: Sequence[Column]) -> list[list[str]] | None:
    """Return each row's values as SQL. Return None for no rows or too many, or if a value has no literal."""
    if not all(map(_is_ordered, columns)):
        return None
    keys = _in_one_task(rows, columns).mapInArrow(partial(_list_keys, columns), "key array<string>").collect()
    return [row.key for row in keys] or None


def _in_one_task(rows: "DataFrame", columns: Sequence[Column]) -> "DataFrame":
    """Select the columns under numbers, since `mapInArrow` fails on a name that holds a dot or a backtick."""
    return rows.selectExpr(*(f"{quote(column.name)} AS c{index}" for index, column in enumerate(columns))).coalesce(1)


def is_listable(column: Column) -> bool:
    """Spark moves some old days as it hands them to Parquet, so an IN list of dates or times would miss rows."""
    return column.lake_type not in _TIMES


def _is_ordered(column: Column) -> bool:
    return column.lake_type in (*_BYTES, *_INTEGERS, *_TIMES) or column.lake_type.endswith(",0)")


@dataclass
class _Seen:
    """What a task has seen of one column."""

    ranges: list[Range] = field(default_factory=list)
    values: set[Any] = field(default_factory=set)  # it stops growing once it has more than MOST_VALUES
    has_null: bool = False


def _summarize(
    columns: Sequence[Column], most: int, narrowest: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    found = {index: _Seen() for index in range(len(columns))}
    for batch in batches:
        for index, seen in list(found.items()):
            if (ends := _ends(pc.unique(batch[index]).drop_null(), columns[index])) is None:
                del found[index]
                continue
            seen.has_null |= bool(batch[index].null_count)
            seen.ranges = joined([*seen.ranges, *zip(ends, ends, strict=True)], most, narrowest)
            if len(seen.values) <= MOST_VALUES:
                seen.values.update(ends)
    ranges_left, values_left = most, MOST_VALUES
    for index, seen in found.items():
        column, values = columns[index], sorted(seen.values)
        schema = TableSchema((column,), ())
        cleared = (clear_of_the_gap({column.name: ends}, schema)[column.name] for ends in seen.ranges)
        ranges = joined(cleared, max(ranges_left, 1), narrowest)
        skips_more = len(joined(zip(values, values, strict=True), MOST_VALUES, narrowest)) > len(ranges)
        listed = values if skips_more and is_listable(column) and len(values) <= values_left else []
        ranges_left, values_left = ranges_left - len(ranges), values_left - len(listed)
        if ranges or seen.has_null:
            parts = [least for least, _ in ranges], [greatest for _, greatest in ranges], listed
            as_sql = (pa.array([[end_sql(end, column) for end in part]], _TEXTS) for part in parts)
            names = ["index", "has_null", "least", "greatest", "listed"]
            yield pa.record_batch([pa.array([index], pa.int32()), [seen.has_null], *as_sql], names)


def _list_keys(columns: Sequence[Column], batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    keys: list[list[str]] = []
    for batch in batches:
        if len(keys) + len(batch) > MOST_VALUES:
            return
        parts = []
        for values, column in zip(batch.columns, columns, strict=True):
            if values.null_count or (ends := _ends(values, column)) is None:
                return
            parts.append([end_sql(end, column) for end in ends])
        keys += map(list, zip(*parts, strict=True))
    yield pa.record_batch([pa.array(keys, _TEXTS)], ["key"])


def _ends(values: pa.Array, column: Column) -> list[Any] | None:
    """Return values without NULLs as the ends of ranges, or None if one is too long to stand in a statement."""
    if column.lake_type not in _BYTES:
        return ends_of(values)
    ends = values.cast(pa.large_binary()).to_pylist()
    return ends if max(map(len, ends), default=0) <= _LONGEST_END_BYTES else None


def end_sql(end: int | str | bytes, column: Column) -> str:
    """Return a bare literal where SQL has one, since Delta's `replaceWhere` skips no file by a CAST."""
    if column.lake_type in _INTEGERS:
        return f"{end!r}L" if column.lake_type == "bigint" else repr(end)
    if not isinstance(end, bytes):
        return literal(end, column.lake_type)
    return f"X'{end.hex()}'" if column.lake_type == "binary" else literal(end.decode(), column.lake_type)


def joined(ranges: Iterable[Range], most: int, narrowest: int = 1) -> list[Range]:
    """Return at most `most` ranges, in order, that hold all of `ranges`. The widest gaps over `narrowest` stay."""
    apart: list[Range] = []
    for least, greatest in sorted(ranges):
        if apart and least <= apart[-1][1]:
            apart[-1] = (apart[-1][0], max(apart[-1][1], greatest))
        else:
            apart.append((least, greatest))
    gaps = [_number(after[0]) - _number(before[1]) for before, after in pairwise(apart)]
    wide = [index for index, gap in enumerate(gaps) if gap > narrowest]
    count = min(most, _FEW_RANGES) if len(wide) > _KEYS_FOR_A_RANGE * most else most
    kept = sorted(nlargest(count - 1, wide, gaps.__getitem__))
    return [(apart[before + 1][0], apart[last][1]) for before, last in pairwise([-1, *kept, len(gaps)]) if apart]


def _number(end: int | bytes) -> int:
    return end if isinstance(end, int) else int.from_bytes(end.ljust(_LONGEST_END_BYTES, b"\0"))
