"""Parses the clauses of ALTER TABLE. Each part of CREATE TABLE is parsed as a clause that adds it."""

from dataclasses import dataclass, field

from lakeflow_cdc.model.log.cascades import ForeignKey
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.ddl.columns import ColumnSpec, read_column, read_default
from lakeflow_cdc.sources.mysql.ddl.partitions import Repartition
from lakeflow_cdc.sources.mysql.ddl.references import read_reference
from lakeflow_cdc.sources.mysql.ddl.words import NotUnderstoodError, Words
from lakeflow_cdc.sources.mysql.schema.definition import PRIMARY, Index
from lakeflow_cdc.sources.mysql.schema.foreign_keys import NamedKey

_CONSTRAINTS = ("PRIMARY", "UNIQUE", "FOREIGN", "CHECK")
_NON_UNIQUE_INDEXES = ("INDEX", "KEY", "FULLTEXT", "SPATIAL")
_IGNORED_OPTIONS = (
    "LOCK", "COMMENT", "AUTO_INCREMENT", "ROW_FORMAT", "KEY_BLOCK_SIZE", "STATS_AUTO_RECALC",
    "STATS_PERSISTENT", "STATS_SAMPLE_PAGES", "COMPRESSION", "ENCRYPTION", "MAX_ROWS", "MIN_ROWS", "AVG_ROW_LENGTH",
    "CHECKSUM", "PACK_KEYS", "DELAY_KEY_WRITE", "TABLESPACE", "AUTOEXTEND_SIZE", "PAGE_CHECKSUM", "PAGE_COMPRESSED",
    "PAGE_COMPRESSION_LEVEL", "TRANSACTIONAL", "TABLE_CHECKSUM", "CONNECTION", "DATA DIRECTORY", "INDEX DIRECTORY",
    "ENGINE_ATTRIBUTE", "SECONDARY_ENGINE_ATTRIBUTE", "SECONDARY_ENGINE", "INSERT_METHOD", "PASSWORD", "STORAGE",
    "ENCRYPTED", "ENCRYPTION_KEY_ID",
)  # fmt: skip
_IGNORED_PHRASES = ("FORCE", "ENABLE KEYS", "DISABLE KEYS", "WITH VALIDATION", "SECONDARY_LOAD", "SECONDARY_UNLOAD")
_IGNORED_PARTITIONING = [f"{verb} PARTITION" for verb in ("ADD", "COALESCE", "REBUILD", "ANALYZE", "OPTIMIZE", "CHECK")]
_LOSING = [f"{verb} PARTITION" for verb in ("DROP", "TRUNCATE", "EXCHANGE", "REPAIR", "DISCARD", "IMPORT")]
_LOSING += ["DISCARD TABLESPACE", "IMPORT TABLESPACE"]
_REPARTITIONING = [f"{verb} PARTITION" for verb in ("ADD", "DROP", "TRUNCATE", "REORGANIZE", "EXCHANGE")]


@dataclass(frozen=True)
class ColumnClause:
    """A clause that adds, changes or moves a column."""

    spec: ColumnSpec
    replaces: str | None = None  # the column's earlier name, or None if the column is added
    after: str | None = None  # the column that it follows. Empty for FIRST, and None if the clause does not say.
    if_possible: bool = False  # the clause has IF EXISTS or IF NOT EXISTS


@dataclass
class Clauses:
    """The parsed clauses of one statement. Names of existing columns, indexes and keys are in lower case."""

    columns: list[ColumnClause] = field(default_factory=list)
    dropped: dict[str, bool] = field(default_factory=dict)  # by column, whether the column may be missing
    renamed: dict[str, str] = field(default_factory=dict)
    unique: list[Index] = field(default_factory=list)
    dropped_indexes: list[str] = field(default_factory=list)
    renamed_indexes: dict[str, str] = field(default_factory=dict)
    foreign_keys: list[NamedKey] = field(default_factory=list)
    dropped_keys: list[str] = field(default_factory=list)
    charset: str | None = None
    collation: str | None = None
    converts: bool = False  # CONVERT TO: the existing text columns get that character set too
    engine: str | None = None
    name: TableName | None = None
    # The remaining fields change nothing in the stored columns and keys, so comparisons ignore them.
    new_defaults: set[str] = field(default_factory=set, compare=False)
    loses_rows: str | None = field(default=None, compare=False)  # the clause that removes or replaces rows
    repartition: Repartition | None = field(default=None, compare=False)
    validates: bool = field(default=True, compare=False)
    algorithm: str = field(default="default", compare=False)

    @property
    def may_misplace(self) -> bool:
        """Whether rows come into a partition with no check that they belong there."""
        is_import = self.loses_rows in ("IMPORT PARTITION", "IMPORT TABLESPACE")
        return is_import or (self.loses_rows == "EXCHANGE PARTITION" and not self.validates)

    @property
    def redefine(self) -> bool:
        """Whether the clauses change the table's name or stored definition."""
        return self != Clauses()


