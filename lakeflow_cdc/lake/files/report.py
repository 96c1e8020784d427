"""What a Spark task tells the driver about its work on one table."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from traceback import format_exception
from typing import TYPE_CHECKING

import pyarrow as pa
from pydantic import TypeAdapter

from lakeflow_cdc.lake.files.edits import Edit, NeedsSparkError

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

REPORT_COLUMNS = "number bigint, report binary"


@dataclass(frozen=True)
class Report:
    """A task's edit of one table, or its error. A task that raised the error would fail the other tables too."""

    seconds: float
    edit: Edit | None = None
    needs_spark: str | None = None  # the message of a NeedsSparkError
    traceback: str | None = None  # of any other error

    @classmethod
    def of(cls, work: Callable[[], Edit]) -> "Report":
        """Do the work, and report its result or its error."""
        started = time.monotonic()
        try:
            edit = work()
        except NeedsSparkError as error:
            return cls(time.monotonic() - started, needs_spark=str(error))
        except Exception as error:
            return cls(time.monotonic() - started, traceback="".join(format_exception(error)))
        return cls(time.monotonic() - started, edit)

    @property
    def is_given_up(self) -> bool:
        """Whether the task ended before this work did."""
        return self.edit is None and self.needs_spark is None and self.traceback is None

    def result(self) -> Edit:
        """Return the edit, or raise the work's error as Spark would have raised it."""
        if self.needs_spark is not None:
            raise NeedsSparkError(self.needs_spark)
        if self.edit is None:
            from pyspark.errors import PythonException

            raise PythonException(self.traceback)
        return self.edit


_REPORT = TypeAdapter(Report)


def as_rows(reports: Mapping[int, Report]) -> pa.RecordBatch:
    """Return the reports as a task's output. Each report's number tells the driver which work it is about."""
    return pa.record_batch({"number": list(reports), "report": list(map(_REPORT.dump_json, reports.values()))})


def collect_reports(rows: "DataFrame") -> list[tuple[int, Report]]:
    """Run the job. If Spark runs a task twice, the reports of only one attempt come back."""
    return [(row.number, _REPORT.validate_json(row.report)) for row in rows.collect()]
