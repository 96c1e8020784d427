import pytest

from lakeflow_cdc import LakeflowError
from lakeflow_cdc.lake.sql.query import SqlQuery
from lakeflow_cdc.model.names import TableName

LANDED = {TableName("shop", "orders"): "delta.`/o`", TableName("shop", "a.b"): "delta.`/ab`"}
LANDED[TableName("", "_cdc_status")] = "delta.`/s`"


def resolve(query, landed):
    return SqlQuery.parse(query, landed).resolved(landed.get)


@pytest.mark.parametrize(
    ("query", "resolved"),
    [
        (
            "select 'shop.orders', orders.id from Shop.Orders",
            "select 'shop.orders', orders.id from delta.`/o` AS `Orders`",
        ),
        ("SELECT shop.orders.id FROM shop.orders;", "SELECT orders.id FROM delta.`/o` AS `orders`;"),
        ("SELECT 'é🧪' FROM `shop`.`a.b` x JOIN shop . orders o", "SELECT 'é🧪' FROM delta.`/ab` x JOIN delta.`/o` o"),
        (
            "WITH c AS (SELECT 1 FROM shop.orders o) SELECT * FROM c",
            "WITH c AS (SELECT 1 FROM delta.`/o` o) SELECT * FROM c",
        ),
        ("SELECT * FROM shop.orders VERSION AS OF 1", "SELECT * FROM delta.`/o` VERSION AS OF 1"),
        ("SELECT * FROM _cdc_status", "SELECT * FROM delta.`/s` AS `_cdc_status`"),
        ("DESCRIBE shop.orders", "DESCRIBE delta.`/o`"),
        ("DESCRIBE HISTORY shop.orders", "DESCRIBE HISTORY delta.`/o`"),
    ],
)
def test_only_the_names_change(query, resolved):
    assert resolve(query, LANDED) == resolved


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("DELETE FROM shop.orders", "is one SELECT"),
        ("WITH c AS (SELECT 1) INSERT INTO shop.orders SELECT * FROM c", "is one SELECT"),
        ("SELECT 1; DROP TABLE shop.orders", "is one SELECT"),
        ("SELECT * FROM shop.order", "No table shop.order has landed. These have: shop.a.b, shop.orders"),
        ("SELECT FROM FROM (", "Cannot read the query"),
    ],
)
def test_refusals(query, message):
    with pytest.raises(LakeflowError, match=message):
        resolve(query, LANDED)
