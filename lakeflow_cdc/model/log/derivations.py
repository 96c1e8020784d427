"""Tracks the tables that a table came from, by a rename or as a copy of their definition."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.stored import stored


@stored("position table origin is_rename")
@dataclass(frozen=True)
class Derivation:
    """The fact that `table` came from `origin`, by the statement at `position`."""

    position: Position
    table: TableName
    origin: TableName | None  # None if it may be any table: a query filled it, or the log is missing
    is_rename: bool = False


Provenance = Mapping[TableName, tuple[Derivation, ...]]  # one for each origin, however many steps back it lies


def extended(stored: Provenance, derivations: Iterable[Derivation], matters: Callable[[TableName], bool]) -> Provenance:
    """Return the provenance that the derivations change. Only origins that matter are added, and none is forgotten."""
    changed: dict[TableName, tuple[Derivation, ...]] = {}

    def of(table: TableName) -> tuple[Derivation, ...]:
        return changed.get(table) or stored.get(table, ())

    for derivation in derivations:
        earlier = of(derivation.origin) if derivation.origin else ()
        added = [
            replace(step, table=derivation.table, is_rename=step.is_rename and derivation.is_rename) for step in earlier
        ]
        added += [derivation] if derivation.origin is None or matters(derivation.origin) else []
        origins = {step.origin: step for step in (*of(derivation.table), *added) if step.origin != derivation.table}
        if (now := tuple(origins.values())) != of(derivation.table):
            changed[derivation.table] = now
    return changed
