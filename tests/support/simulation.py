"""Dice choose a source's transactions and DDL, which job runs next, and where it fails or dies.

The source's rows are noted after each transaction, and every version of every target is judged by those.
"""

import random
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import count

from lakeflow_cdc.telemetry.failpoints import armed
from tests.support.kills import is_killed

_KEYS = {
    "numbered": "id INT PRIMARY KEY",
    "collated": "id VARCHAR(4) PRIMARY KEY",  # whose chunks only the server can tell apart
    "keyless": "id INT",
    "past": "id INT PRIMARY KEY",
    "shard1": "id INT PRIMARY KEY",
    "shard2": "id INT PRIMARY KEY",
}
_MIRRORS = ("numbered", "collated", "keyless")
_MOST_ID = 12


@dataclass(frozen=True)
class Moment:
    position: str
    tables: dict  # the rows of each, as dicts


def multiset(rows, names=None):
    """A NULL is left out, since a shared target has NULL in the columns that a table lacks."""
    wanted = (lambda name: name in names) if names else (lambda name: not name.startswith("_cdc"))
    return Counter(frozenset(pair for pair in row.items() if wanted(pair[0]) and pair[1] is not None) for row in rows)


def first_stray(versions, states):
    """The index of the first version that is no state of the source, or an earlier one than a version before it."""
    reached = 0
    for index, version in enumerate(versions):
        if version not in states[reached:]:
            return index
        reached = states.index(version, reached)
    return None


