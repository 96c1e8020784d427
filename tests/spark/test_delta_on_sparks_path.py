"""Deletion vectors and compaction of Delta tables that Spark writes."""

import json
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as F

from lakeflow_cdc.lake.compaction.plan import THOROUGH, Piece, plan
from lakeflow_cdc.lake.delta import rewrite
from lakeflow_cdc.lake.formats import format_of
from lakeflow_cdc.lake.sql import table as sql_table
from lakeflow_cdc.model.schema.layout import Layout, Partition
from lakeflow_cdc.model.schema.table import Column, KeyPart, TableSchema
from tests.support.changes import SCHEMA
from tests.support.crashes import at
from tests.support.places import PLAIN
from tests.support.sinks import FORMATS

KEY, FEATURE = "delta.enableDeletionVectors", "delta.feature.deletionVectors"
IN_CATALOG = pytest.param("delta in a catalog", marks=pytest.mark.slow)
on_delta = pytest.mark.parametrize("place", ["delta"], indirect=True)
ROWS = 4000


def numbered(place, where="TRUE", v="INT(id)", op="r", more=(), files=4):
    cdc_columns = "'p' _cdc_position", f"'{op}' _cdc_op", "TIMESTAMP(NULL) _cdc_committed_at"
    return (
        place.spark.range(ROWS, numPartitions=files).where(where).selectExpr("INT(id) k", f"{v} v", *more, *cdc_columns)
    )


def update(place, where, more=()):
    place.table.merge(numbered(place, where, "-1", "u", more, files=1), place.schema, {})


def pieces_of(place, reason, layout=PLAIN):
    """Each reason alone, though files of this size would first be folded."""
    files = place.table.data_files(place.schema, layout)
    pieces = plan(files, ["k"], THOROUGH if reason == "fold" else replace(THOROUGH, min_files_to_fold=10**6))
    return [piece for piece in pieces if piece.reason == reason]


def stored(place, layout=PLAIN):
    return {file.name: file for files in place.table.data_files(place.schema, layout).values() for file in files}


def last_changes(place):
    """The `dataChange` of the last commit's actions."""
    log = Path(place.table.stored_files().location.removeprefix("file:").replace("%20", " ")) / "_delta_log"
    actions = (next(iter(json.loads(line).values())) for line in max(log.glob("*.json")).read_text().splitlines())
    return {action["dataChange"] for action in actions if "dataChange" in action}


def assert_updated(place, keys):
    found = sorted(map(tuple, place.table.read().select("k", "v").collect()))
    assert found == [(key, -1 if key in keys else key) for key in range(ROWS)]


@pytest.mark.parametrize("place", ["delta", IN_CATALOG], indirect=True)
def test_table_without_vectors_gains_them_only_when_asked(place, monkeypatch):
    with monkeypatch.context() as first_release:
        first_release.setattr(type(place.table), "first_properties", lambda *_: {})
        place.create()
    place.table.replace_with(place.frame((1, 1, "r")), SCHEMA, "second copy", PLAIN)
    place.schema = TableSchema((*SCHEMA.columns[:1], Column("v", "bigint")), SCHEMA.key)
    place.table.replace_with(place.frame((1, 1, "r"), (2, 2, "r")), place.schema, "third copy", PLAIN)
    assert FEATURE not in place.table.properties()
    assert "rewrites every file" in place.table.layout_warning(PLAIN).cause
    [name] = stored(place)

    place.table.set_properties({KEY: "true"})
    place.merge((1, 5, "u"))
    assert (stored(place)[name].deleted, place.table.layout_warning(PLAIN)) == (1, None)
    place.assert_holds((1, 5, "u"), (2, 2, "r"))


@pytest.mark.slow
@pytest.mark.parametrize("place", ["delta", "delta in a catalog"], indirect=True)
def test_target_that_is_made_from_a_staged_copy_has_vectors_and_a_view_has_none(place):
    place.table.replace_with(place.frame((1, 1, "r")), SCHEMA, "copy", PLAIN)
    assert (place.table.properties()[KEY], FEATURE in place.table.properties()) == ("true", True)
    place.table.drop()
    place.table.replace_with_query("SELECT 1 AS k", "view", {})
    assert FEATURE not in place.table.properties()


