"""What a plan needs to know of a table that another tool has loaded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from lakeflow_cdc.lake.adoption.consent import Consent
from lakeflow_cdc.model.schema.layout import Partition
from lakeflow_cdc.model.schema.table import RESERVED_PREFIX

# Spark cannot rename a column by case alone, so it has this prefix in between.
RENAMING = f"{RESERVED_PREFIX}_renaming_"


@dataclass(frozen=True)
class ForeignColumn:
    name: str
    stored_type: str  # as Spark SQL spells it
    declared_text: str | None = None  # such as `char(5)`, for a string whose length Spark checks
    is_required: bool = False
    is_padded_in_source: bool = False  # whether the source, too, gives such a column with spaces up to its length

    @property
    def is_padded(self) -> bool:
        """Whether its values have spaces that the source's lack."""
        return (self.declared_text or "").startswith("char") and not self.is_padded_in_source

    def stands_for(self, name: str) -> bool:
        return self.name.removeprefix(RENAMING).casefold() == name.casefold()


@dataclass(frozen=True)
class ForeignTable:
    """One version of a table, and what its format can do with it."""

    columns: tuple[ForeignColumn, ...] = ()
    partition_by: tuple[Partition, ...] = ()
    cluster_by: tuple[str, ...] | None = None  # None if the format can change it with no rewrite
    size: int = 0
    obstacles: tuple[str, ...] = ()  # what no consent overcomes, each with its remedy
    # The features that the format has and the table lacks, each with the readers that it would shut out.
    lacks: Mapping[Consent, str] = field(default_factory=dict)
    ruled_out: tuple[Consent, ...] = ()  # those of them that a rule's `table_properties` turn off
    widens: Callable[[str, str], bool] = lambda _old, _new: False  # whether a change of type needs no rewrite
    is_plain_name: Callable[[str], bool] = lambda _name: True  # whether a name does without column mapping
    partitions_by: Callable[[str], bool] = lambda _type: True  # whether a rule may partition by a column of a type
    lasting_columns: frozenset[str] = frozenset()  # those that the partitions of its versions go on referring to
    identifier_fields: tuple[str, ...] = ()
    equality_deletes: int = 0  # how many such files it has

    def column_for(self, name: str) -> ForeignColumn | None:
        return next((column for column in self.columns if column.stands_for(name)), None)
