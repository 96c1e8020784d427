"""Finds out which columns a Relation message lists. It gives them in their order, but not their numbers.

Names cannot tell, since columns can be renamed or swapped between two readings of the catalog.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from lakeflow_cdc.sources.postgres.schema.definition import PgTable
from lakeflow_cdc.sources.postgres.stream.batch import Relation, RelationColumn

# For each column of a message, its number. None is a column that was added and dropped between two definitions.
ColumnNumbers = tuple[int | None, ...]
# A column can go from one to another of these types with no rewrite: texts, timestamps, and integer and oid.
_INTERCHANGEABLE = ({25, 1042, 1043}, {1114, 1184}, {23, 26})


@dataclass(frozen=True)
class _Candidate:
    """A column that the table has had at some time between its first and its last definition."""

    number: int
    type_ids: frozenset[int]  # empty if no definition has it
    names: frozenset[str]
    is_new: bool  # the first definition lacks it
    is_dropped: bool  # the last definition lacks it

    def fits(self, column: RelationColumn) -> bool:
        if not self.type_ids or column.type_id in self.type_ids:
            return True
        # Nothing shows which type a dropped column had last.
        is_kin = any(column.type_id in kin and kin & self.type_ids for kin in _INTERCHANGEABLE)
        return self.is_dropped and is_kin and column.name in self.names


def match_columns(relation: Relation, definitions: Sequence[PgTable]) -> ColumnNumbers | None:
    """Return the only way in which the message fits the table, or None if there are none or several.

    The definitions are in their order, and the message is of some time between the first and the last.
    """
    candidates = _in_order_of(relation.oid, _candidates(definitions), definitions)
    matches = _matches(relation.columns, candidates) if candidates else set()
    if len(matches) != 1:
        return None
    [numbers] = matches
    if definitions[0].is_partitioned:  # the order of a new partition's dropped columns is not known for sure
        names = {(column.number, column.name) for table in definitions for column in table.columns}
        pairs = zip(numbers, relation.columns, strict=True)
        return numbers if all(not number or (number, column.name) in names for number, column in pairs) else None
    return numbers


def has_columns_of(table: PgTable, relation: Relation, numbers: ColumnNumbers) -> bool:
    """Return whether the message has exactly the definition's columns, with their names and types."""
    sent = {
        number: (column.name, column.type_id, column.modifier)
        for number, column in zip(numbers, relation.columns, strict=True)
    }
    return sent == {column.number: (column.name, column.type_id, column.modifier) for column in table.columns}


def _candidates(definitions: Sequence[PgTable]) -> dict[int, _Candidate]:
    first, last = definitions[0], definitions[-1]
    numbers = [*first.by_number, *range(first.last_number + 1, last.last_number + 1)]
    return {
        number: _Candidate(
            number,
            frozenset(table.by_number[number].type_id for table in definitions if number in table.by_number),
            frozenset(table.by_number[number].name for table in definitions if number in table.by_number),
            number not in first.by_number,
            number not in last.by_number,
        )
        for number in numbers
    }


def _in_order_of(oid: int, candidates: dict[int, _Candidate], definitions: Sequence[PgTable]) -> list[_Candidate]:
    """Return the candidates in the partition's order. Every partition gets a new column at its end."""
    table = next((table for table in definitions if oid in table.leaves), None)
    if not table or not (order := table.leaves[oid].order):
        return list(candidates.values())
    later = (number for number in candidates if number > table.last_number)
    return [candidates[number] for number in (*order, *later) if number in candidates]


def _matches(columns: Sequence[RelationColumn], candidates: Sequence[_Candidate]) -> set[ColumnNumbers]:
    """Return the ways to choose a candidate for each column, in order. Of many ways, at least two are returned."""
    # By how many columns are matched, and by whether the time lies before the addition of a column that was skipped.
    ways: dict[tuple[int, bool], set[ColumnNumbers]] = {(0, False): {()}}
    for candidate in candidates:
        earlier, ways = ways, {}
        for (count, is_early), begun in earlier.items():
            if candidate.is_new or candidate.is_dropped:
                ways.setdefault((count, is_early or not candidate.is_dropped), set()).update(list(begun)[:2])
            if count < len(columns) and candidate.fits(columns[count]) and not (is_early and candidate.is_new):
                number = candidate.number if candidate.type_ids else None
                ways.setdefault((count + 1, is_early), set()).update((*way, number) for way in list(begun)[:2])
    return {way for (count, _), found in ways.items() if count == len(columns) for way in found}
