from lakeflow_cdc.model.schema.layout import Partition


def test_partition_forms():
    assert [Partition.parse(text) for text in ("Day(at)", "bucket(16, a b)", "price (€)")] == [
        Partition("at", "days"),
        Partition("a b", "bucket", 16),
        Partition("price (€)"),
    ]
