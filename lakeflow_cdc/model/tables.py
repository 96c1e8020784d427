"""Names of tables, and sets of them."""

from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True, order=True)
class TableName:
    database: str
    table: str

    def __str__(self) -> str:
        return f"{self.database}.{self.table}"


@dataclass(frozen=True, order=True)
class SourceTable:
    source: str
    name: TableName

    def __str__(self) -> str:
        return str(self.name)


@dataclass(frozen=True)
class TableRule:
    """What the rules say about how a table is read."""

    key: tuple[str, ...] | None = None  # None leaves the choice to the source
    cascades: bool = True


@dataclass(frozen=True)
class Selection:
    """Globs over `database.table`."""

    include: tuple[str, ...]
    exclude: tuple[str, ...] = ()

    def __contains__(self, name: TableName) -> bool:
        return _matches(name, self.include) and not _matches(name, self.exclude)

    @classmethod
    def only(cls, name: TableName) -> "Selection":
        return cls(("".join(f"[{letter}]" if letter in "*?[" else letter for letter in str(name)),))


def _matches(name: TableName, globs: tuple[str, ...]) -> bool:
    return any(fnmatchcase(str(name), glob) for glob in globs)
