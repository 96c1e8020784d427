"""Applies segments to rows in memory, strictly: a change that does not fit the rows before it fails."""

import pyarrow as pa

from lakeflow_cdc.model.arrow import zero_filled


def replay(db, rows, segments, table, schema):
    names = rows.column_names[: len(schema.columns)]
    held = {}
    for row in rows.select(names).to_pylist():
        held.setdefault(repr(row), []).append(row)
    own = [db.source.decode(one.rows) for segment in segments for one in segment.changes if one.table == table]
    images = [image for changes in own for image in zero_filled(changes, schema).to_pylist()]
    for image in sorted(images, key=lambda image: (image["_cdc_file"], image["_cdc_offset"], image["_cdc_sequence"])):
        row = {name: image[name] for name in names}
        if image["_cdc_op"] in "db":
            held[repr(row)].pop()
        else:
            held.setdefault(repr(row), []).append(row)
    return pa.Table.from_pylist([row for equal in held.values() for row in equal], rows.select(names).schema)
