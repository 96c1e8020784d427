"""Turns keys as they have landed back into SQL, so that their rows can be read again."""

from datetime import MAXYEAR, MINYEAR, date
from decimal import Decimal
from itertools import chain

import pyarrow as pa

from lakeflow_cdc.sources.postgres.snapshot.key_order import KeyOrder, OrderedPart

_KEYS_PER_QUERY = 200  # With many more, planning costs more than reading does.


def conditions_for(order: KeyOrder, keys: pa.Table) -> list[str]:
    """Return conditions of which some holds for each row with one of the keys.

    The whole table is read if no index has the key, or if some key does not tell its value in the source.
    """
    columns = [[_text(part, value) for value in keys[part.column.name].to_pylist()] for part in order.parts]
    if not order.is_indexed or None in chain(*columns):
        return ["true"]
    each = [
        " AND ".join(part.compared("=", text) for part, text in zip(order.parts, key, strict=True))
        for key in zip(*columns, strict=True)
    ]
    return [" OR ".join(each[start : start + _KEYS_PER_QUERY]) for start in range(0, len(each), _KEYS_PER_QUERY)]


def _text(part: OrderedPart, value: object) -> str | None:
    """Return the value as a part of a `Key`, or None if other values may land as it too."""
    if isinstance(value, date):  # An infinite one lands in the first or the last year.
        return value.isoformat() if MINYEAR < value.year < MAXYEAR else None
    if isinstance(value, bytes):
        return value.hex() if part.column.type.kind == "bytea" else None
    if isinstance(value, Decimal):
        return f"{value:f}"
    return str(value) if isinstance(value, str | int | float) else None
