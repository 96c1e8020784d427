"""What the jobs need from a database."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from lakeflow_cdc.model.errors import SourceError
from lakeflow_cdc.model.log.derivations import Derivation
from lakeflow_cdc.model.log.position import Cursor, Epoch, Position
from lakeflow_cdc.model.log.segment import Definitions, Segment
from lakeflow_cdc.model.names import Selection, TableName
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.schema.source_types import Declared
from lakeflow_cdc.model.schema.table import TableSchema
from lakeflow_cdc.model.state.chunks import Chunk, Key
from lakeflow_cdc.topic.client import Topic

Rules = Callable[[TableName], TableRule]  # it can be sent to a Spark task


class UntrustedError(SourceError):
    """TLS cannot tell that the server is the right one."""

    problem: Problem
    url_option: str  # the same fix, for `init`

    @classmethod
    def of(cls, problem: Problem, url_option: str) -> "UntrustedError":
        error = cls(f"{problem.cause} {problem.fix}")
        error.problem, error.url_option = problem, url_option
        return error


@dataclass(frozen=True)
class TableSize:
    """The server's estimate."""

    rows: int
    row_bytes: int


@dataclass(frozen=True)
class ResumePoint:
    """Where capture goes on."""

    epoch: Epoch
    cursor: Cursor
    break_reason: str | None = None  # why the log there does not continue the one that was read
    may_recover: bool = False  # the earlier server may come back, or this one catch up
    is_primary: bool = True  # so that its log has every commit up to its own present


@dataclass(frozen=True)
class Replay:
    """Where a table that cannot be read begins in our topic, with no rows."""

    position: Position
    is_kept: bool  # the topic still has all since
    is_whole: bool  # that is all that its feed has ever carried


class TableReader(Protocol):
    """One table, as the catalog described it when this was made."""

    @property
    def schema(self) -> TableSchema: ...

    def warnings(self) -> list[Problem]:
        """What replicating it costs, where that is more than usual."""

    def wait_until_visible(self) -> bool:
        """What this table needs beyond the session's wait."""

    @property
    def is_transactional(self) -> bool:
        """Whether `Session.freeze` holds for it."""

    @property
    def key_order(self) -> str:
        """It changes whenever the source comes to sort the key otherwise, which `schema` does not show."""

    def boundaries(self, after: Key | None, chunk_rows: int) -> Iterator[Key]:
        """Rising keys about `chunk_rows` rows apart, found only as they are asked for."""

    def read(self, chunk: Chunk, zero_dates: Counter[str]) -> Iterator[pa.Table]:
        """The chunk's rows at one moment, a few MB at a time. Dates that became NULL are added to `zero_dates`."""

    def keys_in_chunk(self, chunk: Chunk, rows: pa.Table) -> npt.NDArray[np.bool_] | None:
        """Whether each row's key is in the chunk, by the server's own order. None if it cannot be told."""


class Session(Protocol):
    """One connection."""

    def now(self) -> datetime: ...

    def started_at(self) -> datetime:
        """When the server last started, by its own clock and to the second."""

    def position(self) -> Position: ...

    def start_position(self) -> Position:
        """The one that `start` names. Raises SourceError if the server does not have it."""

    def oldest_position(self) -> Position: ...

    def log_retention_seconds(self) -> float:
        """How long the log is kept, which may be infinite."""

    def wait_until_visible(self) -> bool:
        """Wait until a read sees every transaction that is in the log now. False if a deadline passed first."""

    def begin_snapshot(self) -> None:
        """Make later reads see the database as it is now. It takes no lock."""

    def tables(self) -> list[TableName]:
        """Those that the pipeline includes."""

    def catalog(self) -> dict[TableName, list[str]]:
        """Every table that may be read, included or not, with its columns."""

    def is_access_denied(self, name: TableName) -> bool:
        """Whether a table that is not listed may still be there."""

    def definitions(self) -> Definitions:
        """Of the included tables and their ancestors, as they are now."""

    def size(self, name: TableName) -> TableSize: ...

    def table(self, name: TableName) -> TableReader:
        """Raises TableError if the table cannot be replicated."""

    def changes_hold_all_of(self, name: TableName) -> bool:
        """Whether a table that begins with no rows still gets every row."""

    def replay(self, name: TableName) -> Replay | None:
        """None for a table that is copied by reading it."""


class Source(Protocol):
    """Holds no connection, so that it can be sent to a Spark task."""

    @property
    def selection(self) -> Selection: ...

    def problems(self) -> list[Problem]:
        """What is wrong with the server, its settings and the grants."""

    def failover_problems(self) -> list[Problem]:
        """What is wrong with the servers that might take its place."""

    def for_epoch(self, epoch: Epoch) -> "Source":
        """One that talks to that epoch's server alone, and gives positions of that epoch."""

    def with_topic(self, topic: Topic) -> "Source":
        """One that may look at what capture has stored there."""

    def sampled(self, rows: int) -> "Source":
        """One whose tables end after that many rows, and never change."""

    def beginning(self) -> tuple[str, Cursor, Definitions]:
        """For a first run: the server, the place that `start` names, and the definitions as they are now."""

    def log_fingerprint(self, position: Position) -> Cursor:
        """With what tells that place from the same one in another history."""

    def resume_point(self, epoch: Epoch, cursor: Cursor, log_fingerprint: Cursor | None) -> ResumePoint:
        """The log is the same only if it also holds `landmark`."""

    def is_settled_at(self, definition: str, position: Position) -> bool:
        """Whether a definition holds there, and not only further on in the same log."""

    def connect(self) -> AbstractContextManager[Session]: ...

    def changes(
        self, start: Cursor, end: Position | None, selection: Selection, reader: int | None, known: Definitions
    ) -> Generator[Segment, None, None]:
        """The log from `start` to `end`, or for ever. A segment comes several times a second, also when idle.

        Readers that run at one time need different `reader` numbers. Capture is 0. None displaces no other
        reader, and needs an `end`. `known` holds the definitions that were in force at `start`, as far as they were
        kept.
        """

    def derivations(self, start: Position) -> list[Derivation]:
        """Those that the log tells from there to its end, of all tables."""

    def decode(self, rows: pa.Table) -> pa.Table:
        """Finish the columns of a batch of changes that were left in the source's form."""

    def declared_in(self, definition: str) -> Declared: ...
