"""The stream's messages once they are gathered, with their values still undecoded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.postgres.schema.definition import PgColumn

Numbers = npt.NDArray[np.int64]
ToUtf8 = Callable[[list[bytes]], list[bytes]]  # converts texts from the database's encoding, or raises TableError


@dataclass(frozen=True)
class RelationColumn:
    name: str
    type_id: int
    modifier: int
    is_identity: bool


@dataclass(frozen=True, eq=False)
class Relation:
    """One Relation message. Two that read alike may mean other columns, so each is equal only to itself."""

    oid: int
    name: TableName
    identity: str
    columns: tuple[RelationColumn, ...]


@dataclass(frozen=True)
class Layout:
    """Where the messages of a `Relation` have a table's columns."""

    places: tuple[int | None, ...]  # for each column, its index in a message. None if it was added later.
    missing_values: tuple[str | None, ...]  # for each column that has no place, the text of its value

    @classmethod
    def of(cls, columns: Sequence[PgColumn]) -> "Layout":
        """Return the layout of messages that have exactly these columns."""
        return cls(tuple(range(len(columns))), (None,) * len(columns))


@dataclass(frozen=True)
class Batch:
    """Insert, Update, Delete and Truncate messages in the log's order. Each array has an item for each message."""

    data: npt.NDArray[np.uint8]
    starts: Numbers  # of the messages in `data`, each at the letter that gives its kind
    ends: Numbers
    # An index into `subjects`, which has a row change's `Relation`, and the OIDs that a Truncate message lists.
    subject_numbers: Numbers
    subjects: Sequence[Relation | frozenset[int]]
    commit_lsns: Numbers  # where its transaction's commit record starts
    commit_times: Numbers  # in microseconds since 1970
    ordinals: Numbers  # its index among its transaction's messages of these four kinds
    to_utf8: ToUtf8 | None = None  # if the texts need it

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, chosen: slice | Numbers) -> "Batch":
        """Return some of the messages. They share `data` and `subjects`."""
        names = ("starts", "ends", "subject_numbers", "commit_lsns", "commit_times", "ordinals")
        return replace(self, **{name: getattr(self, name)[chosen] for name in names})


@dataclass(frozen=True)
class Stretch:
    """Any number of whole transactions, or one part of a large transaction, or the rest of one."""

    batch: Batch
    xids: npt.NDArray[np.uint32]  # of its transactions
    reached: int  # an LSN between two records. Every commit before it is in this stretch or an earlier one.
    delivered: int = 0  # if the transaction that commits at `reached` is unfinished, how many messages it has had
    has_relations: bool = False  # whether a Relation message came since the last stretch