def read_alter(words: Words, table: TableName) -> Clauses:
    """Parse what follows the table's name in ALTER TABLE."""
    # These two phrases follow the last clause with no comma, so a clause that is read up to its comma would swallow
    # them.
    clauses, listed = Clauses(), words.before("PARTITION BY", "REMOVE PARTITIONING")
    while listed:
        if not (_read_partitioning(listed, clauses) or read_option(listed, clauses)):
            _read_clause(listed, clauses, table)
        listed.take(",")
    read_option(words, clauses)
    return clauses


def read_part(words: Words, clauses: Clauses, table: TableName, if_possible: bool = False) -> None:
    """Parse a column, an index or a constraint into `clauses`."""
    label = words.name() if words.take("CONSTRAINT") and words.peek() not in _CONSTRAINTS else ""
    if words.take("PRIMARY KEY"):
        clauses.unique.append(read_index(words, PRIMARY))
    elif words.take_any("UNIQUE INDEX", "UNIQUE KEY", "UNIQUE"):
        clauses.unique.append(read_index(words, label if words.peek() in ("(", "USING") else words.name()))
    elif words.take("FOREIGN KEY"):
        if key := _read_foreign_key(words, table):
            clauses.foreign_keys.append((label, key))
    elif words.take_any(*_NON_UNIQUE_INDEXES, "CHECK"):
        words.until({","})
    else:
        _read_column_clause(words, clauses, table, None, if_possible)


def read_index(words: Words, name: str) -> Index:
    """Parse the columns and options of a unique index."""
    words.until({"("})
    parts = [(None if part.peek() == "(" else part.name(), "DESC" in part.rest()) for part in words.group().items()]
    if not parts or "OVERLAPS" in words.until({","}).rest():
        raise NotUnderstoodError
    columns, descending = zip(*parts, strict=True)
    return Index(name, columns, descending, unique=True, ordered=True, hashed=words.query.dialect.mariadb)


def read_option(words: Words, clauses: Clauses) -> bool:
    """Parse a table option into `clauses`. Return whether there was one."""
    charset = ("CHARACTER SET", "CHAR SET", "CHARSET")
    if words.take_any(*_IGNORED_OPTIONS):
        words.setting()
    elif words.take("ALGORITHM"):
        clauses.algorithm = words.setting()
    elif words.take("ENGINE"):
        clauses.engine = words.setting()
    elif words.take_any(*(f"CONVERT TO {phrase}" for phrase in charset)):
        clauses.charset, clauses.converts = words.setting(), True
    elif words.take_any(*charset, *(f"DEFAULT {phrase}" for phrase in charset)):
        clauses.charset = words.setting()
    elif words.take_any("COLLATE", "DEFAULT COLLATE"):
        clauses.collation = words.setting()
    elif words.take("PARTITION BY"):  # the statement fails if a row has no partition
        rest = words.until(())
        clauses.repartition = Repartition("PARTITION BY", rest.text())
        if {"SELECT", "SYSTEM_TIME", "TABLE"} & set(rest.rest()):
            raise NotUnderstoodError
    elif words.take("REMOVE PARTITIONING"):
        clauses.repartition = Repartition("REMOVE PARTITIONING", "")
    elif words.take("WITHOUT VALIDATION"):
        clauses.validates = False
    else:
        return bool(words.take_any(*_IGNORED_PHRASES))
    return True


