"""Decides how a foreign table gets the landed columns, or why it must be left alone. Nothing here does I/O."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from lakeflow_cdc.lake.adoption.consent import Consent
from lakeflow_cdc.lake.adoption.foreign import ForeignColumn, ForeignTable
from lakeflow_cdc.lake.sql import datetimes
from lakeflow_cdc.model.schema.layout import Layout, Partition
from lakeflow_cdc.model.schema.table import Column, TableSchema
from lakeflow_cdc.model.schema.target import find

# With these features, a change to a row costs that row. Without them, it costs the row's file.
_FOR_CHEAP_MERGES: tuple[Consent, ...] = ("deletion-vectors", "format-version-2")
_STILL_PARTITIONED = (
    "Its versions are partitioned by {}, and Spark could not merge into it without that column as it is. "
    "Land the column, as with a rule's `derive`, or move the table away to have it copied."
)
_RULED_OUT = "Its rule's `table_properties` turn `{}` off. Take that out, or allow `rewrite` instead."


@dataclass(frozen=True)
class Plan:
    """What readies a table. If there are `obstacles`, nothing may be done. The texts are whole sentences."""

    obstacles: tuple[str, ...] = ()
    features: tuple[Consent, ...] = ()  # those that the table gains
    in_utc: bool = False  # whether the table stores its DATETIME columns as TIMESTAMP
    rewrites: bool = False
    changes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Difference:
    """A way in which the table is not as it must be. A rewrite ends any difference."""

    cause: str
    in_place: bool = False  # whether a change of metadata ends it too
    feature: Consent | None = None  # which that change needs, and the table lacks
    other_remedy: str | None = None


def plan_for(
    table: ForeignTable, schema: TableSchema, layout: Layout, allowed: Collection[Consent], hidden: Collection[str] = ()
) -> Plan:
    """Return the least change that gives the table the schema's landed columns and the layout.

    `hidden` has those of the table's columns that a rule excludes or hashes.
    """
    if table.obstacles:
        return Plan(table.obstacles)
    in_utc = _stays_in_utc(table, schema, allowed)
    wanted = datetimes.as_stored(schema, datetimes.listing(()) if in_utc else {}).landed_columns
    surplus = [old.name for old in table.columns if not any(old.stands_for(column.name) for column in wanted)]
    differences = [*_of_columns(table, wanted, surplus), *_of_layout(table, wanted, layout)]
    if excluded := [name for name in surplus if name in hidden]:  # A drop would leave the values in its files.
        differences.append(_Difference(f"Its files hold {_listed(excluded)}, which a rule hides."))
    for_rewrite = [item for item in differences if not (item.in_place and item.feature in (None, *allowed))]
    rewrites = bool(for_rewrite)
    odd_names = [column.name for column in wanted if not table.is_plain_name(column.name)]
    zoneless = [column.name for column in wanted if datetimes.LANDED in column.lake_type]  # also within an array

    needed = {*_FOR_CHEAP_MERGES, *(item.feature for item in differences if not rewrites)}
    needed |= {"column-mapping"} if odd_names else set()
    needed |= {"timestamp-ntz"} if zoneless else set()
    features = tuple(feature for feature in table.lacks if feature in needed and feature in allowed)

    obstacles = (
        *(_STILL_PARTITIONED.format(name) for name in _lost_partition_columns(table, wanted, rewrites)),
        *(_RULED_OUT.format(feature) for feature in features if feature in table.ruled_out),
    ) or tuple(_lacking_consents(table, for_rewrite, surplus, odd_names, zoneless, allowed))
    if obstacles:
        return Plan(obstacles)
    changes = [f"It gains `{feature}`, so {table.lacks[feature]}." for feature in features]
    changes += _rewriting(table, for_rewrite, surplus) if rewrites else _in_place(table, wanted, surplus)
    warnings = _warnings(table, schema, features, in_utc, rewrites)
    return Plan((), features, in_utc, rewrites, tuple(changes), tuple(warnings))


def _lacking_consents(
    table: ForeignTable,
    for_rewrite: Sequence[_Difference],
    surplus: Sequence[str],
    odd_names: Sequence[str],
    zoneless: Sequence[str],
    allowed: Collection[Consent],
) -> Iterator[str]:
    if "rewrite" not in allowed:
        yield from (_remedy(difference, table) for difference in for_rewrite)
    if surplus and "drop-columns" not in allowed:
        yield f"It has columns that the pipeline does not land: {_listed(surplus)}. To drop them, allow `drop-columns`."
    if odd_names and "column-mapping" in table.lacks and "column-mapping" not in allowed:
        cause = f"The name {odd_names[0]} needs column mapping, with which {table.lacks['column-mapping']}."
        yield f"{cause} Allow `column-mapping`, or exclude the column."
    if zoneless and "timestamp-ntz" in table.lacks and "timestamp-ntz" not in allowed:
        cause = f"The type of {zoneless[0]} needs timestampNtz, with which {table.lacks['timestamp-ntz']}."
        yield f"{cause} Allow `timestamp-ntz`, or exclude the column."


def _stays_in_utc(table: ForeignTable, schema: TableSchema, allowed: Collection[Consent]) -> bool:
    """Return whether DATETIME is stored as TIMESTAMP. That needs neither a rewrite nor a new feature."""
    found = filter(None, map(table.column_for, datetimes.datetime_names(schema.columns)))
    types = {column.stored_type for column in found}
    if "timestamp-ntz" in allowed or datetimes.LANDED in types:
        return False
    return datetimes.STORED in types or "timestamp-ntz" in table.lacks


def _of_columns(table: ForeignTable, wanted: Sequence[Column], surplus: Sequence[str]) -> Iterator[_Difference]:
    def in_place(cause: str, feature: Consent) -> _Difference:
        return _Difference(cause, True, feature if feature in table.lacks else None)

    pairs = [(old, column) for column in wanted if (old := table.column_for(column.name))]
    retyped = [(old, column) for old, column in pairs if old.stored_type != column.lake_type]
    narrow = [(old, column) for old, column in retyped if table.widens(old.stored_type, column.lake_type)]
    if narrow:
        yield in_place(f"Some types are narrower than those that land: {_types(narrow)}.", "type-widening")
    if others := [pair for pair in retyped if pair not in narrow]:
        yield _Difference(f"Some types are not those that land: {_types(others)}.")
    if recased := [f"{old.name} for {column.name}" for old, column in pairs if old.name != column.name]:
        yield in_place(f"Some names differ by case: {_listed(recased)}.", "column-mapping")
    if surplus:
        yield in_place(f"It must lose {_listed(surplus)}.", "column-mapping")


def _of_layout(table: ForeignTable, wanted: Sequence[Column], layout: Layout) -> Iterator[_Difference]:
    columns = (find(wanted, partition.column) for partition in table.partition_by)
    may_stay = all(column and table.partitions_by(column.lake_type) for column in columns)
    partitions = [[_partition_text(item) for item in side.partition_by] for side in (table, layout)]
    arrangements = {"partition_by": partitions}
    if table.cluster_by is not None:
        arrangements["cluster_by"] = [list(table.cluster_by), list(layout.cluster_by)]
    for key, (found, ruled) in arrangements.items():
        if [name.casefold() for name in found] != [name.casefold() for name in ruled]:
            remedy = f"put `{key}: {found}` in its rule" if found else f"take `{key}` out of its rules"
            cause = f"Its `{key}` is {_listed(found) or 'empty'}, and that of its rules is {_listed(ruled) or 'empty'}."
            yield _Difference(cause, other_remedy=remedy if may_stay else None)


def _lost_partition_columns(table: ForeignTable, wanted: Sequence[Column], rewrites: bool) -> Iterator[str]:
    """Yield the lasting columns that would be dropped, or that a rewrite would replace by other columns."""
    times = {datetimes.LANDED, datetimes.STORED}
    for old in (old for old in table.columns if old.name in table.lasting_columns):
        if not (new := next((column for column in wanted if old.stands_for(column.name)), None)):
            yield old.name
        elif rewrites:
            types = (old.stored_type, new.lake_type)
            if old.name != new.name or not (len(set(types)) == 1 or set(types) == times or table.widens(*types)):
                yield old.name


def _remedy(difference: _Difference, table: ForeignTable) -> str:
    rewrite = f"`rewrite`, which writes its {_size(table)} again within the lake"
    if difference.feature:
        lost = table.lacks[difference.feature]
        return f"{difference.cause} Allow `{difference.feature}`, with which {lost}. Or allow {rewrite}."
    if difference.other_remedy:
        return f"{difference.cause} Either {difference.other_remedy}, or allow {rewrite}."
    return f"{difference.cause} Allow {rewrite}."


def _rewriting(table: ForeignTable, for_rewrite: Sequence[_Difference], surplus: Sequence[str]) -> Iterator[str]:
    yield f"Its {_size(table)} are written again. {' '.join(item.cause for item in for_rewrite)}"
    if surplus:
        yield f"It loses the columns {_listed(surplus)}."


def _in_place(table: ForeignTable, wanted: Sequence[Column], surplus: Sequence[str]) -> Iterator[str]:
    pairs = [(old, column) for column in wanted if (old := table.column_for(column.name))]
    kept = [old.name for old, _ in pairs]
    changes = {
        "It gains the columns {}.": [column.name for column in wanted if not table.column_for(column.name)],
        "It loses the columns {}.": surplus,
        "These columns are renamed: {}.": [f"{old.name} to {new.name}" for old, new in pairs if old.name != new.name],
        "These columns are widened: {}.": [
            f"{new.name} to {new.lake_type}" for old, new in pairs if old.stored_type != new.lake_type
        ],
        "These columns become plain strings: {}.": [old.name for old, _ in pairs if old.declared_text],
        "These columns become optional: {}.": [old.name for old, _ in pairs if old.is_required],
        "It loses its identifier fields: {}.": table.identifier_fields,
    }
    yield from (sentence.format(_listed(names)) for sentence, names in changes.items() if names)
    if kept != [old.name for old in table.columns if old.name in kept]:
        yield "Its columns get the order of the source's."
    if table.equality_deletes:
        yield "Its equality deletes become position deletes, if the fast path may write it."


def _warnings(
    table: ForeignTable, schema: TableSchema, features: Collection[Consent], in_utc: bool, rewrites: bool
) -> Iterator[str]:
    found = {column.name: table.column_for(column.name) for column in schema.columns}
    if missing := [name for name, old in found.items() if not old]:
        yield f"It lacks {_listed(missing)}, so the comparison writes each row that has a value there."
    if padded := [name for name, old in found.items() if old and old.is_padded and not rewrites]:
        yield f"Spark has padded {_listed(padded)} with spaces, so the comparison writes each row with a shorter value."
    if in_utc and (names := datetimes.datetime_names(schema.columns)):
        yield (
            f"Its DATETIME columns stay TIMESTAMP, and hold each value as if it were in UTC: {_listed(names)}. If the "
            "table was loaded or is read in another time zone, allow `timestamp-ntz` and `rewrite`."
        )
    for feature in _FOR_CHEAP_MERGES:
        if feature in table.lacks and feature not in features:
            yield (
                "The comparison and each batch rewrite every file that holds a changed row. To avoid that, allow "
                f"`{feature}`, with which {table.lacks[feature]}."
            )


def _types(pairs: Iterable[tuple[ForeignColumn, Column]]) -> str:
    return _listed(f"{old.name} is {old.stored_type} for {column.lake_type}" for old, column in pairs)


def _partition_text(partition: Partition) -> str:
    width = f"{partition.width}, " if partition.width else ""
    return f"{partition.transform}({width}{partition.column})" if partition.transform else partition.column


def _size(table: ForeignTable) -> str:
    return f"{table.size / 1e6:,.1f} MB"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(names)
