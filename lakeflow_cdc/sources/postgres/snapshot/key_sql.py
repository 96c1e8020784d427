"""SQL over a table's key. Only the server compares keys here, so the order is always its own.

A range of keys is spelled out as branches, each with equal leading parts and a range of the next part. An index serves
those whatever its directions are, which it does not for `(a, b) < (x, y)`.
"""

from collections.abc import Sequence

from lakeflow_cdc.model.state.chunks import Chunk, Key
from lakeflow_cdc.sources.postgres.client.connection import quote
from lakeflow_cdc.sources.postgres.snapshot.key_order import OrderedPart

Parts = Sequence[OrderedPart]

# By kind, the part of a `Key` in a form that both the server and the lake read.
_TEXTS = {
    "bool": "{}::text",
    "bytea": "encode({}, 'hex')",
    "money": "{}::numeric::text",
    "timestamptz": "({} AT TIME ZONE 'UTC')::text",
}
# By kind, two values between which all land as they are. An infinite date lands as the first or the last day.
_EXACT_BETWEEN = {
    "date": ("0001-01-01", "9999-12-31"),
    "timestamp": ("0001-01-01", "9999-12-31"),
    "timestamptz": ("0001-01-01", "9999-12-31"),
    "float4": ("-Infinity", "Infinity"),
    "float8": ("-Infinity", "Infinity"),
}


def boundary_after(key: Parts, rows: str, condition: str, skipped: int) -> str:
    """Return a query for the `Key` that follows the first `skipped` keys that meet the condition."""
    names = ", ".join(quote(part.column.name) for part in key)
    texts = ", ".join(_TEXTS.get(part.column.type.kind, "format('%s', {})").format(part.value) for part in key)
    order = ", ".join(quote(part.column.name) + " NULLS FIRST" * part.nulls_first for part in key)
    found = f"SELECT {names} FROM {rows} WHERE {condition} ORDER BY {order} OFFSET {skipped:d} LIMIT 1"
    return f"SELECT {texts} FROM ({found}) found"


def possible_boundaries(key: Parts, after: Key | None) -> list[str]:
    """Return conditions for the keys after this one that can be compared in the lake too, in their order."""
    exact = [f"num_nulls({part.value}) = 0" for part in key if not part.column.is_required]
    for part in key:
        if ends := _EXACT_BETWEEN.get(part.column.type.kind):
            exact += [part.compared(">", ends[0]), part.compared("<", ends[1])]
        elif part.column.type.kind == "numeric":
            exact.append(part.compared("<", "NaN"))
    return [_all([*branch, *exact]) for branch in (reversed(_beyond(key, after, ">", 0)) if after else [[]])]


def equal_parts(key: Parts, rows: str, start: Key, end: Key) -> str:
    """Return a query for whether each part of the two keys is equal. Equal values may differ in their text.

    It reads no row. The table is there to give each comparison its column's collation.
    """
    pairs = (
        f"coalesce({part.constant(first)}, {part.value}) {part.operator('=')} {part.constant(second)}"
        for part, first, second in zip(key, start, end, strict=True)
    )
    return f"SELECT {', '.join(pairs)} FROM (SELECT) one LEFT JOIN {rows} AS keys ON false"


def within(key: Parts, chunk: Chunk, shared: int) -> str:
    """Return a condition for the rows of the chunk, whose two ends agree in their first `shared` parts."""
    start, end = chunk.start, chunk.end
    if start and end:
        (above, *from_start), (below, *to_end) = _beyond(key, start, ">=", shared), _beyond(key, end, "<", shared)
        branches = [[*above, below[-1]], *from_start, *to_end]
    elif limit := start or end:
        branches = _beyond(key, limit, ">=" if start else "<", 0)
    else:
        return "true"
    inside = " OR ".join(f"({_all(branch)})" for branch in branches)
    # No comparison holds for NULL, so the first chunk takes all such rows.
    if not (nullable := ", ".join(part.value for part in key if not part.column.is_required)):
        return inside
    return f"({inside}) AND num_nulls({nullable}) = 0" if start else f"{inside} OR num_nulls({nullable}) > 0"


def _beyond(key: Parts, limit: Key, sign: str, shared: int) -> list[list[str]]:
    """Return the branches for the keys that have that sign towards `limit`, and share its first `shared` parts."""
    equal = [part.compared("=", text) for part, text in zip(key, limit, strict=True)]
    return [
        [*equal[:place], key[place].compared(sign if place == len(key) - 1 else sign[0], limit[place])]
        for place in range(shared, len(key))
    ]


def _all(conditions: Sequence[str]) -> str:
    return " AND ".join(conditions) or "true"