@pytest.mark.slow
@pytest.mark.parametrize("place", FORMATS, indirect=True)
def test_large_new_copy_lies_in_the_order_of_its_key(place):
    place.table.replace_with(numbered(place).repartition(3), SCHEMA, "copy", PLAIN, 4 * sql_table.TARGET_BYTES)
    ends = [end for _, *both in place.files() for end in both]
    assert (len(ends), ends) == (8, sorted(ends))


@pytest.mark.parametrize("place", ["delta", IN_CATALOG], indirect=True)
def test_worn_file_is_rewritten_with_its_range_alone_and_a_commit_meanwhile_is_kept(place):
    place.create()
    place.table.append(numbered(place), "note")
    update(place, "id BETWEEN 1100 AND 1299 OR id % 1000 = 0")
    before, version, [piece] = stored(place), place.table.version(), pieces_of(place, "purge")
    assert [file.bounds for file in piece.files] == [{"k": (1000, 1999)}]

    with at("lake.replace_range", lambda **_: update(place, "id = 1500")):
        place.table.rewrite([piece], SCHEMA, PLAIN)

    after = stored(place)
    assert before.keys() - after.keys() == piece.names
    [new] = (after[name] for name in after.keys() - before.keys())
    assert (new.bounds, new.rows, new.deleted) == ({"k": (1000, 1999)}, 1000, 0)
    assert_updated(place, {*range(1100, 1300), 0, 1000, 1500, 2000, 3000})
    assert [place.table.has_more_row_commits(version, place.table.version(), than) for than in (0, 1)] == [True, False]


@pytest.mark.slow
@on_delta
def test_range_lies_within_its_partition_also_under_column_mapping(place):
    layout, more = Layout(partition_by=(Partition("a b"),)), ["IF(id % 2 = 0, NULL, DATE '2020-01-01') `a b`"]
    place.create(layout, TableSchema((*SCHEMA.columns, Column("a b", "date")), (KeyPart("k"),)))
    place.table.append(numbered(place, more=more), "note")
    update(place, "id < 400 AND id % 2 = 0", more)
    before, [piece] = stored(place, layout), pieces_of(place, "purge", layout)
    assert piece.partition == "`a b` IS NULL"
    place.table.rewrite([piece], place.schema, layout)
    assert [file.rows for name, file in stored(place, layout).items() if name not in before] == [500]
    place.table.rewrite(pieces_of(place, "fold", layout), place.schema, layout)
    assert [file.rows for file in stored(place, layout).values()] == [2000, 2000]
    assert_updated(place, range(0, 400, 2))


