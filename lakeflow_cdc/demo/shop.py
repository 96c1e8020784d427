"""The demo's shop, and the customers who keep it busy."""

import random
from importlib.resources import files
from threading import Event

from lakeflow_cdc.local.mysql import LocalMySql

QUESTION = """\
SELECT c.country, COUNT(DISTINCT o.id) AS orders, SUM(l.quantity * l.price) AS revenue
FROM shop.orders o
JOIN shop.customers c ON c.id = o.customer_id
JOIN shop.order_lines l ON l.order_id = o.id
WHERE o.status <> 'new'
GROUP BY c.country
ORDER BY c.country"""

_CUSTOMERS, _ORDERS = 20_000, 200_000


def create(server: LocalMySql) -> None:
    server.sql(files("lakeflow_cdc.demo").joinpath("shop.sql").read_text())


def trade(server: LocalMySql, stop: Event) -> int:
    """Place, ship and cancel orders until `stop` is set, and return the number of transactions."""
    rng, transactions = random.Random(), 0
    with server.connect("shop") as connection, connection.cursor() as cursor:
        while not stop.wait(0.02):
            customer, shipped, cancelled = rng.randint(1, _CUSTOMERS), rng.randint(1, _ORDERS), rng.randint(1, _ORDERS)
            connection.begin()
            cursor.execute("INSERT INTO orders VALUES (NULL, %s, 'paid', NOW(), '{}')", (customer,))
            cursor.execute("INSERT INTO order_lines VALUES (LAST_INSERT_ID(), 1, %s, 19.90)", (rng.randint(1, 4),))
            cursor.execute("UPDATE orders SET status = 'shipped' WHERE id = %s", (shipped,))
            if transactions % 5 == 0:
                cursor.execute("DELETE FROM order_lines WHERE order_id = %s", (cancelled,))
                cursor.execute("DELETE FROM orders WHERE id = %s", (cancelled,))
                cursor.execute("UPDATE customers SET country = 'JP' WHERE id = %s", (customer,))
            connection.commit()
            transactions += 1
    return transactions
