"""What Spark is asked to compact in an Iceberg table is in proportion to the pieces."""

from lakeflow_cdc.lake.compaction.plan import Piece
from lakeflow_cdc.lake.files.table import StoredFile
from lakeflow_cdc.lake.iceberg.rewrites import rewrites_for

MB = 1 << 20
COPIED = [StoredFile(f"copied{at}", 5 * MB, {"k": (at * 100, at * 100 + 99)}, 100) for at in range(100)]
UPDATES = tuple(StoredFile(f"update{at}", 5 * MB, {"k": (at, 9990 + at)}, 100) for at in range(4))


def taken(pieces, latest):
    stored = [*COPIED, *UPDATES]
    rewrites = rewrites_for(pieces, stored, "k", latest)
    return [[file for file in stored if rewrite.takes(file, "k", latest.get(file.name))] for rewrite in rewrites]


def test_updates_that_span_all_keys_are_sorted_without_the_older_files():
    latest = {"copied7": 4} | {file.name: 5 + at for at, file in enumerate(UPDATES)}
    assert taken([Piece(UPDATES, "sort")], latest) == [list(UPDATES)]


def test_call_that_would_take_the_whole_table_for_a_small_piece_is_not_made():
    assert taken([Piece(UPDATES, "sort")], {}) == []


def test_pieces_far_apart_leave_the_files_between_them():
    pieces = [Piece(tuple(COPIED[2:4]), "sort"), Piece(tuple(COPIED[90:92]), "sort")]
    assert taken(pieces, {}) == [[*COPIED[2:4], *COPIED[90:92], *UPDATES]]
