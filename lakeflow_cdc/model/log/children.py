"""Finds the tables that a change to a parent reaches, through the foreign keys that cascade."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
from pydantic import TypeAdapter

from lakeflow_cdc.model.log.cascades import Cause, Event, ForeignKey
from lakeflow_cdc.model.log.segment import Gap
from lakeflow_cdc.model.names import TableName

Effect = Literal["delete", "set null", "update"]
_METADATA = b"lakeflow-cdc.foreign-keys"
_KEYS = TypeAdapter(list[ForeignKey])


@dataclass(frozen=True)
class Reached:
    """The arrival of a cascade at the table of `key`."""

    key: ForeignKey
    effect: Effect
    is_direct: bool  # from the logged row itself, and not from rows that the cascade has changed
    first: ForeignKey  # the key by which the cascade left the logged row


class Children:
    """The foreign key graph, for following cascades from parents to children."""

    def __init__(self, keys: Iterable[ForeignKey]) -> None:
        self._keys: defaultdict[TableName, list[ForeignKey]] = defaultdict(list)  # by parent
        for key in sorted(keys, key=lambda key: (key.table, key.columns)):
            self._keys[key.parent].append(key)

    @property
    def names(self) -> set[TableName]:
        return {key.table for keys in self._keys.values() for key in keys}

    def reached_by(self, cause: Cause) -> list[Reached]:
        """Return each arrival of the cascade that the cause triggers, nearest first."""
        direct = (key for key in self._keys.get(cause.table, ()) if cause in key.causes)
        arrivals = [Reached(key, _effect(key, cause.event), True, key) for key in direct]
        further: set[tuple[ForeignKey, Event]] = set()
        for above in arrivals:  # the list grows during the loop
            event: Event = "delete" if above.effect == "delete" else "update"
            for key in self._keys.get(above.key.table, ()):
                is_hit = event == "delete" or any(name.lower() in key.parent_columns for name in above.key.columns)
                if is_hit and key.reaction(event) and (key, event) not in further:
                    further.add((key, event))
                    arrivals.append(Reached(key, _effect(key, event), False, above.first))
        return arrivals

    def below(self, gap: Gap) -> set[TableName]:
        """Return the tables that a gap's unlogged changes may have cascaded into, except those that the gap names."""
        waiting = [name for name in self._keys if gap.cascades and gap.touches(name)]
        descendants: set[TableName] = set()
        while waiting:
            new = {key.table for key in self._keys.get(waiting.pop(), ())} - descendants
            descendants |= new
            waiting += new
        return {name for name in descendants if not (gap.direct and gap.touches(name))}

    def attached(self, cause: Cause, parent_changes: pa.Table) -> pa.Table:
        """Return the parent changes with the keys that they trigger, which may be gone when the changes are read."""
        keys = list(dict.fromkeys(arrival.key for arrival in self.reached_by(cause)))
        return parent_changes.replace_schema_metadata({_METADATA: _KEYS.dump_json(keys, exclude_defaults=True)})

    @classmethod
    def of(cls, parent_changes: pa.Table) -> "Children | None":
        """Return the graph that `attached` has put on the parent changes, if any."""
        text = (parent_changes.schema.metadata or {}).get(_METADATA)
        return cls(_KEYS.validate_json(text)) if text else None


def _effect(key: ForeignKey, event: Event) -> Effect:
    return "set null" if key.reaction(event) == "set null" else event
