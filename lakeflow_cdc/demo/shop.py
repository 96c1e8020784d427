"""The demo's shop, and the customers who keep it busy."""

import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from threading import Event

from lakeflow_cdc.local.mysql import LocalMySql, local_mysql
from lakeflow_cdc.local.postgres import LOGICAL, LocalPostgres, local_postgres

QUESTION = """\
SELECT c.country, COUNT(DISTINCT o.id) AS orders, SUM(l.quantity * l.price) AS revenue
FROM shop.orders o
JOIN shop.customers c ON c.id = o.customer_id
JOIN shop.order_lines l ON l.order_id = o.id
WHERE o.status <> 'new'
GROUP BY c.country
ORDER BY c.country"""

_CUSTOMERS, _ORDERS = 20_000, 200_000

Server = LocalMySql | LocalPostgres


@dataclass(frozen=True)
class Database:
    """A kind of database that the shop can run on."""

    name: str
    start: Callable[[Path], AbstractContextManager[Server]]  # takes the demo's folder
    script: str  # creates and fills the tables
    last_id: str  # the SQL for the id of the row that was inserted last


DATABASES = {
    "mysql": Database("MySQL", lambda work: local_mysql(work / "mysql"), "mysql.sql", "LAST_INSERT_ID()"),
    "postgres": Database(
        "PostgreSQL",
        lambda _: local_postgres(settings=(*LOGICAL, "--max_slot_wal_keep_size=1GB")),
        "postgres.sql",
        "lastval()",
    ),
}


def create(database: Database, server: Server) -> None:
    server.sql(files("lakeflow_cdc.demo").joinpath(database.script).read_text())


def trade(database: Database, server: Server, stop: Event) -> int:
    """Place, ship and cancel orders until `stop` is set, and return the number of transactions."""
    rng, transactions = random.Random(), 0
    with server.connect("shop") as connection, connection.cursor() as cursor:
        while not stop.wait(0.02):
            customer, shipped, cancelled = rng.randint(1, _CUSTOMERS), rng.randint(1, _ORDERS), rng.randint(1, _ORDERS)
            cursor.execute("BEGIN")
            cursor.execute("INSERT INTO orders VALUES (DEFAULT, %s, 'paid', NOW(), '{}')", (customer,))
            cursor.execute(f"INSERT INTO order_lines VALUES ({database.last_id}, 1, %s, 19.90)", (rng.randint(1, 4),))
            cursor.execute("UPDATE orders SET status = 'shipped' WHERE id = %s", (shipped,))
            if transactions % 5 == 0:
                cursor.execute("DELETE FROM order_lines WHERE order_id = %s", (cancelled,))
                cursor.execute("DELETE FROM orders WHERE id = %s", (cancelled,))
                cursor.execute("UPDATE customers SET country = 'JP' WHERE id = %s", (customer,))
            cursor.execute("COMMIT")
            transactions += 1
    return transactions
