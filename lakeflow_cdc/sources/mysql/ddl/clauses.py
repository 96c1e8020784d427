"""Reads the clauses of ALTER TABLE, and the parts of CREATE TABLE, which are the same as adding them."""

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
_PLAIN_INDEXES = ("INDEX", "KEY", "FULLTEXT", "SPATIAL")
_IDLE_OPTIONS = (
    "LOCK", "COMMENT", "AUTO_INCREMENT", "ROW_FORMAT", "KEY_BLOCK_SIZE", "STATS_AUTO_RECALC",
    "STATS_PERSISTENT", "STATS_SAMPLE_PAGES", "COMPRESSION", "ENCRYPTION", "MAX_ROWS", "MIN_ROWS", "AVG_ROW_LENGTH",
    "CHECKSUM", "PACK_KEYS", "DELAY_KEY_WRITE", "TABLESPACE", "AUTOEXTEND_SIZE", "PAGE_CHECKSUM", "PAGE_COMPRESSED",
    "PAGE_COMPRESSION_LEVEL", "TRANSACTIONAL", "TABLE_CHECKSUM", "CONNECTION", "DATA DIRECTORY", "INDEX DIRECTORY",
    "ENGINE_ATTRIBUTE", "SECONDARY_ENGINE_ATTRIBUTE", "SECONDARY_ENGINE", "INSERT_METHOD", "PASSWORD", "STORAGE",
    "ENCRYPTED", "ENCRYPTION_KEY_ID",
)  # fmt: skip
_IDLE_PHRASES = ("FORCE", "ENABLE KEYS", "DISABLE KEYS", "WITH VALIDATION", "SECONDARY_LOAD", "SECONDARY_UNLOAD")
_IDLE_PARTITIONING = [f"{verb} PARTITION" for verb in ("ADD", "COALESCE", "REBUILD", "ANALYZE", "OPTIMIZE", "CHECK")]
_LOSING = [f"{verb} PARTITION" for verb in ("DROP", "TRUNCATE", "EXCHANGE", "REPAIR", "DISCARD", "IMPORT")]
_LOSING += ["DISCARD TABLESPACE", "IMPORT TABLESPACE"]
_REPARTITIONING = [f"{verb} PARTITION" for verb in ("ADD", "DROP", "TRUNCATE", "REORGANIZE", "EXCHANGE")]


@dataclass(frozen=True)
class Placed:
    spec: ColumnSpec
    replaces: str | None = None  # None if it is added
    after: str | None = None  # empty for FIRST
    if_possible: bool = False


@dataclass
class Clauses:
    """Names of what is there already are in lower case."""

    columns: list[Placed] = field(default_factory=list)
    dropped: dict[str, bool] = field(default_factory=dict)  # each with whether it may be missing
    renamed: dict[str, str] = field(default_factory=dict)
    unique: list[Index] = field(default_factory=list)
    dropped_indexes: list[str] = field(default_factory=list)
    renamed_indexes: dict[str, str] = field(default_factory=dict)
    foreign_keys: list[NamedKey] = field(default_factory=list)
    dropped_keys: list[str] = field(default_factory=list)
    charset: str | None = None
    collation: str | None = None
    converts: bool = False  # the text columns that are there get that character set too
    engine: str | None = None
    name: TableName | None = None
    # These leave the columns and keys as they are, as far as those are kept.
    new_defaults: set[str] = field(default_factory=set, compare=False)
    loses_rows: str | None = field(default=None, compare=False)  # the clause that does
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
        return self != Clauses()


def read_alter(words: Words, table: TableName) -> Clauses:
    # These two follow the last clause with no comma, so one that is read up to its comma would swallow them.
    clauses, listed = Clauses(), words.before("PARTITION BY", "REMOVE PARTITIONING")
    while listed:
        if not (_read_partitioning(listed, clauses) or read_option(listed, clauses)):
            _read_clause(listed, clauses, table)
        listed.take(",")
    read_option(words, clauses)
    return clauses


