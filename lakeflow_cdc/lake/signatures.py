"""Signs Spark's commits with a job's fencing token, and finds such commits in a table's history.

A job that takes over uses this to notice a late commit of its predecessor. Each format has its own subclass.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from lakeflow_cdc.lake.protocol import FOREIGN, Lake
from lakeflow_cdc.model.names import TableName

Mark = Mapping[str, int]  # a point in a table's history, in a form that only its format understands
_PREFIX = "lakeflow-cdc.tenure "


@dataclass(frozen=True)
class Signatures(ABC):
    """The signatures of the commits in one lake."""

    lake: Lake
    setting: ClassVar[str]  # the Spark setting whose value the format copies into each commit

    def sign(self, name: str) -> list[str]:
        """Sign all later commits of the session. Return the signatures by which those commits can be found."""
        self.lake.session().conf.set(self.setting, _PREFIX + name)
        return [name, *self.session_signatures()]

    def unsign(self, name: str) -> None:
        """Stop signing the session's commits, unless another job has signed them since."""
        with suppress(Exception):  # a session that is gone commits nothing more
            conf = self.lake.session().conf
            if conf.get(self.setting, None) == _PREFIX + name:
                conf.unset(self.setting)

    def session_signatures(self) -> Collection[str]:
        """Return the signatures that the session's commits have even without `sign`."""
        return ()

    @abstractmethod
    def mark(self, table: TableName, signatures: Sequence[str]) -> Mark | None:
        """Return the current point in the table's history, or None if the table is missing or foreign."""

    @abstractmethod
    def is_signed_since(self, table: TableName, signatures: Sequence[str], mark: Mark, now: Mark) -> bool:
        """Return whether a commit between `mark` and `now` has one of the signatures."""

    def is_overwritten(self, table: TableName, signatures: Sequence[str], mark: Mark) -> bool:
        """Return whether a commit with one of the signatures has replaced the commit that followed `mark`."""
        return False

    def _is_missing(self, table: TableName) -> bool:
        return self.lake.table(table).owner() in (None, FOREIGN)
