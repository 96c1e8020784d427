"""A table as PostgreSQL's catalog describes it. Capture stores these values, and compares them to find DDL."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.stored import stored

# As `relreplident` has it: the primary key, nothing, the whole row, or an index.
ReplicaIdentity = Literal["d", "n", "f", "i"]
FULL: ReplicaIdentity = "f"


@stored("kind modifier element dimensions delimiter labels")
@dataclass(frozen=True)
class PgType:
    """A column's type. A domain is described as its base type."""

    kind: str  # the `typname` of a base type, such as int4; or array, enum, composite or range
    modifier: int = -1  # as `atttypmod` has it. That of an array is its element's.
    element: "PgType | None" = None  # of an array
    dimensions: int = 0  # of an array, as declared
    delimiter: str = ","  # between values of this type in an array
    labels: tuple[str, ...] = ()  # of an enum, in their order


@stored("number name type type_id modifier declared version collation is_required inputs")
@dataclass(frozen=True)
class PgColumn:
    number: int  # its `attnum`, which no rename changes
    name: str
    type: PgType
    type_id: int  # this and `modifier` are as the stream gives them, so they may be of a domain
    modifier: int
    declared: str  # as SQL spells the type, with its schema unless that is pg_catalog
    version: int  # the `xmin` of its row in pg_attribute
    collation: int = 0
    is_required: bool = False
    inputs: tuple[int, ...] | None = None  # if it is generated, the numbers of the columns that it is computed from


@stored("oid name is_leaf filenode link is_original order identity key is_logged toast")
@dataclass(frozen=True)
class Partition:
    """A table anywhere below a partitioned table."""

    oid: int
    name: TableName
    is_leaf: bool
    filenode: int
    link: int  # the `xmin` of its row in pg_inherits
    is_original: bool = True  # it was created with PARTITION OF, and so began empty
    order: tuple[int, ...] | None = None  # the root's number for each of its columns, if it has them in another order
    identity: ReplicaIdentity = "d"
    key: tuple[int, ...] = ()  # as in `PgTable`, by the root's numbers
    is_logged: bool = True  # False for an unlogged or a foreign table
    toast: int = 0  # as in `PgTable`


@stored("token obstacle")
@dataclass(frozen=True)
class Membership:
    """How the publication has a table."""

    token: str | None = None  # changes if the table leaves the publication for a moment. None if it is not in it.
    obstacle: str | None = None  # the cause and the remedy, if the publication holds back some of its changes


@stored(
    "oid name columns last_number filenode identity key has_deferrable_key is_logged is_partitioned partitions "
    "unlogged_columns printing membership owner is_owned is_readable has_row_security toast"
)
@dataclass(frozen=True)
class PgTable:
    oid: int
    name: TableName  # `database` is the schema
    columns: tuple[PgColumn, ...]  # those that the stream has, by number
    last_number: int  # of any column that it has ever had
    filenode: int
    identity: ReplicaIdentity = "d"
    key: tuple[int, ...] = ()  # the columns of the identity's index, or else of a primary key that is not deferrable
    has_deferrable_key: bool = False
    is_logged: bool = True
    is_partitioned: bool = False
    partitions: tuple[Partition, ...] = ()
    # The generated columns that the stream lacks, each with whether it is virtual.
    unlogged_columns: tuple[tuple[str, bool], ...] = ()
    # A version of each enum label and composite type that its values are printed with, by a key of catalog_types.py.
    printing: tuple[tuple[str, str], ...] = ()
    membership: Membership = Membership()
    owner: str = ""
    is_owned: bool = True  # the user has the rights of its owner
    is_readable: bool = True
    has_row_security: bool = False  # a policy applies to the user
    # The OID of its TOAST table, if it has one and may be made unlogged. One that a publication lists may not.
    toast: int = 0

    @cached_property
    def by_number(self) -> dict[int, PgColumn]:
        return {column.number: column for column in self.columns}

    @cached_property
    def leaves(self) -> dict[int, Partition]:
        """The partitions that hold rows, by their OID."""
        return {partition.oid: partition for partition in self.partitions if partition.is_leaf}

    @property
    def streamed_oids(self) -> set[int]:
        """The OIDs under which the stream has its changes."""
        return set(self.leaves) if self.is_partitioned else {self.oid}

    @property
    def logs_whole_rows(self) -> bool:
        """Whether the old image of each update and delete has every column."""
        return self.identity == FULL and not self.is_partitioned
