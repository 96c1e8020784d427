import pytest

from lakeflow_cdc.lake.compaction import SMALL_BYTES, TARGET_BYTES, FileSpan, needs_sorting
from lakeflow_cdc.model.layout import Partition


def test_partition_forms():
    assert [Partition.parse(text) for text in ("Day(at)", "bucket(16, a b)", "price (€)")] == [
        Partition("at", "days"),
        Partition("a b", "bucket", 16),
        Partition("price (€)"),
    ]


def in_order(count, size=TARGET_BYTES, partition=""):
    return [FileSpan(partition, size, 100 * index, 100 * index + 99) for index in range(count)]


def all_over(count, size):
    return [FileSpan("", size, 0, 10**6)] * count


@pytest.mark.parametrize(
    ("files", "sort"),
    [
        ([], False),
        (in_order(100), False),
        (in_order(100) + all_over(500, 1000), False),  # they pack into one
        (in_order(100) + all_over(5, TARGET_BYTES), False),  # not worth a hundred files
        (in_order(100) + all_over(15, TARGET_BYTES), True),
        (all_over(6, TARGET_BYTES), True),
        (in_order(100, SMALL_BYTES - 1), True),  # packing would mix them
        ([span for partition in "abcdef" for span in in_order(3, partition=partition)], False),
        ([FileSpan("", TARGET_BYTES, "done", "done")] * 9, False),
    ],
)
def test_table_is_sorted_whole_only_when_its_files_overlap(files, sort):
    assert needs_sorting(files) == sort
