"""Finds which tables a statement makes from which. Only names are used, so the DDL need not be understood."""

from lakeflow_cdc.model.log.derivations import Derivation
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.ddl.forms import Create
from lakeflow_cdc.sources.mysql.ddl.statements import Reach, Statement
from lakeflow_cdc.sources.mysql.ddl.tokens import tokenize


def derivations_of(statement: Statement, position: Position, has_rows: bool) -> list[Derivation]:
    """Return a statement's derivations. `has_rows` says that rows follow it, as in CREATE TABLE ... SELECT."""
    form, names = statement.form, _names(statement.reach)
    if statement.summary.startswith("RENAME TABLE"):
        return [Derivation(position, new, old, True) for old, new in zip(names[::2], names[1::2], strict=False)]
    if statement.summary == "ALTER TABLE" and names[1:]:
        first, *other_tables = names
        if "EXCHANGE" not in _words(statement):
            return [Derivation(position, other_table, first, True) for other_table in other_tables]
        return [
            Derivation(position, *pair)
            for other_table in other_tables
            for pair in ((first, other_table), (other_table, first))
        ]
    if statement.summary != "CREATE TABLE":
        return []
    origin = form.parts if isinstance(form, Create) and isinstance(form.parts, TableName) else None
    is_derived = origin or has_rows or (form is None and {"LIKE", "SELECT"} & _words(statement))
    return [Derivation(position, name, origin) for name in _names(statement.reveals)] if is_derived else []


def _names(reach: tuple[Reach, ...]) -> list[TableName]:
    return [TableName(database, table) for database, table in reach if database and table]


def _words(statement: Statement) -> set[str]:
    return {token.upper() for token in tokenize(statement.query.sql, statement.query.dialect)}
