"""The statements by which Spark compacts a Delta table."""

from dataclasses import replace

from lakeflow_cdc.lake.compaction.plan import DELETED_SHARE, Piece
from lakeflow_cdc.lake.delta.rewrite_plan import SPENT_SHARE, Pack, Purge, Replace, Sort, statements
from lakeflow_cdc.lake.files.table import StoredFile
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.schema.table import TableSchema
from tests.support.places import open_place

MB = 1 << 20


def copied(count, deleted=0):
    return [StoredFile(f"c{n}", 16 * MB, {"k": (n * 1000, n * 1000 + 999)}, 100_000, deleted) for n in range(count)]


def spanning(count, last, deleted=0):
    return [StoredFile(f"s{n}", 16 * MB, {"k": (n, last - n)}, 100_000, deleted) for n in range(count)]


def worn(file):
    return replace(file, deleted=20_000)


def test_worn_file_is_replaced_by_its_range_however_large_the_table():
    files = copied(1000, deleted=5) + spanning(20, 999_999)
    files[7] = worn(files[7])
    assert statements([Piece((files[7],), "purge")], files, True) == [Replace({"k": (7000, 7999)}, 1)]


def test_later_key_column_narrows_the_range():
    files = [replace(file, bounds={"a": (1, 1), **file.bounds}) for file in copied(100)]
    assert statements([Piece((worn(files[2]),), "purge")], files, True) == [
        Replace({"a": (1, 1), "k": (2000, 2999)}, 1)
    ]


def test_worn_files_that_span_the_table_wait_until_they_are_spent():
    for deleted, wanted in ((20_000, []), (60_000, [Pack(1, SPENT_SHARE)])):
        wide = spanning(2, 99_999, deleted)
        assert statements([Piece((wide[0],), "purge")], copied(100) + wide, True) == wanted


def test_table_that_may_not_be_replaced_is_purged_whole_only_if_much_of_it_is_worn():
    for count, wanted in ((2, Pack(1, DELETED_SHARE)), (30, Purge())):
        files = [*map(worn, copied(count)), *copied(100, deleted=5)[count:]]
        assert statements([Piece((files[0],), "purge")], files, False) == [wanted]


def test_sort_waits_until_it_is_paid_for():
    for count, by_range, whole in ((4, [], []), (40, [Replace({"k": (0, 99_999)}, 70)], [Sort(70)])):
        wide = spanning(count, 99_999)
        pieces = [Piece(tuple(wide[first : first + 4]), "sort") for first in range(0, count, 4)]
        assert [statements(pieces, copied(100) + wide, may) for may in (True, False)] == [by_range, whole]


def test_disorder_in_one_range_is_sorted_there_with_its_worn_files():
    files = [worn(copied(1)[0]), *copied(100)[1:], *spanning(4, 1999)]
    pieces = [Piece(tuple(files[-4:]), "sort"), Piece((files[0],), "purge")]
    assert statements(pieces, files, True) == [Replace({"k": (0, 1999)}, 3)]


def test_compaction_takes_no_file_larger_than_its_own():
    small = [StoredFile(f"f{n}", 1000 + n, {}, 10) for n in range(8)]
    assert statements([Piece(tuple(small), "fold")], copied(9) + small, True) == [Pack(1008, SPENT_SHARE)]


def test_files_are_listed_by_partition_with_no_spark_and_no_schema(tmp_path):
    place = open_place(None, "delta", tmp_path)
    for op in ("it's", "u", "u"):
        place.table.put(place.rows((1, 1, op)), "_cdc_op", replace=False)
    files = place.table.data_files(TableSchema((), ()), Layout())
    assert {partition: [file.rows for file in found] for partition, found in files.items()} == {
        r"`_cdc_op` = CAST('it\u0027s' AS string)": [1],
        "`_cdc_op` = CAST('u' AS string)": [1, 1],
    }
