"""Decodes the row changes of one table together, so that each numpy step serves many rows.

A tuple has a cell for each column: a letter, and after the letter for a text its length and its bytes. The cells of all
tuples are found column by column. One call of Arrow then cuts out every text, in the order of the row images.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from lakeflow_cdc.compute.vectorized import Flags, to_arrow, too_large
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log import segment
from lakeflow_cdc.model.log.position import Epoch
from lakeflow_cdc.model.log.segment import MAJOR, MINOR, SEQUENCE, UNCHANGED
from lakeflow_cdc.model.schema.table import COMMITTED_AT, OP, arrow_type
from lakeflow_cdc.sources.postgres.position.lsn import first_major
from lakeflow_cdc.sources.postgres.schema.definition import FULL, PgTable
from lakeflow_cdc.sources.postgres.stream.batch import Batch, Layout, Numbers, Relation
from lakeflow_cdc.sources.postgres.stream.encodings import in_utf8
from lakeflow_cdc.sources.postgres.stream.messages import DELETE, INSERT, UPDATE, Data, integers
from lakeflow_cdc.sources.postgres.values.convert import require_known_labels, to_lake

_NEW, _OLD_KEY, _OLD_ROW = b"NKO"  # the letter before a tuple
_TEXT, _NULL, _UNCHANGED = b"tnu"  # the letter of a cell
_FIRST_TUPLE, _TUPLE_HEAD, _TEXT_HEAD = 5, 3, 5  # bytes: a kind and an OID; a letter and a count; a letter and a length
_OPS = pa.array([segment.INSERT, segment.DELETE, segment.BEFORE, segment.UPDATE], pa.string())
_TIME = arrow_type("timestamp")


@dataclass(frozen=True)
class _Shape:
    """What the decoder needs of a `Relation`. The partitions of a table mostly share one."""

    layout: Layout
    in_identity: tuple[bool, ...]  # for each column of a message
    logs_whole_rows: bool


@dataclass(frozen=True)
class _Images:
    """Row images whose values are still text."""

    texts: list[pa.Array]  # by column
    lacking: Flags  # by column and image, whether the stream left the value out
    messages: Numbers  # for each image, the index of its message
    is_new: Flags


def decode_changes(
    batch: Batch,
    table: PgTable,
    layouts: Mapping[int, Layout],
    key_names: Sequence[str],
    epoch: Epoch | None,
    counts: Counter[str],
) -> pa.Table:
    """Return the row images of one table's changes, of which there is at least one. Raise TableError if one is damaged.

    `layouts` is by the number of a subject. `counts` gains, by column, the values that the lake cannot hold.
    """
    images = _images_of(batch, layouts)
    names = [column.name for column in table.columns]
    _require_keys(images.lacking, names, key_names)
    require_known_labels(table.columns, images.texts)
    rows = to_lake(table.columns, images.texts, counts)
    at, is_new = images.messages, images.is_new
    is_update, lsns = batch.data[batch.starts[at]] == UPDATE, batch.commit_lsns[at]
    added = {
        OP: _OPS.take(to_arrow(np.where(is_update, 2 + is_new, 1 - is_new))),
        COMMITTED_AT: to_arrow(batch.commit_times[at], kind=_TIME),
        MAJOR: to_arrow(first_major(epoch) + (lsns >> 32)),
        MINOR: to_arrow(lsns & 0xFFFFFFFF),
        SEQUENCE: to_arrow(2 * batch.ordinals[at] + 1 + is_new),
    }
    if images.lacking.any():
        added[UNCHANGED] = _listed(images.lacking, names)
    columns, all_names, count = rows.columns, rows.column_names, len(names)
    return pa.Table.from_arrays(
        [*columns[:count], *added.values(), *columns[count:]], [*all_names[:count], *added, *all_names[count:]]
    )


def _images_of(batch: Batch, layouts: Mapping[int, Layout]) -> _Images:
    """Decode the messages of each shape together, and return all images in the log's order."""
    numbers: defaultdict[_Shape, list[int]] = defaultdict(list)
    for number in np.unique(batch.subject_numbers).tolist():
        relation = batch.subjects[number]
        assert isinstance(relation, Relation), "a TRUNCATE has no rows"
        in_identity = tuple(column.is_identity for column in relation.columns)
        numbers[_Shape(layouts[number], in_identity, relation.identity == FULL)].append(number)
    if len(numbers) == 1:
        return _images(batch, *numbers)
    chosen = [np.flatnonzero(np.isin(batch.subject_numbers, each)) for each in numbers.values()]
    parts = [_images(batch[at], shape) for shape, at in zip(numbers, chosen, strict=True)]
    messages = np.concatenate([at[part.messages] for part, at in zip(parts, chosen, strict=True)])
    order = messages.argsort(kind="stable")
    return _Images(
        [pa.concat_arrays(texts).take(order) for texts in zip(*(part.texts for part in parts), strict=True)],
        np.concatenate([part.lacking for part in parts], axis=1)[:, order],
        messages[order],
        np.concatenate([part.is_new for part in parts])[order],
    )


