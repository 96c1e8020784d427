"""Describes, by their values, the rows that a statement removed without row events."""

from dataclasses import dataclass
from typing import Literal

from lakeflow_cdc.model.stored import stored

DatePart = Literal["QUARTER", "MONTH", "DAYOFYEAR", "DAYOFMONTH", "DAYOFWEEK", "WEEKDAY", "HOUR"]  # as MySQL counts


@stored("column part start end values null")
@dataclass(frozen=True)
class ColumnMatch:
    """A test of one column, or of one part of its date. Numbers and times are as in `Bounds`."""

    column: str
    part: DatePart | None = None
    start: int | None = None  # the values in `[start, end)` pass. None is no limit.
    end: int | None = None
    values: tuple[int | str, ...] | None = None  # if given, only these of them do. Text must be equal to the letter.
    null: bool = False  # whether NULL passes


Condition = tuple[tuple[ColumnMatch, ...], ...]  # a row meets it if it passes all the tests of any one group


@stored("clause rows sure")
@dataclass(frozen=True)
class Deletion:
    """The rows that a statement removed.

    `rows` decides only for a row that meets `sure`, and that has no text column in place of a tested value.
    """

    clause: str  # of the statement, such as DROP PARTITION
    rows: Condition
    sure: Condition | None = None  # None is every row

    @property
    def columns(self) -> list[str]:
        return sorted({match.column for group in (*self.rows, *(self.sure or ())) for match in group})

    @property
    def reason(self) -> str:
        return f"{self.clause} changed its rows."
