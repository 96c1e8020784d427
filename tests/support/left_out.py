"""A seeded model of a table whose log leaves values out. A row is `v` and the large values `a'.`b` and `c`."""

import pyarrow as pa

from lakeflow_cdc.model.log.segment import UNCHANGED, UNCHANGED_FIELD
from lakeflow_cdc.model.schema.table import Column, KeyPart, TableSchema, arrow_schema
from tests.support.changes import at

LARGE = ["a'.`b", "c"]
VALUES = ["v", *LARGE]
SCHEMA = TableSchema(
    (Column("k.1", "int"), Column("v", "int"), *(Column(name, "string") for name in LARGE)), (KeyPart("k.1"),)
)
LANDED = arrow_schema(SCHEMA.landed_columns)


class Table:
    """Each write is a transaction of its own."""

    def __init__(self, dice, keys):
        self._dice, self._keys, self.offset = dice, keys, 1
        self.rows = {key: self._row() for key in keys if dice.random() < 0.6}

    def _row(self):
        return {"v": self._dice.randrange(3)} | {name: str(self._dice.random()) for name in LARGE}

    def landed(self):
        return [image(key, row, "r", at(self.offset).sortable) for key, row in self.rows.items()]

    def write(self):
        """Make one random change, and return its images."""
        dice, key, first, second = self._dice, self._dice.choice(self._keys), *map(at(self.offset).of_change, (1, 2))
        self.offset += 1
        if key not in self.rows:
            self.rows[key] = self._row()
            return [image(key, self.rows[key], "c", first)]
        old = self.rows.pop(key)
        if dice.random() < 0.15:
            return [image(key, old, "d", first, VALUES)]
        new_key = dice.choice([key, dice.choice([free for free in self._keys if free not in self.rows])])
        lacks = dice.sample(LARGE, dice.choice([0, 1, 2, 2]))
        self.rows[new_key] = self._row() | {name: old[name] for name in lacks}
        return [image(key, old, "b", first, VALUES), image(new_key, self.rows[new_key], "u", second, lacks)]


def image(key, row, op, position, lacks=()):
    given = {name: value for name, value in row.items() if name not in lacks}
    return {"k.1": key, **given, "_cdc_op": op, "_cdc_position": position, UNCHANGED: list(lacks) or None}


def as_changes(images):
    return pa.Table.from_pylist(images, LANDED.append(UNCHANGED_FIELD))


def by_key(rows):
    return {row["k.1"]: {name: row[name] for name in VALUES} for row in rows}
