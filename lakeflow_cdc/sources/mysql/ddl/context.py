"""What a statement's meaning depends on, besides its text."""

from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from lakeflow_cdc.sources.mysql.ddl.tokens import Dialect


@dataclass(frozen=True)
class LoggedQuery:
    """A statement, with the settings of its session."""

    sql: str
    database: str | None
    dialect: Dialect = Dialect()  # noqa: RUF009  # it is frozen
    folds_names: bool = False  # lower_case_table_names
    complete: bool = True  # the statement succeeded, and took effect here
    near_temporary: bool = False  # the statement, or an earlier one of its procedure, used a temporary table
    atomic: bool = False  # MySQL committed it together with its data dictionary
    # The databases that MySQL listed for the statement and its triggers, or None if unknown.
    opened: tuple[str, ...] | None = None
    usual_types: bool = True  # no setting changes what a column's definition means
    inline_references: bool = False  # REFERENCES in a column's definition makes a foreign key
    keeps_zeros: bool = False  # AUTO_INCREMENT gives a 0 no number
    exact_text: bool = True  # its strings reached their columns as they read here
    strict: bool = False  # a value that did not fit would have made it fail
    explicit_timestamps: bool = False  # a TIMESTAMP column gets no attribute that it does not name
    seconds: int = 0  # when the statement began
    micros: int | None = None
    time_zone: str | None = None


class Server(Protocol):
    """The server's present settings and conversions. A method returns None if the server cannot answer."""

    def charset(self, name: str) -> tuple[str, str, int] | None:
        """Return a character set's canonical name, its default collation, and the bytes of its longest character."""

    def defaults(self, database: str) -> tuple[str, str] | None:
        """Return the collation and the engine that a new table gets."""

    def convert(self, time: datetime, source: str, target: str) -> datetime | None:
        """Convert a time between two of the server's time zones."""

    def alters_by_copy(self) -> bool:
        """Return whether the settings make ALTER TABLE use ALGORITHM=COPY when a statement names no algorithm."""

    def printed(self, document: str) -> str | None:
        """Return a document as a JSON column prints it."""