def _images(batch: Batch, shape: _Shape) -> _Images:
    """Decode messages of one shape."""
    data, starts, ends = batch.data, batch.starts, batch.ends
    if len(data) > np.iinfo(np.int32).max - _TEXT_HEAD:  # Arrow's offsets have 32 bits
        raise too_large()
    width = len(shape.in_identity)
    kinds, first_letters = data[starts], data.take(starts + _FIRST_TUPLE, mode="clip")
    is_update, has_old = kinds == UPDATE, (first_letters == _OLD_KEY) | (first_letters == _OLD_ROW)
    fits = np.where(has_old, is_update | (kinds == DELETE), (first_letters == _NEW) & (is_update | (kinds == INSERT)))
    if not fits.all() or (shape.logs_whole_rows and (is_update & ~has_old).any()):
        raise _damaged()
    has_two = is_update & has_old
    bounds, letters = _tuples(data, starts + _FIRST_TUPLE, ends, has_two, width)

    messages = np.repeat(np.arange(len(starts)), 1 + is_update)
    is_second = np.diff(messages, prepend=-1) == 0
    is_new = is_second | (kinds == INSERT)[messages]
    # An update that has no old tuple kept its key, so its old image takes that from the new tuple.
    tuples = (np.arange(len(starts)) + has_two.cumsum() - has_two)[messages] + (is_second & has_two[messages])
    placed = np.array([place for place in shape.layout.places if place is not None], np.int32)
    letters = letters[placed].take(tuples, axis=1)
    cells = 2 * (placed[:, None] + width * tuples.astype(np.int32))
    is_null, lacking = letters != _TEXT, letters == _UNCHANGED
    if lacking.any() and lacking[:, is_new & ~is_second].any():
        raise _damaged()
    has_only_key = ~is_new & (first_letters != _OLD_ROW)[messages]
    lacking |= has_only_key & (is_null | ~np.array(shape.in_identity, np.bool_)[placed, None])
    is_null |= lacking
    _inherit(cells, is_null, lacking, is_second)

    texts, count = _cut(data, bounds, cells.ravel(), is_null.ravel()), len(messages)
    texts = in_utf8(texts, batch.to_utf8) if batch.to_utf8 else texts
    columns = (texts.slice(index * count, count) for index in range(len(placed)))
    all_lacking = np.zeros((len(shape.layout.places), count), np.bool_)
    all_lacking[[place is not None for place in shape.layout.places]] = lacking
    all_texts = [
        pa.repeat(pa.scalar(missing, pa.binary()), count) if place is None else next(columns)
        for place, missing in zip(shape.layout.places, shape.layout.missing_values, strict=True)
    ]
    return _Images(all_texts, all_lacking, messages, is_new)


def _tuples(data: Data, at: Numbers, ends: Numbers, has_two: Flags, width: int) -> tuple[Numbers, Data]:
    """Return the cells' bounds and letters, by column and tuple, for messages whose first tuples start at `at`."""
    bounds, letters = _cells(data, at, width)
    last_ends = bounds[-1].copy()
    if has_two.any():
        second_at = last_ends[has_two]
        second_bounds, second_letters = _cells(data, second_at, width)
        if (data.take(second_at, mode="clip") != _NEW).any():
            raise _damaged()
        last_ends[has_two], after = second_bounds[-1], np.flatnonzero(has_two) + 1
        bounds, letters = np.insert(bounds, after, second_bounds, 1), np.insert(letters, after, second_letters, 1)
    # The bounds only rise, so this shows that each cell lies within its message.
    if (last_ends != ends).any() or ((letters != _TEXT) & (letters != _NULL) & (letters != _UNCHANGED)).any():
        raise _damaged()
    return bounds, letters


