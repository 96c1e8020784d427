"""How a landed table is laid out. It changes where rows lie, never which rows there are."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from lakeflow_cdc.model.schema.table import TableSchema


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
        """The part of the layout that is fixed when a table is made."""
        partitions = [(partition.column, partition.transform, partition.width) for partition in self.partition_by]
        return json.dumps([partitions, self.cluster_by])

    def sort_columns(self, schema: TableSchema) -> list[str]:
        """The columns that order the rows of a partition. A column that has only one value there is left out."""
        constant = {partition.column for partition in self.partition_by if not partition.transform}
        return [name for name in self.cluster_by or schema.key_names if name not in constant]