@pytest.mark.slow
@on_delta
def test_binary_key_is_purged_by_range_and_sorted(place):
    def with_bytes(rows):
        return rows.withColumn("k", F.expr("UNHEX(LPAD(HEX(k * 16), 4, '0'))"))

    def as_numbers(file):
        return [int.from_bytes(end) // 16 for end in file.bounds["k"]]

    place.create(schema=TableSchema((Column("k", "binary"), Column("v", "int")), SCHEMA.key))
    place.table.append(with_bytes(numbered(place)), "note")
    place.table.merge(with_bytes(numbered(place, "id BETWEEN 2100 AND 2299", "-1", "u")), place.schema, {})
    before, [piece] = stored(place), pieces_of(place, "purge")
    place.table.rewrite([piece], place.schema, PLAIN)
    [new] = (file for name, file in stored(place).items() if name not in before)
    assert (as_numbers(new), new.rows, len(stored(place))) == ([2000, 2999], 1000, 4)

    place.table.append(with_bytes(numbered(place).withColumn("k", F.lit(4095)).limit(1)), "note")
    rewrite.sort(place.table, place.schema, PLAIN, "", 50)
    [file] = stored(place).values()
    keys = pq.read_table(Path(place.table.location) / file.name)["k"].to_pylist()
    assert (len(keys), keys == sorted(keys)) == (ROWS + 1, True)
    assert place.table.read().where("v = -1").count() == 200


@pytest.mark.slow
@on_delta
def test_purge_takes_the_rows_whose_key_is_null_so_that_it_is_not_due_again(place):
    place.create(schema=TableSchema(SCHEMA.columns, (KeyPart("k", nullable=True),)))
    place.table.append(numbered(place).withColumn("k", F.expr("NULLIF(k, 1500)")), "note")
    update(place, "id BETWEEN 1100 AND 1299")
    place.table.rewrite(pieces_of(place, "purge"), place.schema, PLAIN)
    assert pieces_of(place, "purge") == []
    assert (place.table.read().count(), place.table.read().where("k IS NULL").first().v) == (ROWS, 1500)


@pytest.mark.slow
@on_delta
def test_range_is_replaced_without_opening_other_files_and_bears_the_signature_of_its_job(place):
    place.create()
    place.table.append(numbered(place), "note")
    update(place, "id BETWEEN 1100 AND 1299")
    pieces, other = pieces_of(place, "purge"), place.files()[0][0]
    hidden = other.rename(other.with_suffix(".hidden"))
    signatures, version = format_of(place.config).signatures(place.lake), place.table.version()
    signatures.sign("this job")
    try:
        place.table.rewrite(pieces, SCHEMA, PLAIN)
    finally:
        signatures.unsign("this job")
    hidden.rename(other)
    assert "this job" in place.table.log.snapshot().commit_info["userMetadata"]
    assert not place.table.has_more_row_commits(version, version + 1, 0)
    assert_updated(place, range(1100, 1300))


@pytest.mark.slow
@on_delta
def test_change_data_feed_shows_nothing_of_a_purge(place):
    place.create(layout := Layout({"delta.enableChangeDataFeed": "true"}))
    place.table.append(numbered(place), "note")
    update(place, "id % 5 = 0")
    place.table.rewrite(pieces_of(place, "purge")[:1], SCHEMA, layout)
    assert last_changes(place) == {False}
    assert [(file.rows, file.deleted) for file in stored(place).values()] == [(800, 0)] * 5
    assert_updated(place, range(0, ROWS, 5))


@pytest.mark.slow
@on_delta
def test_compaction_of_a_clustered_table_leaves_what_is_clustered_already(place):
    place.create(layout := Layout(cluster_by=("v", "k")))
    place.table.append(numbered(place), "note")
    place.table.rewrite(pieces_of(place, "fold", layout), SCHEMA, layout)
    [clustered] = stored(place).values()
    place.add((ROWS, 0, "c"))
    place.add((ROWS + 1, 0, "c"))
    small = tuple(file for file in stored(place).values() if file != clustered)
    place.table.rewrite([Piece(small, "fold")], SCHEMA, layout)
    assert sorted(file.rows for file in stored(place).values()) == [2, ROWS]


@pytest.mark.slow
@on_delta
def test_table_whose_log_only_spark_reads_is_sorted_once_its_files_overlap(place, monkeypatch):
    monkeypatch.setattr(rewrite, "SMALL_BYTES", 1)
    monkeypatch.setattr(rewrite, "TARGET_BYTES", 8000)
    place.create()
    place.table.append(numbered(place, "id % 2 = 0", files=8), "note")
    rewrite.optimize_without_log(place.table, SCHEMA, PLAIN)
    assert place.table.version() == 1
    place.table.append(numbered(place, "id % 2 = 1").repartition(6), "mixed")
    rewrite.optimize_without_log(place.table, SCHEMA, PLAIN)
    ends = [end for _, *both in place.files() for end in both]
    assert (len(ends) > 2, ends, last_changes(place)) == (True, sorted(ends), {False})
    assert_updated(place, ())
