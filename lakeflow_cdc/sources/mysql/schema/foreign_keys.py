"""Cascading foreign keys. They are read out of SHOW CREATE TABLE, since MariaDB's catalog hides them from a reader."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from lakeflow_cdc.model.log.cascades import ForeignKey, Reaction
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.ddl.tokens import tokenize, unquote
from lakeflow_cdc.sources.mysql.schema.collations import comparison_of
from lakeflow_cdc.sources.mysql.schema.definition import MySqlTable

REACTIONS: dict[str, Reaction] = {"CASCADE": "cascade", "SET NULL": "set null"}
NamedKey = tuple[str, ForeignKey]


def read_foreign_keys(name: TableName, statement: str) -> Iterator[NamedKey]:
    """Yield each foreign key in a SHOW CREATE TABLE statement, with the name of its constraint."""
    tokens = tokenize(statement)
    for start in (at + 2 for at in range(len(tokens)) if tokens[at : at + 3] == ["FOREIGN", "KEY", "("]):
        columns, at = _listed(tokens, start)
        qualified = tokens[at + 2] == "."  # after REFERENCES and a name
        opening = at + (4 if qualified else 2)
        parent = TableName(unquote(tokens[at + 1]) if qualified else name.database, unquote(tokens[opening - 1]))
        referenced, at = _listed(tokens, opening)
        end = next(index for index in range(at, len(tokens)) if tokens[index] in ",)")
        clauses = " ".join(tokens[at:end])
        on_delete, on_update = (
            next((reaction for words, reaction in REACTIONS.items() if f"ON {event} {words}" in clauses), None)
            for event in ("DELETE", "UPDATE")
        )
        yield (
            unquote(tokens[start - 3]),
            ForeignKey(name, tuple(columns), parent, tuple(referenced), on_delete, on_update),
        )


def with_foreign_keys(table: MySqlTable, keys: Iterable[NamedKey]) -> MySqlTable:
    """Return the table with those of the keys that cascade, each completed from the table's columns."""
    kept = []
    for name, key in keys:
        parts = [part for column in key.columns if (part := table.column(column))]
        if key.causes and len(parts) == len(key.columns):
            completed = replace(
                key,
                table=table.name,
                columns=tuple(part.name for part in parts),
                parent_columns=tuple(column.lower() for column in key.parent_columns),
                comparisons=tuple(comparison_of(part.collation) for part in parts),
                feeds_generated=any(table.feeds_generated(part.name) for part in parts),
            )
            kept.append((name, completed))
    return replace(table, foreign_keys=tuple(key for _, key in kept), constraint_names=tuple(name for name, _ in kept))


def overlooks_generated(table: MySqlTable) -> bool:
    """Return whether a stored foreign key changes an input of a generated column, yet lacks `feeds_generated`."""
    rewriting = (key for key in table.foreign_keys if key.on_update or key.on_delete == "set null")
    return any(not key.feeds_generated and any(map(table.feeds_generated, key.columns)) for key in rewriting)


def named_keys(table: MySqlTable) -> list[NamedKey]:
    return list(zip(table.constraint_names, table.foreign_keys, strict=True))


def _listed(tokens: list[str], opening: int) -> tuple[list[str], int]:
    """Return the names in the parentheses that open at `opening`, and the index of the token after them."""
    closing = tokens.index(")", opening)
    return [unquote(token) for token in tokens[opening + 1 : closing : 2]], closing + 1
