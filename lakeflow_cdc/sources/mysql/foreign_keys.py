"""Reads the cascading foreign keys out of SHOW CREATE TABLE. MariaDB's catalog hides them from a mere reader."""

from collections.abc import Iterator, Sequence

from lakeflow_cdc.model.cascades import Comparison, ForeignKey, Reaction
from lakeflow_cdc.model.tables import TableName
from lakeflow_cdc.sources.mysql.definition import MySqlColumn
from lakeflow_cdc.sources.mysql.tokens import tokenize, unquote

_REACTIONS: dict[str, Reaction] = {"CASCADE": "cascade", "SET NULL": "set null"}


def read_foreign_keys(name: TableName, columns: Sequence[MySqlColumn], statement: str) -> Iterator[ForeignKey]:
    tokens, by_name = tokenize(statement), {column.name.lower(): column for column in columns}
    used = {unquote(token).lower() for column in columns for token in tokenize(column.generated_from or "")}
    for start in (at + 2 for at in range(len(tokens)) if tokens[at : at + 3] == ["FOREIGN", "KEY", "("]):
        own, at = _listed(tokens, start)
        qualified = tokens[at + 2] == "."  # after REFERENCES and a name
        opening = at + (4 if qualified else 2)
        parent = TableName(unquote(tokens[at + 1]) if qualified else name.database, unquote(tokens[opening - 1]))
        referenced, at = _listed(tokens, opening)
        end = next(place for place in range(at, len(tokens)) if tokens[place] in ",)")
        clauses = " ".join(tokens[at:end])
        on_delete, on_update = (
            next((reaction for words, reaction in _REACTIONS.items() if f"ON {event} {words}" in clauses), None)
            for event in ("DELETE", "UPDATE")
        )
        if (on_delete or on_update) and by_name.keys() >= {column.lower() for column in own}:
            parts = [by_name[column.lower()] for column in own]
            yield ForeignKey(
                table=name,
                columns=tuple(part.name for part in parts),
                parent=parent,
                parent_columns=tuple(column.lower() for column in referenced),
                on_delete=on_delete,
                on_update=on_update,
                comparisons=tuple(_comparison(part.collation) for part in parts),
                feeds_generated=any(part.name.lower() in used for part in parts),
            )


def _listed(tokens: list[str], opening: int) -> tuple[list[str], int]:
    closing = tokens.index(")", opening)
    return [unquote(token) for token in tokens[opening + 1 : closing : 2]], closing + 1


def _comparison(collation: str | None) -> Comparison:
    if collation in (None, "binary"):
        return Comparison()
    words = set(str(collation).split("_"))
    # Turkish has an I without a dot, and where two letters make one, their case can matter.
    plain = "ci" in words and not words & {"turkish", "tr"}
    return Comparison(pads=not words & {"0900", "nopad"}, ignores_case=plain, loose=bool(words & {"ci", "ai"}))
