"""Where in a source's log a pipeline begins, if it copies nothing."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal


@dataclass(frozen=True)
class FileOffset:
    file: str
    offset: int


@dataclass(frozen=True)
class AfterGtids:
    text: str


StartPoint = Literal["snapshot", "latest", "earliest"] | FileOffset | AfterGtids | datetime