class Simulation:
    def __init__(self, rig, seed, connection):
        self.rig, self.dice, self.cursor = rig, random.Random(seed), connection.cursor()
        self.mode = self.dice.choice(["soft_delete", "history", "append"])
        self.numbers, self.added = count(100), {table: [] for table in _KEYS}
        self.moments, self.live_from, self.story = [], {}, []
        rig.rules = [{"match": "*.past", "mode": self.mode}, {"match": "*.shard*", "target": f"{rig.db.name}.shards"}]
        rig.lake.is_plain = self.dice.random() < 0.7
        rig.spark.batch_offsets = partial(random.Random(seed).choice, [7, 50, 1000, 1000])
        self.control = rig.control
        for table, key in _KEYS.items():
            rig.db.fill(table, 8, f"{key}, v INT", "n, n")
        self.record_moment()

    def play(self, rounds):
        """Apply comes last in each, and so has a backlog of several heartbeats, in which it can go wrong."""
        moves = {self.write: 6, self.capture: 5, self.alter: 1.5, self.snapshot: 0.5, self.copy_again: 0.7}
        moves[self.pause] = 0.7
        self.snapshot()
        for _ in range(rounds):
            for move in self.dice.choices(list(moves), list(moves.values()), k=self.dice.randint(4, 12)):
                move()
            while self.apply() and self.dice.random() < 0.7:
                pass
            if any(state.awaits_snapshot or not state.applied for state in self.control.route_states().values()):
                self.snapshot()

    def finish(self):
        self.rig.spark.batch_offsets = None
        self.resume()
        self.rig.pipeline().run(once=True)
        self.record_live()

    def sql(self, *statements):
        for statement in statements:
            self.cursor.execute(statement)
        self.story.append("; ".join(statements))
        self.record_moment()

    def record_moment(self):
        tables = {}
        for table in _KEYS:
            self.cursor.execute(f"SELECT * FROM {table}")
            names = [name for name, *_ in self.cursor.description]
            tables[table] = [dict(zip(names, row, strict=True)) for row in self.cursor.fetchall()]
        self.moments.append(Moment(self.rig.db.position().sortable, tables))

    def record_live(self):
        for route, state in self.control.route_states().items():
            if state.current.name == "live":
                self.live_from.setdefault(route.table.name.table, self.rig.lake.table(route.target).version())

    def write(self, *tables):
        tables = [*tables, *self.dice.choices(list(_KEYS), k=self.dice.randint(3, 10))]
        self.sql("BEGIN", *map(self.change, tables), "COMMIT")

    def change(self, table):
        key, other = (f"'{self.dice.randint(1, _MOST_ID)}'" for _ in range(2))
        value = next(self.numbers)
        values = ", ".join(f"{name} = {value}" for name in ["v", *self.added[table]])
        return self.dice.choice(
            [
                f"REPLACE INTO {table} SET id = {key}, {values}",
                f"INSERT IGNORE INTO {table} (id, v) VALUES ({key}, {value}), ({key}, {value}), ({other}, {value})",
                f"UPDATE {table} SET {values} WHERE id IN ({key}, {other})",
                f"UPDATE {table} SET v = {value}",
                f"UPDATE IGNORE {table} SET id = {other}, v = {value} WHERE id = {key}",
                f"DELETE FROM {table} WHERE id = {key} LIMIT 1",
            ]
        )

    def alter(self):
        table, new = self.dice.choice(list(_KEYS)), f"c{next(self.numbers)}"
        added = self.added[table]
        old = self.dice.choice(added) if added else None
        choices = [
            (f"ALTER TABLE {table} ADD {new} INT {self.dice.choice(['', 'FIRST', 'DEFAULT 7'])}", [*added, new]),
            (f"ALTER TABLE {table} MODIFY v BIGINT", added),
            (f"TRUNCATE {table}", added),
        ]
        if old:
            others = [name for name in added if name != old]
            choices += [
                (f"ALTER TABLE {table} DROP {old}", others),
                (f"ALTER TABLE {table} CHANGE {old} {new} BIGINT", [*others, new]),
                (f"ALTER TABLE {table} MODIFY {old} VARCHAR(8)", added),  # which takes a new copy
            ]
        statement, self.added[table] = self.dice.choice([choices[0], *choices])
        self.sql(statement)

    def copy_again(self):
        if routes := sorted(self.control.route_states()):
            name = str(self.dice.choice(routes).table)
            self.story.append(f"resnapshot {name}")
            self.rig.pipeline().resnapshot(name)
        self.snapshot()

    def pause(self):
        """Or ends the last pause."""
        if not self.resume() and (routes := sorted(self.control.route_states())):
            name = str(self.dice.choice(routes).table)
            self.story.append(f"pause {name}")
            self.rig.pipeline().pause(name)

    def resume(self):
        """Whether a table was paused."""
        if paused := [str(route.table) for route, state in self.control.route_states().items() if state.is_paused]:
            self.story.append(f"resume {', '.join(paused)}")
            self.rig.pipeline().resume(*paused)
        return bool(paused)

    def snapshot(self):
        def race(table, **_):
            if (roll := self.dice.random()) < 0.03:
                self.alter()
            elif roll < 0.6:
                self.write(*[table.table.name.table] * 3)

        pipeline = self.rig.pipeline(snapshot={"chunk_rows": 3, "parallelism": 2})
        with armed("snapshot.read", race), armed("snapshot.commit", race):
            self.run("snapshot", pipeline.snapshot, 0.01)

    def capture(self):
        self.run("capture", partial(self.rig.pipeline().capture, once=True), 0.01)

    def apply(self):
        pipeline = self.rig.pipeline(apply={"max_batch_bytes": self.dice.choice([1, 1 << 20])})
        return self.run("apply", partial(pipeline.apply, once=True), 0.003)

    def run(self, name, job, risk):
        """Whether it died. Most deaths come between a commit and its record, and `risk` is that at any other point.

        Now and then a commit gives an error, having landed or not.
        """
        dice = random.Random(self.dice.random())  # of its own, since the job's threads roll them in any order

        def is_fatal(point, **facts):
            if dice.random() >= {"apply.record": 0.2, "lake.committed": 0.02}.get(point, risk):
                return False
            self.story.append(f"killed at {point} of {facts.get('table', 'all')}")
            return True

        def fail(table, operation):
            if dice.random() < 0.04:
                self.story.append(f"an error around the {operation} of {table}")
                raise dice.choice([RuntimeError, MemoryError])  # after the second, apply may take a smaller step

        self.story.append(name)
        with armed("lake.commit", fail), armed("lake.committed", fail):
            has_died = is_killed(job, is_fatal)
        self.record_live()
        return has_died

    def faults(self):
        statuses = self.rig.pipeline().status().tables
        found = [f"{status} is {status.state}: {status.reason}" for status in statuses if status.state != "live"]
        found += [difference for table in _MIRRORS for difference in self.rig.differences(table)]
        for table in self.live_from:
            if multiset(self.landed(table)) != multiset(self.moments[-1].tables[table]):
                found.append(f"{table} differs from its source at the end")
            versions = range(self.live_from[table], self.target(table).version() + 1)
            states = [self.compared(table, moment.tables[table]) for moment in self.moments]
            if (
                stray := first_stray([self.compared(table, self.landed(table, n)) for n in versions], states)
            ) is not None:
                found.append(f"Version {versions[stray]} of {table} goes back, or shows part of a transaction")
        return found + list(self.faults_of_cuts())

    def faults_of_cuts(self):
        for cut in self.rig.cuts():
            moment = next(moment for moment in reversed(self.moments) if moment.position <= cut["position"])
            for table in (table for table in _KEYS if self.target(table).sql_name == cut["target"]):
                if self.compared(table, self.landed(table, cut["version"])) != self.compared(
                    table, moment.tables[table]
                ):
                    yield f"Version {cut['version']} of {table} is not as its cut says, at {cut['position']}"

    def target(self, table):
        return self.rig.target("shards" if table.startswith("shard") else table)

    def compared(self, table, rows):
        """A target that is shared, or has a past, takes several commits to follow DDL in its other columns."""
        return multiset(rows, None if table in _MIRRORS else ("id", "v"))

    def landed(self, table, version=-1):
        """The rows that the source has, according to that version."""
        rows = self.target(table).history[version].arrow.to_pylist()
        if table.startswith("shard"):
            return [row for row in rows if row["_cdc_source"].endswith(table)]
        if table == "past" and self.mode == "append":
            last = {row["id"]: row for row in sorted(rows, key=lambda row: row["_cdc_position"])}
            return [row for row in last.values() if row["_cdc_op"] != "d"]
        return [row for row in rows if not row.get("_cdc_deleted") and not row.get("_cdc_valid_to")]
