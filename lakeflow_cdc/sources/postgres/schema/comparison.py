"""Decides what the difference between two definitions of a table means. The WAL holds no DDL, so this is all there is.

Each test holds across any number of statements, also where a later one undoes an earlier one.
"""

from dataclasses import dataclass, replace

from lakeflow_cdc.model.log.segment import GapKind
from lakeflow_cdc.model.stored import stored
from lakeflow_cdc.sources.postgres.schema.definition import Partition, PgColumn, PgTable, PgType
from lakeflow_cdc.sources.postgres.schema.eligibility import why_unpublishable
from lakeflow_cdc.sources.postgres.schema.types import lake_type

_TEXTS = {"varchar", "text"}


@stored("reason kind is_immediate")
@dataclass(frozen=True)
class Recopy:
    """A difference that the lake cannot follow in place."""

    reason: str
    kind: GapKind = "recopy"
    # Whether the stream does not show where the difference begins, so that no further row may be sent.
    is_immediate: bool = False


def find_recopy(old: PgTable, new: PgTable | None) -> Recopy | None:
    """Return why the table needs a new copy, or None if it does not. `new` is the table that has its name now."""
    if new is None:
        return Recopy("It was dropped or renamed.", "dropped")
    if new.oid != old.oid:
        return Recopy("Another table has taken its name.", "replaced")
    if reason := why_unpublishable(new):
        return Recopy(reason, is_immediate=True)
    if new.membership != old.membership:
        return Recopy("The publication was altered, and may have left out some of its changes.", is_immediate=True)
    if _is_reprinted(old, new):
        return Recopy("An enum's label or a composite type that it uses was changed.", is_immediate=True)
    reason = _partition_reason(old, new)
    has_new_partitions = not new.streamed_oids <= old.streamed_oids
    if _is_rewritten(old, new):
        looks_the_same = streamed_shape(old) == streamed_shape(new) or _is_altered_within_its_type(old, new)
        return Recopy("DDL rewrote its rows.", is_immediate=looks_the_same or has_new_partitions)
    if _may_have_been_unlogged(old, new):
        return Recopy("It may have been unlogged for a time, in whole or in part.", is_immediate=True)
    reason = reason or _column_reason(old, new)
    return Recopy(reason, is_immediate=has_new_partitions) if reason else None


def is_current(stored: PgTable, table: PgTable) -> bool:
    """Return whether capture has sent all that the lake needs to know of the DDL since the stored definition."""
    return not find_recopy(stored, table) and landed_shape(stored) == landed_shape(table)


def has_same_columns(old: PgTable, new: PgTable) -> bool:
    """Return whether the stream has had the same columns and rows all the time between the two definitions."""
    return is_current(old, new) and (streamed_shape(old), old.last_number) == (streamed_shape(new), new.last_number)


def needs_wait(old: PgTable, new: PgTable) -> bool:
    """Return whether a transaction that is still open may be sent in a form that does not fit the new definition.

    Publishing a table and renaming a label take no lock that waits for the table's writers.
    """
    return (old.oid, old.membership) != (new.oid, new.membership) or _is_reprinted(old, new)


def landed_shape(table: PgTable) -> list[tuple[int, str, str]]:
    return [(column.number, column.name, lake_type(column.type)) for column in table.columns]


def streamed_shape(table: PgTable) -> list[tuple[str, int, int]]:
    """Return what a Relation message shows of the columns."""
    return [(column.name, column.type_id, column.modifier) for column in table.columns]


def _is_reprinted(old: PgTable, new: PgTable) -> bool:
    versions = dict(new.printing)
    return any(versions.get(key, version) != version for key, version in old.printing)


def _is_rewritten(old: PgTable, new: PgTable) -> bool:
    """Return whether new files may hold other values. VACUUM FULL, CLUSTER and TRUNCATE change no column's row."""
    has_new_files = old.filenode != new.filenode or any(
        leaf.filenode != old.leaves[oid].filenode for oid, leaf in new.leaves.items() if oid in old.leaves
    )
    # A partition's first file has the partition's OID as its number.
    has_new_files |= any(leaf.filenode != oid for oid, leaf in new.leaves.items() if oid not in old.leaves)
    versions = {column.number: column.version for column in old.columns}
    return has_new_files and any(versions.get(column.number) != column.version for column in new.columns)


def _is_altered_within_its_type(old: PgTable, new: PgTable) -> bool:
    """Return whether a column may have got other values by DDL that leaves its place in a Relation message as it is."""
    return any(
        column.version != earlier.version and (column.type_id, column.modifier) == (earlier.type_id, earlier.modifier)
        for column in new.columns
        if (earlier := old.by_number.get(column.number))
    )


def _may_have_been_unlogged(old: PgTable, new: PgTable) -> bool:
    """Return whether the table or a partition has been rebuilt in the way of SET LOGGED.

    That makes a new TOAST table, just after the new file. VACUUM FULL, CLUSTER and TRUNCATE keep the one that there is.
    """
    before: dict[int, PgTable | Partition] = {old.oid: old, **old.leaves}
    parts: list[PgTable | Partition] = [new, *new.leaves.values()]
    return any(
        part.filenode != earlier.filenode and earlier.toast not in (0, part.toast)
        if (earlier := before.get(part.oid))
        else part.oid != part.filenode < part.toast
        for part in parts
    )


def with_labels_of(old: PgTable, new: PgTable) -> PgTable:
    """Return the old definition with the labels that its enums have gained. No label may have been renamed."""
    types = {column.type_id: column.type for column in new.columns}

    def labelled(described: PgType, newer: PgType) -> PgType:
        element = described.element and newer.element and labelled(described.element, newer.element)
        return replace(described, element=element, labels=newer.labels)

    columns = (replace(each, type=labelled(each.type, types.get(each.type_id, each.type))) for each in old.columns)
    return replace(old, columns=tuple(columns), printing=tuple(sorted({*old.printing, *new.printing})))


def _partition_reason(old: PgTable, new: PgTable) -> str | None:
    links = {partition.oid: partition.link for partition in new.partitions}
    if gone := [partition for partition in old.partitions if links.pop(partition.oid, None) != partition.link]:
        return f"Its partition {gone[0].name} was detached or dropped."
    attached = (partition for partition in new.partitions if partition.oid in links and not partition.is_original)
    return next((f"{partition.name} was attached to it as a partition." for partition in attached), None)


def _column_reason(old: PgTable, new: PgTable) -> str | None:
    if old.key != new.key or any(old.by_number[part].collation != new.by_number[part].collation for part in new.key):
        return "Its key has changed."
    for column in new.columns:
        earlier = old.by_number.get(column.number)
        if not earlier and column.number <= old.last_number:
            return f"Its column {column.name} is no longer generated."
        if earlier and not _keeps_values(earlier, column):
            return f"The type of its column {column.name} changed from {earlier.declared} to {column.declared}."
    return None


def _keeps_values(old: PgColumn, new: PgColumn) -> bool:
    """Return whether a change of type that needed no rewrite leaves each landed value as it is."""
    before, after = lake_type(old.type), lake_type(new.type)
    is_widened = before.startswith("decimal(") and after.startswith("decimal(")
    return _kinds(old.type) == _kinds(new.type) and (before == after or is_widened)


def _kinds(described: PgType) -> tuple[str, ...]:
    kind = "text" if described.kind in _TEXTS else described.kind
    return (kind, *(_kinds(described.element) if described.element else ()))
