"""Gives a column the character set that it gets in its table, and the kind that follows from that."""

from dataclasses import replace

from lakeflow_cdc.sources.mysql.ddl.columns import ColumnSpec
from lakeflow_cdc.sources.mysql.ddl.context import LoggedQuery, Server
from lakeflow_cdc.sources.mysql.ddl.words import NotUnderstoodError
from lakeflow_cdc.sources.mysql.schema import types
from lakeflow_cdc.sources.mysql.schema.definition import MySqlColumn

_BYTES = {"tiny": 2**8 - 1, "": 2**16 - 1, "medium": 2**24 - 1, "long": 2**32 - 1}
CAPACITY = {prefix + family: size for prefix, size in _BYTES.items() for family in ("text", "blob")}
_UNLIKE_ASCII = {"ucs2", "utf16", "utf16le", "utf32", "swe7"}
_HAVE_CHARSET = types.TEXTS | {"enum", "set"}


def charset_of(name: str, server: Server) -> tuple[str, str, int]:
    """Return `Server.charset` for the name of a character set or of one of its collations."""
    if charset := server.charset(name.partition("_")[0]):
        return charset
    raise NotUnderstoodError


def chosen_collation(charset: str | None, collation: str | None, inherited: str | None, server: Server) -> str:
    if chosen := collation or (charset_of(charset, server)[1] if charset else inherited):
        return chosen
    raise NotUnderstoodError


def settled(spec: ColumnSpec, inherited: str | None, query: LoggedQuery, server: Server, converts: bool) -> MySqlColumn:
    """Return the column as it is in its table. `converts` says that the statement has CONVERT TO as well."""
    column = spec.column
    if column.kind not in _HAVE_CHARSET:
        return replace(column, kind=_holding(spec.size, "blob") if spec.size else column.kind, collation=None)
    collation = chosen_collation(column.charset, column.collation, inherited, server)
    charset, _, char_bytes = charset_of(collation, server)
    if converts and (spec.binary_collation or collation != inherited):  # the servers differ in which of them wins
        raise NotUnderstoodError
    if charset == "binary" or not all(arrives_whole(label, charset, query) for label in column.labels):
        raise NotUnderstoodError
    kind = _holding(spec.size * char_bytes, "text") if spec.size else column.kind
    collation = f"{charset}_bin" if spec.binary_collation else collation
    return _fitted(replace(column, kind=kind, charset=charset, collation=collation), char_bytes)


def converted(column: MySqlColumn, collation: str, server: Server) -> MySqlColumn:
    """Return the column after CONVERT TO. A TEXT grows, so that it holds as many characters as before."""
    if column.charset is None:
        return column
    charset, _, char_bytes = charset_of(collation, server)
    if charset == "binary" or not _spells_labels_alike(column, charset):
        raise NotUnderstoodError
    kind = column.kind
    if kind in CAPACITY:
        kind = _holding(CAPACITY[kind] // charset_of(column.charset, server)[2] * char_bytes, "text")
    return _fitted(replace(column, kind=kind, charset=charset, collation=collation), char_bytes)


def _spells_labels_alike(column: MySqlColumn, charset: str) -> bool:
    """Return whether the labels survive CONVERT TO, which keeps their bytes and reads them in the new character set."""
    if not column.labels or charset == column.charset or (column.charset in types.UTF8 and charset == "utf8mb4"):
        return True
    return "".join(column.labels).isascii() and not {charset, column.charset} & _UNLIKE_ASCII


def _fitted(column: MySqlColumn, char_bytes: int) -> MySqlColumn:
    """Turn a VARCHAR of too many bytes into a TEXT, as the server does unless the statement fails."""
    size = column.length * char_bytes
    return replace(column, kind=_holding(size, "text"), length=0) if size > _BYTES[""] else column


def arrives_whole(text: str, charset: str | None, query: LoggedQuery) -> bool:
    """Return whether a string in the statement reads the same once it is stored in a column."""
    if text.isascii():
        return charset != "swe7"
    fits = {"utf8mb4": True, "latin1": all(letter.isascii() or "\xa0" <= letter <= "\xff" for letter in text)}
    return query.exact_text and fits.get(str(charset), charset in types.UTF8 and max(text) <= "\uffff")


def _holding(size: int, family: str) -> str:
    """Return the smallest kind of TEXT or BLOB that holds `size` bytes."""
    return next((prefix for prefix, capacity in _BYTES.items() if size <= capacity), "long") + family
