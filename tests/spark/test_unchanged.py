"""The values that a log leaves out are filled in, with Spark and on the fast path."""

import random
from dataclasses import replace
from datetime import date

import pyarrow as pa
import pytest

from lakeflow_cdc.apply.merge import unchanged_values
from lakeflow_cdc.apply.merge.arrow import FastMerge, merge_in_parts
from lakeflow_cdc.apply.merge.fast_filling import PIECE_BYTES, Filler
from lakeflow_cdc.apply.merge.unchanged_values import filled_forward, omitted_in, require_filled
from lakeflow_cdc.apply.steps import MessageRefs
from lakeflow_cdc.compute.spark_frames import frame_of
from lakeflow_cdc.lake.files import split
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.schema.layout import Layout, Partition
from lakeflow_cdc.model.schema.table import Column, KeyPart, TableSchema
from tests.support import left_out
from tests.support.changes import NAME, at
from tests.support.left_out import LANDED, LARGE, Table, as_changes, by_key, image
from tests.support.places import open_place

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
        changes.append((key, *sent, at(1).of_change(number), op, None, lacks or None))
    rows = [(key, large, *day, None, "r", None) for key, (large, day) in landed.items()]
    changes = spark.createDataFrame(changes[::-1], f"{COLUMNS}, _cdc_unchanged array<string>")
    omitted = omitted_in(changes, SCHEMA, of_old_images=True)
    filled = filled_forward(
        changes, spark.createDataFrame(rows, COLUMNS), SCHEMA, omitted, len(images)
    ).localCheckpoint()
    require_filled(filled)
    found = filled.orderBy("_cdc_position").collect()
    return [(row["k.1"], (row[BOTH[0]], (row.d, row._cdc_text_d)), row._cdc_op) for row in found]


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


def landed_in(place, rows, layout):
    place.create(layout, left_out.SCHEMA)
    direct = place.table.direct_writes()
    direct.append(direct.write([pa.Table.from_pylist(rows, LANDED)], ["k.1"]), "note")


def merge_in_one_task(place, images):
    direct = place.table.direct_merge(left_out.SCHEMA, {})
    filler = Filler(left_out.SCHEMA, direct.edit.stored)
    sizes = []
    pieces = (sizes.append(piece.nbytes) or piece for piece in filler.whole(filler.latest(as_changes(images))))
    direct.commit(direct.edit.in_pieces(pieces))
    return sizes


@pytest.mark.parametrize("sink", [pytest.param("delta", marks=pytest.mark.slow), "iceberg"])
def test_fast_path_fills_a_partitioned_table_in_one_task_and_in_several(spark, sink, tmp_path, monkeypatch):
    place, table = open_place(spark, sink, tmp_path), Table(random.Random(2), range(60))
    landed_in(place, table.landed(), Layout(partition_by=(Partition("v"),)))
    merge_in_one_task(place, [image for _ in range(60) for image in table.write()])
    images, direct = (
        [image for _ in range(90) for image in table.write()],
        place.table.direct_merge(left_out.SCHEMA, {}),
    )
    monkeypatch.setattr(split, "TASK_CHANGE_BYTES", 2)
    monkeypatch.setattr(unchanged_values, "IMAGES_PER_TASK", 50)
    merge = FastMerge(NAME, "main", MessageRefs((0,), 3, row_count=len(images)), None, ("k.1",), direct)
    merge = replace(merge, filler=Filler(left_out.SCHEMA, direct.edit.stored))
    assert merge.tasks == 4
    direct.commit(merge_in_parts(merge, frame_of(place.spark, as_changes(images))))
    rows = place.table.read().toArrow().to_pylist()
    assert (by_key(rows), len(rows)) == (table.rows, len(table.rows))


@pytest.mark.slow
def test_values_of_the_lake_pass_through_in_pieces(spark, tmp_path):
    place, row = open_place(spark, "iceberg", tmp_path), {"v": 0, LARGE[1]: "c"}
    rows = [image(key, row | {LARGE[0]: f"{key:03}" * 350_000}, "r", at(0).sortable) for key in range(150)]
    landed_in(place, rows, Layout())
    images = [
        image(key, row, op, at(1).of_change(2 * key + (op == "u")), LARGE) for key in range(150) for op in ("b", "u")
    ]
    sizes = merge_in_one_task(place, images)
    assert sum(sizes) > 150 * 1_050_000
    assert max(sizes) < 5 * PIECE_BYTES
    assert by_key(place.read_without_spark().to_pylist()) == by_key(rows)