def _cells(data: Data, at: Numbers, width: int) -> tuple[Numbers, Data]:
    """Step through the tuples that start at `at`. What is read past the end of the data is wrong, but harmless."""
    if (integers(data, at + 1, "u2") != width).any():
        raise _damaged()
    bounds, letters = np.empty((width + 1, len(at)), np.int64), np.empty((width, len(at)), np.uint8)
    bounds[0] = at + _TUPLE_HEAD
    for column in range(width):
        at = bounds[column]
        after = at + 1
        is_text = data.take(at, mode="clip", out=letters[column]) == _TEXT
        np.add(after, (integers(data, after, "u4") + (_TEXT_HEAD - 1)) * is_text, out=bounds[column + 1])
    return bounds, letters


def _inherit(cells: npt.NDArray[np.int32], is_null: Flags, lacking: Flags, is_updated: Flags) -> None:
    """Give an update's new image each unchanged value that its old image has. A NULL there is not that value."""
    if (omitted := lacking & is_updated).any():
        columns, new = omitted.nonzero()
        cells[columns, new] = cells[columns, new - 1]
        is_null[columns, new] = lacking[columns, new] = lacking[columns, new - 1] = is_null[columns, new - 1]


def _cut(data: Data, bounds: Numbers, cells: npt.NDArray[np.int32], is_null: Flags) -> pa.Array:
    """Return the texts of these cells. Cell c of tuple t has the number 2 * (t * width + c), and its head follows."""
    if not len(cells):
        return pa.array([], pa.binary())
    narrow = np.ascontiguousarray(bounds.T, np.int32)
    edges = np.empty((len(narrow), len(bounds) - 1, 2), np.int32)
    edges[..., 0], edges[..., 1] = np.minimum(narrow[:, :-1] + _TEXT_HEAD, narrow[:, 1:]), narrow[:, 1:]
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(data)]
    texts_and_heads = pa.Array.from_buffers(pa.binary(), edges.size - 1, buffers)
    try:
        # Arrow reserves room as if the texts were as long as what lies between them, which is costly in its own pool.
        return pc.take(
            texts_and_heads, to_arrow(cells, is_null), boundscheck=False, memory_pool=pa.system_memory_pool()
        )
    except (pa.ArrowInvalid, pa.ArrowCapacityError):
        raise too_large() from None


def _require_keys(lacking: Flags, names: Sequence[str], key_names: Sequence[str]) -> None:
    """Require what finds an image's row: its key, or with no key all of its values."""
    for name in (names[index] for index in np.flatnonzero(lacking.any(axis=1)).tolist()):
        if name in key_names or not key_names:
            raise TableError(
                f"PostgreSQL logged a change without the value of {name}, which finds its row. "
                "Give the table a replica identity that has this column."
            )


def _listed(lacking: Flags, names: Sequence[str]) -> pa.Array:
    """Return for each image the names of the columns that it lacks, or NULL if there are none.

    Nearly every old image has such a list, and spelled out it would be longer than the row.
    """
    sizes = lacking.sum(axis=0, dtype=np.int32)
    offsets = np.concatenate([np.zeros(1, np.int32), sizes.cumsum(dtype=np.int32)])
    columns = np.broadcast_to(np.arange(len(names), dtype=np.int16), lacking.T.shape)[lacking.T]
    listed = pa.DictionaryArray.from_arrays(to_arrow(columns), pa.array(names, pa.string()), safe=False)
    return pa.ListArray.from_arrays(to_arrow(offsets), listed, mask=pa.array(sizes == 0))


def _damaged() -> TableError:
    return TableError(
        "A row in PostgreSQL's stream does not fit its table's description. "
        "Check what lies between capture and the server."
    )
