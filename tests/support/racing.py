"""A source that writes to MySQL at a named point in the reading of a chunk."""

from contextlib import contextmanager
from dataclasses import dataclass, field

from lakeflow_cdc.sources.protocol import RereadableSource, TableSession
from tests.support.database import Database

POINTS = ("before_low", "after_low", "before_select", "before_high", "after_high")


@RereadableSource.register
@dataclass
class RacingSource:
    """It sits between the product and its real source, also inside a Spark task."""

    db: Database
    # By point, SQL or a function. It runs for each chunk that is read through this source.
    actions: dict = field(default_factory=dict)

    def __getattr__(self, name):
        if name.startswith("__") or "db" not in self.__dict__:
            raise AttributeError(name)
        return getattr(self.db.source, name)

    def with_topic(self, _topic):
        return self

    def for_epoch(self, _epoch):
        return self

    def reach(self, point):
        if action := self.actions.get(point):
            action() if callable(action) else self.db.sql(action)

    @contextmanager
    def connect(self):
        with self.db.source.connect() as session:
            yield _Session(session, self)


@TableSession.register
class _Session:
    def __init__(self, session, source):
        self._session, self._source = session, source
        self._watermarks = iter(["low", "high"])

    def __getattr__(self, name):
        return getattr(self._session, name)

    def position(self):
        watermark = next(self._watermarks, None)
        self._source.reach(f"before_{watermark}")
        position = self._session.position()
        self._source.reach(f"after_{watermark}")
        return position

    def low_watermark(self, _captured_to=None):
        return self.position()

    def wait_until_visible(self):
        visible = self._session.wait_until_visible()
        self._source.reach("before_select")
        return visible


# By kind of key: the column, the SQL for the n-th key, and the cuts around a chunk that holds keys 10 to 19.
KEYS = {
    "integer": ("INT", "{n}", (("10",), ("20",))),
    # Upper and lower case alternate, so the order of the bytes is not the server's.
    "collated": (
        "VARCHAR(8) COLLATE utf8mb4_general_ci",
        "CONCAT(CHAR(IF({n} MOD 2, 65, 97) + {n} DIV 2 USING ascii), {n} MOD 2)",
        (("f0",), ("k0",)),
    ),
}


def create(db, table, kind):
    """Keys 1 to 30, with every fifth missing from 3 on."""
    column, key, _ = KEYS[kind]
    db.fill(table, 30, f"k {column} PRIMARY KEY, v INT", f"{key.format(n='n')}, n")
    db.sql(f"DELETE FROM {table} WHERE v MOD 5 = 3")


def writes(table, kind):
    """Each touches the chunk, and a key outside it."""

    def key(n):
        return KEYS[kind][1].format(n=n)

    return {
        "insert": f"INSERT INTO {table} VALUES ({key(13)}, -1), ({key(3)}, -1), ({key(23)}, -1)",
        "update": f"UPDATE {table} SET v = -v WHERE v IN (9, 10, 19, 20)",
        "delete": f"DELETE FROM {table} WHERE v IN (6, 11, 16, 21)",
        # Within the chunk, into it and out of it; and, for text, in case alone.
        "key_change": f"UPDATE {table} SET k = {key(18)} WHERE v = 12; UPDATE {table} SET k = {key(12)} WHERE v = 25; "
        f"UPDATE {table} SET k = {key(8)} WHERE v = 15; UPDATE {table} SET k = UPPER(k) WHERE v = 14",
    }
