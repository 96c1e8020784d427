"""Which tables a change to a parent reaches, through the foreign keys that cascade."""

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
    """A cascade arrives at the table of `key`."""

    key: ForeignKey
    effect: Effect
    is_direct: bool  # from the logged row itself, and not from rows that the cascade has changed
    first: ForeignKey  # by which it left the logged row


class Children:
    def __init__(self, keys: Iterable[ForeignKey]) -> None:
        self._keys: defaultdict[TableName, list[ForeignKey]] = defaultdict(list)  # by parent
        for key in sorted(keys, key=lambda key: (key.table, key.columns)):
            self._keys[key.parent].append(key)

    @property
    def names(self) -> set[TableName]:
        return {key.table for keys in self._keys.values() for key in keys}

    def reached_by(self, cause: Cause) -> list[Reached]:
        """The nearest first."""
        direct = (key for key in self._keys.get(cause.table, ()) if cause in key.causes)
        found = [Reached(key, _effect(key, cause.event), True, key) for key in direct]
        further: set[tuple[ForeignKey, Event]] = set()
        for above in found:  # which grows
            event: Event = "delete" if above.effect == "delete" else "update"
            for key in self._keys.get(above.key.table, ()):
                is_hit = event == "delete" or any(name.lower() in key.parent_columns for name in above.key.columns)
                if is_hit and key.reaction(event) and (key, event) not in further:
                    further.add((key, event))
                    found.append(Reached(key, _effect(key, event), False, above.first))
        return found

    def below(self, gap: Gap) -> set[TableName]:
        """The tables into which the changes that a gap leaves out may have cascaded, but for those that it names."""
        waiting = [name for name in self._keys if gap.cascades and gap.touches(name)]
        found: set[TableName] = set()
        while waiting:
            new = {key.table for key in self._keys.get(waiting.pop(), ())} - found
            found |= new
            waiting += new
        return {name for name in found if not (gap.direct and gap.touches(name))}

    def attached(self, cause: Cause, parent_changes: pa.Table) -> pa.Table:
        """The actions carry the keys that they set off, since those may be gone when the actions are read."""
        keys = list(dict.fromkeys(one.key for one in self.reached_by(cause)))
        return parent_changes.replace_schema_metadata({_METADATA: _KEYS.dump_json(keys, exclude_defaults=True)})

    @classmethod
    def of(cls, parent_changes: pa.Table) -> "Children | None":
        text = (parent_changes.schema.metadata or {}).get(_METADATA)
        return cls(_KEYS.validate_json(text)) if text else None


def _effect(key: ForeignKey, event: Event) -> Effect:
    return "set null" if key.reaction(event) == "set null" else event
