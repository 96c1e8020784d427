"""Which tables a table has come from, by a rename or as a copy of their definition."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.stored import stored


@stored("position table origin is_rename")
@dataclass(frozen=True)
class Derivation:
    position: Position
    table: TableName
    origin: TableName | None  # None if it may be any table: a query filled it, or the log is missing
    is_rename: bool = False


Provenance = Mapping[TableName, tuple[Derivation, ...]]  # one for each origin, however many steps back it lies


def extended(known: Provenance, derivations: Iterable[Derivation], matters: Callable[[TableName], bool]) -> Provenance:
    """The tables whose provenance they change. Only the origins that matter are kept, and none is ever forgotten."""
    changed: dict[TableName, tuple[Derivation, ...]] = {}

    def of(table: TableName) -> tuple[Derivation, ...]:
        return changed.get(table) or known.get(table, ())

    for one in derivations:
        earlier = of(one.origin) if one.origin else ()
        found = [replace(step, table=one.table, is_rename=step.is_rename and one.is_rename) for step in earlier]
        found += [one] if one.origin is None or matters(one.origin) else []
        origins = {step.origin: step for step in (*of(one.table), *found) if step.origin != one.table}
        if (now := tuple(origins.values())) != of(one.table):
            changed[one.table] = now
    return changed
