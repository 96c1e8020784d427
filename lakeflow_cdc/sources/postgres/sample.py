"""A database as `run --sample` sees it. It uses no slot and no publication, and writes nothing to the server."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from lakeflow_cdc.model.log.position import Cursor, Position
from lakeflow_cdc.model.log.segment import Definitions, Segment
from lakeflow_cdc.model.names import Selection
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.model.schema.source_types import Declared
from lakeflow_cdc.sources.postgres.client.connection import connect
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.schema.to_lake import declared_of
from lakeflow_cdc.sources.postgres.session import PostgresSession
from lakeflow_cdc.sources.postgres.stream.entries import Entry
from lakeflow_cdc.sources.protocol import Rules, TableSource

_SERVER = "sample"
_START, _END = Position(0, 0), Position(0, 1)  # of a log in which nothing happens
_IDLE_SECONDS = 0.2


class _SampledSession(PostgresSession):
    def position(self) -> Position:
        return _END

    def low_watermark(self, captured_to: Position | None = None) -> Position:
        return _END

    def begin_snapshot(self) -> Position:
        return _END


@dataclass(frozen=True)
class SampledSource(TableSource):
    """A database whose tables end after `max_rows` rows, and never change."""

    config: PostgresConfig
    rules: Rules
    max_rows: int

    @property
    def selection(self) -> Selection:
        return self.config.selection

    def problems(self) -> list[Problem]:
        return []  # It needs only a login, and `connect` says what is wrong with that.

    def failover_problems(self) -> list[Problem]:
        return []

    def sampled(self, rows: int) -> "SampledSource":
        return replace(self, max_rows=rows)

    @contextmanager
    def connect(self) -> Iterator[PostgresSession]:
        with closing(connect(self.config)) as connection:
            connection.query("SET default_transaction_read_only = on")
            yield _SampledSession(connection, self.config, self.rules, self.max_rows)

    def beginning(self) -> tuple[str, Cursor, Definitions]:
        return _SERVER, Cursor(_START), {}

    def changes(self, start: Cursor, end: Position | None, known: Definitions) -> Generator[Segment, None, None]:
        with self.connect() as session:
            yield Segment((), (), Cursor(_END), session.now())
            while not end:
                time.sleep(_IDLE_SECONDS)
                yield Segment((), (), Cursor(_END), session.now())

    def declared_in(self, definition: str) -> Declared:
        table = Entry.decode(definition).table
        return declared_of(table, self.rules(table.name))

    def log_fingerprint(self, position: Position) -> Cursor:
        return Cursor(position)

    def moved_fingerprint(self, earlier: Cursor, position: Position) -> Cursor:
        return Cursor(position)
