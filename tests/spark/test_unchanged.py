"""The values that a feed leaves out are filled in, and pass through no Python task."""

import random
from datetime import date

import pytest

from lakeflow_cdc.apply.merge.unchanged_values import filled
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.schema.table import Column, KeyPart, TableSchema

VALUES = (Column("a'.`b", "string"), Column("d", "date"), Column("_cdc_text_d", "string"))
SCHEMA = TableSchema((Column("k.1", "int"), *VALUES), (KeyPart("k.1"),))
COLUMNS = "`k.1` int, `a'.``b` string, d date, _cdc_text_d string, _cdc_position string, _cdc_op string"
COLUMNS += ", _cdc_committed_at timestamp"
BOTH = ["a'.`b", "d"]


def fill(spark, landed, images):
    """An image is a key, its values, an operation, and the names of those that it lacks."""
    changes = []
    for number, (key, (large, day), op, lacks) in enumerate(images):
        sent = (None if BOTH[0] in lacks else large, *((None, None) if "d" in lacks else day))
        changes.append((key, *sent, f"{number:04}", op, None, lacks or None))
    rows = [(key, large, *day, "0000", "r", None) for key, (large, day) in landed.items()]
    changes = spark.createDataFrame(changes[::-1], f"{COLUMNS}, _cdc_unchanged array<string>")
    found = filled(changes, spark.createDataFrame(rows, COLUMNS), SCHEMA).orderBy("_cdc_position").collect()
    return [(row[0], (row[1], row[2:4]), row._cdc_op) for row in found]


def test_each_image_gets_what_its_row_held_through_any_changes_of_key(spark, monkeypatch):
    dice, images, given = random.Random(1), [], []

    def values():
        days = [(date(2020, 1, dice.randint(1, 28)), None), (None, f"+{dice.randint(10000, 20000)}"), (None, None)]
        return dice.choice([str(dice.random()), None]), dice.choice(days)

    landed = {key: values() for key in range(0, 20, 2)}
    held = dict(landed)
    for key in (dice.randrange(20) for _ in range(200)):
        if key not in held:
            held[key] = values()
            images.append((key, held[key], "c", []))
        elif dice.random() < 0.2:
            images.append((key, held.pop(key), "d", BOTH))
        else:
            images.append((key, old := held.pop(key), "b", dice.choice([BOTH, []])))
            key, lacks = dice.choice([key, *(set(range(21)) - set(held))]), dice.sample(BOTH, dice.randrange(3))
            held[key] = tuple(was if name in lacks else now for name, was, now in zip(BOTH, old, values(), strict=True))
            images.append((key, held[key], "u", lacks))
    kind = type(spark.range(0))
    real = kind.mapInArrow
    monkeypatch.setattr(kind, "mapInArrow", lambda rows, *more: given.append(rows.dtypes) or real(rows, *more))
    assert fill(spark, landed, images) == [image[:3] for image in images]
    assert [[kind for _, kind in types] for types in given] == [["string", "string", "int"]]  # position, op and key


def test_row_that_has_left_its_key_gives_nothing_to_the_next(spark):
    row = ("large", (None, None))
    with pytest.raises(TableError, match="left d out of a row"):
        fill(spark, {1: row}, [(1, row, "d", BOTH), (1, row, "b", BOTH), (1, row, "u", ["d"])])
