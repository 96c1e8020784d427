"""Decides whether giving a column another definition leaves every value as it was."""

from dataclasses import replace

from lakeflow_cdc.sources.mysql.ddl.column_charsets import CAPACITY, charset_of
from lakeflow_cdc.sources.mysql.ddl.columns import UNROUNDED
from lakeflow_cdc.sources.mysql.ddl.context import LoggedQuery, Server
from lakeflow_cdc.sources.mysql.schema import types
from lakeflow_cdc.sources.mysql.schema.collations import comparison_of
from lakeflow_cdc.sources.mysql.schema.definition import MySqlColumn

BITS = {"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64}
# For each character set, the sets in which its text takes no more bytes.
_SUPERSETS = {"ascii": {"latin1", *types.UTF8}, "utf8mb3": types.UTF8, "utf8": types.UTF8}


def storage(column: MySqlColumn) -> MySqlColumn:
    """Return the column with only what decides which values it can hold. The catalog and DDL give the same result."""
    measured = column.kind in ("decimal", "bit", *UNROUNDED)
    return replace(
        column,
        name="",
        kind=column.kind.replace("geomcollection", "geometrycollection"),
        precision=column.precision * measured,
        scale=column.scale * measured,
        collation=None,
        nullable=True,
        generated_from=None,
        is_auto_increment=False,
    )


def keeps_values(old: MySqlColumn, new: MySqlColumn, query: LoggedQuery, server: Server) -> bool:
    """Return whether every value is certain to survive the change from `old` to `new`.

    In strict mode, the change would have failed on a NULL, a number or a label that does not fit.
    """
    strict = query.strict
    numbers_rows = new.is_auto_increment and not old.is_auto_increment and (old.nullable or not query.keeps_zeros)
    if new.generated_from or numbers_rows:
        return False
    if old.nullable and not new.nullable and (not strict or new.kind == "timestamp"):
        return False
    if storage(old) == storage(new) and not old.labels:
        return True
    if old.kind in (*types.INTEGERS, "decimal", *UNROUNDED, "bit"):
        return _keeps_numbers(old, new, strict)
    if old.kind in ("datetime", "timestamp"):
        return new.kind == old.kind and new.fraction >= old.fraction
    if old.charset:
        return _keeps_text(old, new, strict, server)
    if old.kind in types.SPATIAL:
        return new.kind == "geometry"
    # A BINARY pads its values.
    return {old.kind, new.kind} <= types.BINARIES and new.kind != "binary" and _size(old) <= _size(new)


def _keeps_numbers(old: MySqlColumn, new: MySqlColumn, strict: bool) -> bool:
    if {old.kind, new.kind} <= types.INTEGERS and strict:
        return True
    if new.unsigned and not old.unsigned and not (strict and new.kind == "decimal"):
        return False
    if old.kind in types.INTEGERS:
        bits = BITS[old.kind] - (not old.unsigned)
        if new.kind in types.INTEGERS:
            return BITS[new.kind] - (not new.unsigned) >= bits
        old = replace(old, kind="decimal", precision=len(str(2**bits)), scale=0)
    if old.kind == new.kind == "decimal":
        fits = strict and old.precision <= types.WIDEST_DECIMAL
        wider = new.scale >= old.scale and (fits or new.precision - new.scale >= old.precision - old.scale)
        printed_alike = old.precision > types.WIDEST_DECIMAL and old.scale == new.scale
        return wider and (
            new.precision <= types.WIDEST_DECIMAL or (printed_alike and not old.zerofill and not new.zerofill)
        )
    if old.kind == new.kind == "bit":
        return new.precision >= old.precision
    return (
        old.kind in UNROUNDED
        and new.kind in (old.kind, "double")
        and (new.precision, new.scale) == (UNROUNDED[new.kind], 0)
    )


def _keeps_text(old: MySqlColumn, new: MySqlColumn, strict: bool, server: Server) -> bool:
    same_bytes = new.charset == old.charset or new.charset in _SUPERSETS.get(str(old.charset), ())
    # A SELECT converts to utf8mb4 too, so that is what has landed.
    if not new.charset or not (same_bytes or new.charset == "utf8mb4"):
        return False
    if new.kind in ("enum", "set"):
        return new.kind == old.kind and _keeps_labels(old, new, strict)
    # A CHAR strips the spaces that end a value.
    if old.kind == "set" or (new.kind == "char" and old.kind not in ("char", "enum")):
        return False
    if new.kind == "longtext":  # no statement can bring a value of over 1 GiB
        return True
    if old.kind in CAPACITY and new.kind in CAPACITY and same_bytes:
        return _size(old) <= _size(new)
    characters = max(map(len, old.labels)) if old.labels else _size(old)
    return characters * (charset_of(new.charset, server)[2] if new.kind in CAPACITY else 1) <= _size(new)


def _keeps_labels(old: MySqlColumn, new: MySqlColumn, strict: bool) -> bool:
    """Return whether every ENUM or SET value keeps its text.

    The server moves each value to the first new label that the collation finds equal to its old label.
    """
    if new.labels[: len(old.labels)] == old.labels and new.collation == old.collation:
        return True
    # Strict mode refuses labels that are equal.
    if not (strict or _are_distinct(new.labels, new.collation)):
        return False
    if new.labels == old.labels or not all(new.labels):
        return new.labels == old.labels
    if new.kind == "set":
        return [label for label in new.labels if label in old.labels] == [*old.labels]
    # Strict mode also refuses a row whose label is gone, unless that label passes for another label or for its number.
    gone = tuple(label for label in old.labels if label not in new.labels)
    are_words = all(label[:1].isalpha() for label in gone)
    return not gone or (strict and are_words and _are_distinct(new.labels + gone, new.collation))


def _are_distinct(labels: tuple[str, ...], collation: str | None) -> bool:
    """Return whether the collation is certain to find all labels different."""
    comparison = comparison_of(collation)
    is_known = comparison.is_bytewise or (
        comparison.is_simple_in_ascii and all(label.isascii() and label.isprintable() for label in labels)
    )
    return is_known and len({label.lower() for label in labels}) == len(labels)


def _size(column: MySqlColumn) -> int:
    return CAPACITY.get(column.kind, column.length)
