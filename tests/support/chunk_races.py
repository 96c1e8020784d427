"""A pipeline whose source is written to at each point around the watermarks."""

from contextlib import contextmanager
from dataclasses import dataclass

from pyspark import TaskContext

from lakeflow_cdc.runtime.run_once import run_once
from tests.support import racing
from tests.support.racing import KEYS, POINTS, RacingSource

WRITES = ["insert", "update", "delete", "key_change"]


@dataclass
class RaceInOneChunk(RacingSource):
    """Each table is named for a kind of key and a point. All four writes happen at that point of its second chunk.

    A session does not know its chunk at first, so one reader takes them in order and a table in MySQL counts them.
    """

    order: tuple = ()

    @contextmanager
    def connect(self):
        actions = {}
        if TaskContext.get():
            [(number,)] = self.db.sql("UPDATE turns SET n = n + 1; SELECT n - 1 FROM turns")
            table = self.order[number // 3]
            kind, _, point = table.partition("_")
            actions = (
                {point: "; ".join(racing.writes(table, kind)[write] for write in WRITES)} if number % 3 == 1 else {}
            )
        with RacingSource(self.db, actions).connect() as session:
            yield session


def race_at_every_point(rig, backfill):
    db, tables = rig.db, sorted(f"{kind}_{point}" for kind in KEYS for point in POINTS)
    for table in tables:
        racing.create(db, table, table.partition("_")[0])
    db.sql(f"ANALYZE TABLE {', '.join(tables)}; CREATE TABLE turns AS SELECT 0 AS n")
    settings = {
        "sources": {"main": db.settings | {"exclude": "*.turns"}},
        "snapshot": {"chunk_rows": 10, "parallelism": 1, "backfill": backfill},
    }
    run_once(rig.jobs(RaceInOneChunk(db, order=tuple(tables)), **settings))

    assert db.sql("SELECT n FROM turns") == [(3 * len(tables),)]
    assert rig.differences(*tables) == []
    for table in tables:
        assert db.sql(f"SELECT COUNT(*) FROM {table} WHERE v = -1") == [(3,)]
        raced = rig.copy(table).chunks[1]
        assert (raced.low < raced.high) == table.endswith(("after_low", "before_select", "before_high"))
        assert raced.replay_after == (raced.high if backfill else raced.low)