def read_part(words: Words, clauses: Clauses, table: TableName, if_possible: bool = False) -> None:
    """A column, an index or a constraint."""
    label = words.name() if words.take("CONSTRAINT") and words.peek() not in _CONSTRAINTS else ""
    if words.take("PRIMARY KEY"):
        clauses.unique.append(read_index(words, PRIMARY))
    elif words.take_any("UNIQUE INDEX", "UNIQUE KEY", "UNIQUE"):
        clauses.unique.append(read_index(words, label if words.peek() in ("(", "USING") else words.name()))
    elif words.take("FOREIGN KEY"):
        if key := _read_foreign_key(words, table):
            clauses.foreign_keys.append((label, key))
    elif words.take_any(*_PLAIN_INDEXES, "CHECK"):
        words.until({","})
    else:
        _read_placed(words, clauses, table, None, if_possible)


def read_index(words: Words, name: str) -> Index:
    words.until({"("})
    parts = [(None if part.peek() == "(" else part.name(), "DESC" in part.rest()) for part in words.group().items()]
    if not parts or "OVERLAPS" in words.until({","}).rest():
        raise NotUnderstoodError
    columns, descending = zip(*parts, strict=True)
    return Index(name, columns, descending, unique=True, ordered=True, hashed=words.query.dialect.mariadb)


def read_option(words: Words, clauses: Clauses) -> bool:
    charset = ("CHARACTER SET", "CHAR SET", "CHARSET")
    if words.take_any(*_IDLE_OPTIONS):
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
    elif words.take("PARTITION BY"):  # it fails if a row has no partition
        rest = words.until(())
        clauses.repartition = Repartition("PARTITION BY", rest.text())
        if {"SELECT", "SYSTEM_TIME", "TABLE"} & set(rest.rest()):
            raise NotUnderstoodError
    elif words.take("REMOVE PARTITIONING"):
        clauses.repartition = Repartition("REMOVE PARTITIONING", "")
    elif words.take("WITHOUT VALIDATION"):
        clauses.validates = False
    else:
        return bool(words.take_any(*_IDLE_PHRASES))
    return True


def _read_partitioning(words: Words, clauses: Clauses) -> bool:
    """No other clause can follow one of these."""
    phrase = words.take_any(*_IDLE_PARTITIONING, *_LOSING, "REORGANIZE PARTITION")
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
        _read_placed(words, clauses, table, words.name() if verb == "CHANGE" else "", if_possible)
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


def _read_placed(words: Words, clauses: Clauses, table: TableName, replaces: str | None, if_possible: bool) -> None:
    """An empty `replaces` stands for the column's own name."""
    own = words.until({","})
    spec = read_column(own, table)
    after = "" if own.take("FIRST") else own.name().lower() if own.take("AFTER") else None
    read_option(own, clauses)
    own.end()
    replaced = None if replaces is None else (replaces or spec.column.name).lower()
    clauses.columns.append(Placed(spec, replaced, after, if_possible))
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
    what = words.take_any("INDEX", "KEY", "FOREIGN KEY", "CONSTRAINT", "CHECK", "COLUMN") or "COLUMN"
    if_possible, name = words.take("IF EXISTS"), words.name().lower()
    if what == "COLUMN":
        clauses.dropped[name] = if_possible
        words.take_any("RESTRICT", "CASCADE")
    if what in ("INDEX", "KEY", "CONSTRAINT"):
        clauses.dropped_indexes.append(name)
    if what in ("FOREIGN KEY", "CONSTRAINT"):
        clauses.dropped_keys.append(name)


def _read_rename(words: Words, clauses: Clauses) -> None:
    if what := words.take_any("COLUMN", "INDEX", "KEY"):
        old = words.name().lower()
        words.need("TO")
        (clauses.renamed if what == "COLUMN" else clauses.renamed_indexes)[old] = words.name()
    else:
        words.take_any("TO", "AS", "=")
        clauses.name = words.table()


def _read_foreign_key(words: Words, table: TableName) -> ForeignKey | None:
    if_missing = "IF" in words.until({"("}).rest()
    key = read_reference(words, table, tuple(item.name() for item in words.group().items()))
    if key and if_missing:
        raise NotUnderstoodError
    return key
