import pytest

from lakeflow_cdc.config.schema import RuleConfig
from lakeflow_cdc.lake.compaction import SMALL_BYTES, TARGET_BYTES, FileSpan, needs_sorting
from lakeflow_cdc.model.layout import Layout, Partition
from lakeflow_cdc.rules.matching import layout_of, matches
from tests.support.changes import TABLE


@pytest.mark.parametrize(
    ("match", "matched"),
    [
        ("shop.t", True),
        ("main:shop.*", True),
        ("other:shop.*", False),
        ("main*", False),
        (r"re:shop\.[st]", True),
        ("re:shop", False),
        (r"re:main:.*", True),
    ],
)
def test_match(match, matched):
    assert matches(RuleConfig(match=match), TABLE) == matched


def test_later_rules_override_key_by_key():
    rules = [
        RuleConfig(match="*", table_properties={"a": 1, "b": 1}, partition_by="k", cluster_by=["k"]),
        RuleConfig(match="shop.t", table_properties={"b": 2}, cluster_by=[]),
        RuleConfig(match="shop.other", partition_by=["v"]),
    ]
    assert layout_of(rules, TABLE) == Layout({"a": "1", "b": "2"}, (Partition("k"),), ())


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
