"""Extracts the row images from a row event, in the form of an ordinary event that has every column."""

from functools import lru_cache

from lakeflow_cdc.sources.mysql.binlog import event_types
from lakeflow_cdc.sources.mysql.binlog.events import UNREADABLE, columns_offset
from lakeflow_cdc.sources.mysql.binlog.scanner import Scanner
from lakeflow_cdc.sources.mysql.binlog.table_map import Field, RowLayout
from lakeflow_cdc.sources.mysql.binlog.values import json_diffs

# These flags say that `foreign_key_checks` was off, or that the server logs cascades, as it does from 9.6 on.
_NO_SILENT_CASCADES = 2 | 16
_PARTIAL_JSON = 1


class IncompleteRowsError(Exception):
    """The event does not hold its rows in full."""


def cascades(body: bytes) -> bool:
    """Return whether a row event may set off cascades that the log does not show."""
    return not body[6] & _NO_SILENT_CASCADES


def read_images(kind: int, body: bytes, layout: RowLayout) -> bytes:
    """Return the bytes of a row event's images, with partial JSON updates expanded to whole documents."""
    columns = len(layout.fields)
    counted_at = columns_offset(kind, body)
    maps_at = counted_at + (1 if columns < 251 else 3)
    images_at = maps_at + (columns + 7) // 8 * (2 if event_types.ROWS[kind] == event_types.UPDATE else 1)
    if not _has_all(columns, body[counted_at:images_at]):
        raise IncompleteRowsError("A session logged only some columns of its rows. Have it keep binlog_row_image=FULL.")
    if kind == event_types.PARTIAL_UPDATE:
        try:
            return b"".join(_whole_updates(Scanner(body, images_at), layout))
        except (*UNREADABLE, TypeError, RecursionError):
            raise IncompleteRowsError(
                "Its JSON differences do not fit their document. Unset binlog_row_value_options."
            ) from None
    if len(body) <= images_at:
        raise ValueError("it has no rows")
    return body[images_at:]


@lru_cache(4096)
def _has_all(columns: int, head: bytes) -> bool:
    """Return whether the column bitmaps in a row event's header list every column."""
    bitmaps = Scanner(head)
    if bitmaps.number() != columns:
        raise ValueError("it has another number of columns than its table map")
    every = (1 << columns) - 1
    return all(bitmaps.little((columns + 7) // 8) & every == every for _ in iter(bitmaps.__bool__, False))


def _whole_updates(images: Scanner, layout: RowLayout) -> list[bytes]:
    """Return the pieces of a partial update's images, with each JSON difference applied to its old document."""
    documents = [index for index, field in enumerate(layout.fields) if field.kind == "json"]
    parts = []
    while images:
        old_nulls, old = _image(images, layout)
        partial = images.little((len(documents) + 7) // 8) if images.number() & _PARTIAL_JSON else 0
        new_nulls, new = _image(images, layout)
        for bit, index in enumerate(documents):
            if partial >> bit & 1 and index in new:
                new[index] = json_diffs.apply(old[index], new[index])
        for nulls, values in ((old_nulls, old), (new_nulls, new)):
            parts += [nulls, *(_stored(layout.fields[index], value) for index, value in values.items())]
    return parts


def _image(images: Scanner, layout: RowLayout) -> tuple[bytes, dict[int, bytes]]:
    """Read one row image. Return its null bits, and its other values by column index."""
    nulls = images.take((len(layout.fields) + 7) // 8)
    present = ((index, field) for index, field in enumerate(layout.fields) if not nulls[index >> 3] >> (index & 7) & 1)
    return nulls, {
        index: images.take(images.little(field.width) if field.variable else field.width) for index, field in present
    }


def _stored(field: Field, value: bytes) -> bytes:
    """Return a value as a row image stores it."""
    return len(value).to_bytes(field.width, "little") + value if field.variable else value
