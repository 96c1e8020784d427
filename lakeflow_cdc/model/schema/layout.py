"""How a landed table is laid out. A layout changes where rows are stored, and never which rows there are."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from lakeflow_cdc.model.schema.table import TableSchema, element_of


@dataclass(frozen=True)
class Partition:
    """One entry of `partition_by`: a column, or a transform of a column."""

    column: str
    transform: str | None = None
    width: int | None = None  # of `bucket` and `truncate`

    @classmethod
    def parse(cls, text: str) -> "Partition":
        if match := re.fullmatch(r"(year|month|day|hour)s?\(\s*(.+?)\s*\)", text, re.I):
            return cls(match[2], f"{match[1].lower()}s")
        if match := re.fullmatch(r"(bucket|truncate)\(\s*([1-9]\d*)\s*,\s*(.+?)\s*\)", text, re.I):
            return cls(match[3], match[1].lower(), int(match[2]))
        return cls(text)


@dataclass(frozen=True)
class Layout:
    """A target's table properties, partitioning and clustering."""

    properties: Mapping[str, str] = field(default_factory=dict)
    partition_by: tuple[Partition, ...] = ()
    cluster_by: tuple[str, ...] = ()

    @property
    def arrangement(self) -> str:
        """The part of the layout that is fixed when a table is made."""
        partitions = [(partition.column, partition.transform, partition.width) for partition in self.partition_by]
        return json.dumps([partitions, self.cluster_by])

    def sort_columns(self, schema: TableSchema) -> list[str]:
        """Return the columns that order a partition's rows, without those that have only one value in a partition.

        An array in the key is left out too, since no format keeps its limits.
        """
        constant = {partition.column for partition in self.partition_by if not partition.transform}
        arrays = {column.name for column in schema.columns if element_of(column.lake_type)}
        return [name for name in self.cluster_by or schema.key_names if name not in constant | arrays]
