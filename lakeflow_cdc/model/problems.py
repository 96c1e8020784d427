"""What `check` reports."""

from dataclasses import dataclass
from typing import Literal

from lakeflow_cdc.model.text.printable import lines, printable

Severity = Literal["error", "table", "warning"]


@dataclass(frozen=True)
class Problem:
    """Something that `check` found. An error stops the pipeline, and a table problem only its table."""

    severity: Severity
    cause: str
    fix: str

    @property
    def is_fatal(self) -> bool:
        return self.severity == "error"

    def __str__(self) -> str:
        return lines(self.cause, printable("  Fix: ", self.fix))
