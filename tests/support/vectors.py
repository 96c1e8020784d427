"""A Delta table with deletion vectors, whose rows are deleted by their numbers, however small their file."""

from pyroaring import BitMap64

from lakeflow_cdc.lake.files.edits import Edit
from lakeflow_cdc.lake.files.table import Deletion
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.schema.table import arrow_schema

VECTORS = Layout({"delta.enableDeletionVectors": "true"})


def pairs(rows):
    return sorted(zip(rows["k"].to_pylist(), rows["v"].to_pylist(), strict=True))


def deleting(table, keys):
    """The edit that takes those keys from a `FileTable`."""
    files, deletions = table.files, []
    for file in files.stored:
        pieces = files.data.read(file.name, arrow_schema(files.schema.columns[:1]))
        held = [key for piece in pieces for key in piece["k"].to_pylist()]
        before = files.deletes.read(file)
        if new := BitMap64(number for number, key in enumerate(held) if key in keys) - before:
            deletions.append(Deletion(file, before, new))
    return Edit(delete_files=files.deletes.write(deletions))


def delete(place, *keys):
    table = place.table.file_table(place.schema)
    table.commit(deleting(table, set(keys)))