def _read_partitioning(words: Words, clauses: Clauses) -> bool:
    """Parse a partition clause, which no other clause can follow. Return whether there was one."""
    phrase = words.take_any(*_IGNORED_PARTITIONING, *_LOSING, "REORGANIZE PARTITION")
    if not phrase:
        return False
    rest = words.before("WITHOUT VALIDATION")
    if phrase in _REPARTITIONING:
        clauses.repartition = Repartition(phrase, rest.text())
    # Rows whose value the new lists leave out are removed.
    if ("IN" in rest.rest() and phrase.startswith("REORGANIZE")) or phrase in _LOSING:
        clauses.loses_rows = phrase
    return True


def _read_clause(words: Words, clauses: Clauses, table: TableName) -> None:
    if words.take_any("ADD COLUMN", "ADD"):
        if_possible = words.take("IF NOT EXISTS")
        for part in words.group().items() if words.peek() == "(" else [words]:
            read_part(part, clauses, table, if_possible)
    elif verb := words.take_any("CHANGE", "MODIFY"):
        words.take("COLUMN")
        if_possible = words.take("IF EXISTS")
        _read_column_clause(words, clauses, table, words.name() if verb == "CHANGE" else "", if_possible)
    elif words.take("DROP"):
        _read_drop(words, clauses)
    elif words.take("RENAME"):
        _read_rename(words, clauses)
    elif words.take_any("ALTER INDEX", "ALTER KEY", "ALTER CHECK", "ALTER CONSTRAINT"):
        words.until({","})
    elif words.take("ORDER BY"):  # whose list takes every comma that follows
        words.rest()
    elif words.take_any("ALTER COLUMN", "ALTER"):
        clauses.new_defaults.add(words.name().lower())
        if words.take("SET DEFAULT"):
            read_default(words)
        elif not words.take_any("DROP DEFAULT", "SET VISIBLE", "SET INVISIBLE"):
            raise NotUnderstoodError
    else:
        raise NotUnderstoodError


def _read_column_clause(
    words: Words, clauses: Clauses, table: TableName, replaces: str | None, if_possible: bool
) -> None:
    """Parse a column's definition and its FIRST or AFTER. An empty `replaces` stands for the column's own name."""
    definition = words.until({","})
    spec = read_column(definition, table)
    after = "" if definition.take("FIRST") else definition.name().lower() if definition.take("AFTER") else None
    read_option(definition, clauses)
    definition.end()
    replaced = None if replaces is None else (replaces or spec.column.name).lower()
    clauses.columns.append(ColumnClause(spec, replaced, after, if_possible))
    if spec.reference and words.query.inline_references:
        if replaces is not None or if_possible:
            raise NotUnderstoodError
        clauses.foreign_keys.append((spec.constraint, spec.reference))
    if spec.primary or spec.unique:
        name, hashed = PRIMARY if spec.primary else "", words.query.dialect.mariadb
        clauses.unique.append(Index(name, (spec.column.name,), (False,), unique=True, ordered=True, hashed=hashed))


def _read_drop(words: Words, clauses: Clauses) -> None:
    if words.take("PRIMARY KEY"):
        clauses.dropped_indexes.append(PRIMARY.lower())
        return
    kind = words.take_any("INDEX", "KEY", "FOREIGN KEY", "CONSTRAINT", "CHECK", "COLUMN") or "COLUMN"
    if_possible, name = words.take("IF EXISTS"), words.name().lower()
    if kind == "COLUMN":
        clauses.dropped[name] = if_possible
        words.take_any("RESTRICT", "CASCADE")
    if kind in ("INDEX", "KEY", "CONSTRAINT"):
        clauses.dropped_indexes.append(name)
    if kind in ("FOREIGN KEY", "CONSTRAINT"):
        clauses.dropped_keys.append(name)


def _read_rename(words: Words, clauses: Clauses) -> None:
    if kind := words.take_any("COLUMN", "INDEX", "KEY"):
        old = words.name().lower()
        words.need("TO")
        (clauses.renamed if kind == "COLUMN" else clauses.renamed_indexes)[old] = words.name()
    else:
        words.take_any("TO", "AS", "=")
        clauses.name = words.table()


def _read_foreign_key(words: Words, table: TableName) -> ForeignKey | None:
    if_missing = "IF" in words.until({"("}).rest()
    key = read_reference(words, table, tuple(item.name() for item in words.group().items()))
    if key and if_missing:
        raise NotUnderstoodError
    return key
