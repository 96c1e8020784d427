"""PostgreSQL as a `TableSource`."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from threading import Event
from typing import ClassVar, Self

from lakeflow_cdc.model.log.cascades import ForeignKey
from lakeflow_cdc.model.log.position import Cursor, Epoch, Position
from lakeflow_cdc.model.log.segment import Definitions, Segment
from lakeflow_cdc.model.names import Selection
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.model.schema.source_types import Declared, Dialect
from lakeflow_cdc.sources.postgres.checks import server as server_checks
from lakeflow_cdc.sources.postgres.client.connection import connect
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.config.url import URL_FORM
from lakeflow_cdc.sources.postgres.position import beginning, holdings, resume
from lakeflow_cdc.sources.postgres.position.lsn import aligned, lsn_of
from lakeflow_cdc.sources.postgres.sample import SampledSource
from lakeflow_cdc.sources.postgres.schema.definition import PgTable
from lakeflow_cdc.sources.postgres.schema.eligibility import find_obstacle
from lakeflow_cdc.sources.postgres.schema.foreign_keys import read_foreign_keys
from lakeflow_cdc.sources.postgres.schema.to_lake import declared_of
from lakeflow_cdc.sources.postgres.session import PostgresSession
from lakeflow_cdc.sources.postgres.stream.entries import Entry
from lakeflow_cdc.sources.postgres.stream.reader import LogReader
from lakeflow_cdc.sources.protocol import ResumePoint, Rules, TableSource
from lakeflow_cdc.sources.source_type import SourceType
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.messages import Checkpoint
from lakeflow_cdc.topic.positions import Positions


@dataclass(frozen=True)
class PostgresSource(TableSource):
    """One database of a PostgreSQL server, with the other hosts that may take its place after a failover."""

    whole_rows_advice: ClassVar[str] = "Run `ALTER TABLE … REPLICA IDENTITY FULL` on it"

    name: str
    config: PostgresConfig
    rules: Rules
    epoch: Epoch | None = None  # set by `for_epoch`

    @property
    def selection(self) -> Selection:
        return self.config.selection

    @property
    def dialect(self) -> Dialect:
        return Dialect("postgresql", self.config.database)

    def problems(self) -> list[Problem]:
        return server_checks.find_problems(self.name, self.config)

    def failover_problems(self) -> list[Problem]:
        return server_checks.failover_problems(self.name, self.config)

    def for_epoch(self, epoch: Epoch) -> Self:
        return replace(self, epoch=epoch)

    def sampled(self, rows: int) -> TableSource:
        return SampledSource(self.config, self.rules, rows)

    @contextmanager
    def connect(self) -> Iterator[PostgresSession]:
        with closing(connect(self.config, self.epoch)) as connection:
            yield PostgresSession(connection, self.config, self.rules)

    def started(self, topic: Topic, stop: Event) -> Positions:
        return topic.started(partial(self.beginning, stop), partial(beginning.alone, self.config, stop))

    def beginning(self, stop: Event | None = None) -> tuple[str, Cursor, Definitions]:
        server, cursor, tables = beginning.begin(self.config, stop)

        def entry(table: PgTable) -> Entry:
            is_carried = table.membership.token and not find_obstacle(table, self.config)
            return Entry(table, lsn_of(cursor.position) if is_carried else None)

        return server, cursor, {name: entry(table).encode() for name, table in tables.items()}

    def resume_point(self, epoch: Epoch, cursor: Cursor, log_fingerprint: Cursor | None) -> ResumePoint:
        return resume.find_resume_point(self.config, epoch, cursor, log_fingerprint)

    def begin_again(self, broken: ResumePoint, last: Checkpoint, stop: Event) -> ResumePoint:
        return beginning.begin_again(self.config, broken, last.cursor, stop)

    def log_fingerprint(self, position: Position) -> Cursor:
        with closing(connect(self.config, self.epoch)) as connection:
            return Cursor(position, state=resume.log_state(connection, self.config))

    def moved_fingerprint(self, earlier: Cursor, position: Position) -> None:
        return None

    def is_settled_at(self, definition: str, position: Position) -> bool:
        return Entry.decode(definition).until <= aligned(lsn_of(position))

    def changes(self, start: Cursor, end: Position | None, known: Definitions) -> Generator[Segment, None, None]:
        with closing(connect(self.config, self.epoch)) as connection:
            yield from LogReader(connection, self.config, self.rules, start, end, known).segments()

    def declared_in(self, definition: str) -> Declared:
        table = Entry.decode(definition).table
        return declared_of(table, self.rules(table.name))

    def logged_foreign_keys(self) -> tuple[ForeignKey, ...]:
        with closing(connect(self.config, self.epoch)) as connection:
            return read_foreign_keys(connection)

    @property
    def kept_log(self) -> str:
        return (
            f"PostgreSQL's WAL may have the rows, and is left as it is. The slot {self.config.slot} keeps the server "
            "from recycling it until capture has read past it, and `status` shows how much the slot holds."
        )

    def holdings(self) -> Sequence[str]:
        return holdings.list_holdings(self.config)

    def release(self, holding: str) -> None:
        holdings.release(self.config, holding)

    def retained_log_bytes(self) -> int | None:
        return holdings.retained_bytes(self.config)


POSTGRES = SourceType(PostgresConfig, lambda name, config, rules, _: PostgresSource(name, config, rules), URL_FORM)
