"""What a statement's meaning depends on, besides its text."""

from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from lakeflow_cdc.sources.mysql.ddl.tokens import Dialect


@dataclass(frozen=True)
class Query:
    """A statement, with the settings of its session."""

    sql: str
    database: str | None
    dialect: Dialect = Dialect()  # noqa: RUF009  # it is frozen
    folds_names: bool = False  # lower_case_table_names
    complete: bool = True  # it succeeded, and took effect here
    near_temporary: bool = False  # it used a temporary table, or its procedure had before it
    atomic: bool = False  # MySQL committed it together with its data dictionary
    opened: tuple[str, ...] | None = None  # the databases that MySQL noted for it, triggers' too. None is unknown.
    usual_types: bool = True  # no setting changes what a column's definition means
    inline_references: bool = False  # REFERENCES in a column's definition makes a foreign key
    keeps_zeros: bool = False  # AUTO_INCREMENT gives a 0 no number
    exact_text: bool = True  # its strings reached their columns as they read here
    strict: bool = False  # a value that did not fit would have made it fail
    explicit_timestamps: bool = False  # a TIMESTAMP column gets no attribute that it does not name
    seconds: int = 0  # when it began
    micros: int | None = None
    time_zone: str | None = None


class Server(Protocol):
    """What the server says now. Each gives None if it cannot tell."""

    def charset(self, name: str) -> tuple[str, str, int] | None:
        """Its own spelling, its default collation, and the bytes of its longest character."""

    def defaults(self, database: str) -> tuple[str, str] | None:
        """The collation and the engine of a new table."""

    def convert(self, time: datetime, source: str, target: str) -> datetime | None:
        """Between two of its time zones."""

    def alters_by_copy(self) -> bool:
        """Whether its settings make ALTER TABLE use ALGORITHM=COPY where a statement names none."""

    def printed(self, document: str) -> str | None:
        """As a JSON column gives it back."""
