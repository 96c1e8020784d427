"""Whether giving a column another definition leaves every value as it was."""

from dataclasses import replace

from lakeflow_cdc.sources.mysql import types
from lakeflow_cdc.sources.mysql.ddl.columns import UNROUNDED
from lakeflow_cdc.sources.mysql.ddl.context import Server
from lakeflow_cdc.sources.mysql.ddl.texts import CAPACITY, charset_of
from lakeflow_cdc.sources.mysql.definition import MySqlColumn

_BITS = {"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64}


def storage(column: MySqlColumn) -> MySqlColumn:
    """With only what decides which values it can hold. The catalog and DDL give the same."""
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
        counts_up=False,
    )


def keeps_values(old: MySqlColumn, new: MySqlColumn, strict: bool, server: Server) -> bool:
    """`strict` says that the change would have failed on a NULL or an integer that does not fit."""
    if new.generated_from or (new.counts_up and not old.counts_up):  # which numbers the zeros
        return False
    if old.nullable and not new.nullable and (not strict or new.kind == "timestamp"):
        return False
    if storage(old) == storage(new):
        return True
    if old.kind in (*types.INTEGERS, "decimal", *UNROUNDED, "bit"):
        return _keeps_numbers(old, new, strict)
    if old.kind in ("datetime", "timestamp"):
        return new.kind == old.kind and new.fraction >= old.fraction
    if old.charset:
        return _keeps_text(old, new, server)
    return {old.kind, new.kind} <= types.BINARIES - {"binary"} and _size(old) <= _size(new)


def _keeps_numbers(old: MySqlColumn, new: MySqlColumn, strict: bool) -> bool:
    if {old.kind, new.kind} <= types.INTEGERS and strict:
        return True
    if new.unsigned and not old.unsigned:
        return False
    if old.kind in types.INTEGERS:
        bits = _BITS[old.kind] - (not old.unsigned)
        if new.kind in types.INTEGERS:
            return _BITS[new.kind] - (not new.unsigned) >= bits
        old = replace(old, kind="decimal", precision=len(str(2**bits)), scale=0)
    if old.kind == new.kind == "decimal":
        wider = new.scale >= old.scale and new.precision - new.scale >= old.precision - old.scale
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


def _keeps_text(old: MySqlColumn, new: MySqlColumn, server: Server) -> bool:
    widened = new.charset == "utf8mb4" and old.charset in ("latin1", *types.UTF8)
    if not new.charset or not (new.charset == old.charset or widened):
        return False
    if new.kind in ("enum", "set"):
        return new.kind == old.kind and _keeps_labels(old, new)
    # A CHAR strips the spaces that end a value.
    if old.kind == "set" or (new.kind == "char" and old.kind not in ("char", "enum")):
        return False
    if old.kind in CAPACITY and new.kind in CAPACITY and old.charset == new.charset:
        return _size(old) <= _size(new)
    characters = max(map(len, old.labels)) if old.labels else _size(old)
    return characters * (charset_of(new.charset, server)[2] if new.kind in CAPACITY else 1) <= _size(new)


def _keeps_labels(old: MySqlColumn, new: MySqlColumn) -> bool:
    """Values move by their labels, and take the first that the collation finds equal."""
    if new.labels[: len(old.labels)] == old.labels and new.collation == old.collation:
        return True
    kept = [label for label in new.labels if label in old.labels]
    distinct = "".join(new.labels).isascii() and len({label.lower() for label in new.labels}) == len(new.labels)
    return (
        distinct and all(new.labels) and (set(kept) == set(old.labels) if new.kind == "enum" else kept == [*old.labels])
    )


def _size(column: MySqlColumn) -> int:
    return CAPACITY.get(column.kind, column.length)
