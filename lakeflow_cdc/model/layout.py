"""How a landed table is laid out. It changes where rows lie, never which rows there are."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Partition:
    column: str
    transform: str | None = None
    width: int | None = None  # of `bucket` and `truncate`

    @classmethod
    def parse(cls, text: str) -> "Partition":
        if found := re.fullmatch(r"(year|month|day|hour)s?\(\s*(.+?)\s*\)", text, re.I):
            return cls(found[2], f"{found[1].lower()}s")
        if found := re.fullmatch(r"(bucket|truncate)\(\s*([1-9]\d*)\s*,\s*(.+?)\s*\)", text, re.I):
            return cls(found[3], found[1].lower(), int(found[2]))
        return cls(text)


@dataclass(frozen=True)
class Layout:
    properties: Mapping[str, str] = field(default_factory=dict)
    partition_by: tuple[Partition, ...] = ()
    cluster_by: tuple[str, ...] = ()

    @property
    def arrangement(self) -> str:
        """The part that is fixed when a table is made."""
        return json.dumps([[(one.column, one.transform, one.width) for one in self.partition_by], self.cluster_by])
