"""Parses the forms of statement that are understood."""

from dataclasses import dataclass

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.ddl.clauses import Clauses, read_alter, read_index, read_option, read_part
from lakeflow_cdc.sources.mysql.ddl.context import LoggedQuery
from lakeflow_cdc.sources.mysql.ddl.words import NotUnderstoodError, Words


@dataclass(frozen=True)
class Create:
    table: TableName
    parts: Clauses | TableName  # the table's clauses, or the table named by LIKE
    if_missing: bool


@dataclass(frozen=True)
class Alter:
    table: TableName
    clauses: Clauses


@dataclass(frozen=True)
class Rename:
    pairs: tuple[tuple[TableName, TableName], ...]


@dataclass(frozen=True)
class Truncate:
    table: TableName


@dataclass(frozen=True)
class Repair:
    tables: tuple[TableName, ...]


@dataclass(frozen=True)
class Drop:
    """A DROP of all the tables or databases that the statement names."""


@dataclass(frozen=True)
class CopyingTrigger:
    """A trigger by which pt-online-schema-change keeps its shadow table up to date."""

    table: TableName


Form = Create | Alter | Rename | Truncate | Repair | Drop | CopyingTrigger


def read_form(words: Words) -> Form | None:
    """Parse a statement. Return None if it is not understood, was not complete, or may name a temporary table."""
    if words.peek() == "DROP" and words.peek(1) in ("TABLE", "TABLES", "DATABASE", "SCHEMA"):
        return Drop()
    try:
        form = _read(words)
        words.end()
    except NotUnderstoodError:
        return None
    return form if words.query.complete and not _may_name_temporary(form, words.query) else None


def _may_name_temporary(form: Form, query: LoggedQuery) -> bool:
    """Return whether the statement may be about a temporary table, which hides the real table of its name.

    Only a session that logs statements as text logs DDL on a temporary table.
    """
    if not query.near_temporary:
        return False
    if isinstance(form, Truncate):  # MySQL lists the databases of every statement of such a session
        return query.opened != ()
    return not query.atomic or (isinstance(form, Create) and isinstance(form.parts, TableName))


def _read(words: Words) -> Form:
    if words.take_any("TRUNCATE TABLE", "TRUNCATE"):
        table = words.table()
        _skip_wait(words)
        return Truncate(table)
    if words.take_any("REPAIR TABLE", "REPAIR TABLES"):
        return Repair(tuple(item.table() for item in words.items()))
    if words.take_any("RENAME TABLE", "RENAME TABLES"):
        return Rename(tuple(map(_read_pair, words.items())))
    if words.take_any("ALTER TABLE", "ALTER ONLINE TABLE"):
        words.take("IF EXISTS")
        table = words.table()
        _skip_wait(words)
        return Alter(table, read_alter(words, table))
    if words.take("DROP INDEX"):
        words.take("IF EXISTS")
        name = words.name().lower()
        words.need("ON")
        table = words.table()
        words.rest()
        return Alter(table, Clauses(dropped_indexes=[name]))
    if words.take_any("CREATE TABLE", "CREATE OR REPLACE TABLE"):
        return _read_create(words)
    words.need("CREATE")
    return _read_index_or_trigger(words)


def _skip_wait(words: Words) -> None:
    """Skip MariaDB's limit on the wait for a lock."""
    if words.take_any("WAIT", "NOWAIT") == "WAIT":
        words.number()


def _read_pair(words: Words) -> tuple[TableName, TableName]:
    old = words.table()
    words.need("TO")
    pair = old, words.table()
    words.end()
    return pair


def _read_create(words: Words) -> Create:
    if_missing, table, clauses = words.take("IF NOT EXISTS"), words.table(), Clauses()
    parts = words.group() if words.peek() == "(" else words
    if parts.take("LIKE"):
        return Create(table, parts.table(), if_missing)
    if parts is words:
        raise NotUnderstoodError
    for part in parts.items():
        read_part(part, clauses, table)
        part.end()
    while read_option(words, clauses):
        words.take(",")
    words.take("START TRANSACTION")  # the rows of its SELECT follow
    return Create(table, clauses, if_missing)


def _read_index_or_trigger(words: Words) -> Form:
    before, kind = words.until({"INDEX", "TRIGGER"}).rest(), words.token().upper()
    words.take("IF NOT EXISTS")
    name = words.name()
    name = words.name() if words.take(".") else name
    words.until({"ON"})
    words.need("ON")
    table = words.table()
    unique = [read_index(words, name)] if before == ["UNIQUE"] else []
    words.rest()
    if kind == "INDEX" and before in ([], ["UNIQUE"], ["FULLTEXT"], ["SPATIAL"]):
        return Alter(table, Clauses(unique=unique))
    if kind == "TRIGGER" and name.lstrip("_").startswith("pt_osc_"):
        return CopyingTrigger(table)
    raise NotUnderstoodError
