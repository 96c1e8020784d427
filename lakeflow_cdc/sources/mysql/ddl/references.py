"""Parses REFERENCES, which follows FOREIGN KEY or is part of a column's definition."""

from lakeflow_cdc.model.log.cascades import ForeignKey
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.ddl.words import NotUnderstoodError, Words
from lakeflow_cdc.sources.mysql.schema.foreign_keys import REACTIONS

_IGNORED_REACTIONS = ("RESTRICT", "NO ACTION", "SET DEFAULT")  # InnoDB treats SET DEFAULT as RESTRICT


def read_reference(words: Words, table: TableName, columns: tuple[str, ...]) -> ForeignKey | None:
    """Parse REFERENCES. Return the foreign key, or None if it does not cascade."""
    words.need("REFERENCES")
    parent = words.table(table.database)
    referenced = tuple(item.name() for item in words.group().items()) if words.peek() == "(" else ()
    words.take_any("MATCH SIMPLE", "MATCH FULL", "MATCH PARTIAL")
    reactions = {}
    while event := words.take_any("ON DELETE", "ON UPDATE"):
        if not (reaction := words.take_any(*REACTIONS, *_IGNORED_REACTIONS)):
            raise NotUnderstoodError
        reactions[event] = REACTIONS.get(reaction)
    key = ForeignKey(table, columns, parent, referenced, reactions.get("ON DELETE"), reactions.get("ON UPDATE"))
    if key.causes and not referenced:
        raise NotUnderstoodError
    return key if key.causes else None
