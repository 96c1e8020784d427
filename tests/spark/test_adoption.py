"""Readying a table that another tool has loaded, and everything that a target must do afterwards."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pyarrow.parquet as pq
import pytest

from lakeflow_cdc.lake.adoption.plan import plan_for
from lakeflow_cdc.lake.formats import format_of
from lakeflow_cdc.lake.schema_diff import SchemaDiff
from lakeflow_cdc.lake.sql.key_ranges import ranges_of_rows
from lakeflow_cdc.model.errors import JobError, TableError
from lakeflow_cdc.model.log.schema_change import Origin
from lakeflow_cdc.model.schema.layout import Layout, Partition
from lakeflow_cdc.model.schema.table import Column, KeyPart, TableSchema
from lakeflow_cdc.telemetry.failpoints import armed
from tests.support import foreign, sinks
from tests.support.places import PLAIN

# The session's zone has no such time, so a plain cast would move it.
SKIPPED, FIRST, LAST = datetime(2024, 3, 10, 2, 30, 0, 1), datetime(1000, 1, 1), datetime(9999, 12, 31, 23, 59, 59)
on_delta = pytest.mark.parametrize("place", ["delta"], indirect=True)
on_iceberg = pytest.mark.parametrize("place", ["iceberg"], indirect=True)
on_both = pytest.mark.parametrize("place", sinks.FORMATS, indirect=True)


def schema_of(**types):
    return TableSchema(tuple(Column(*column) for column in types.items()), (KeyPart("k"),))


def load(place, query, clauses=""):
    place.spark.sql(f"CREATE TABLE {place.table.sql_name} USING {place.sink} {clauses} AS {query}")


def planned(place, *allowed, layout=PLAIN):
    found = format_of(place.config).adopter(place.table).inspect(layout)
    return found, plan_for(found, place.schema, layout, allowed)


def adopt(place, *allowed, layout=PLAIN):
    found, plan = planned(place, *allowed, layout=layout)
    assert not plan.obstacles
    format_of(place.config).adopter(place.table).ready(found, plan, place.schema, layout, allowed)
    assert place.table.columns() == place.schema.landed_columns
    assert place.table.is_arranged_as(layout)
    return plan


def held(place, *names, version=None):
    rows = place.table.read(version).toArrow().select(names or ("k", "v")).to_pylist()
    return sorted(tuple(row.values()) for row in rows)


def protocol(place):
    return place.table.open_log().snapshot.protocol


def follow(place, new, *origins):
    place.table.reshape(SchemaDiff(place.schema, new, origins), repr(new), PLAIN)
    place.schema = new


@on_delta
def test_a_datetime_that_jdbc_wrote_stays_a_timestamp_on_both_paths(place):
    place.schema = schema_of(k="int", v="timestamp_ntz")
    rows = place.frame(*((k, SKIPPED, None) for k in range(1, 7)))
    foreign.write_delta(rows.select(foreign.by_jdbc("v", "datetime"), foreign.by_jdbc("k", "int")), place.table)
    files = place.written()
    assert {pq.ParquetFile(file).schema.column(0).physical_type for file in files} == {"INT96"}

    assert adopt(place, "deletion-vectors").features == ("deletion-vectors",)

    assert place.written() == files
    place.merge_directly((1, FIRST, "u"), (2, None, "d"), (7, LAST, "c"))
    place.merge((3, LAST, "u"), (4, None, "d"), (8, SKIPPED, "c"))
    wanted = [(1, FIRST), (3, LAST), (5, SKIPPED), (6, SKIPPED), (7, LAST), (8, SKIPPED)]
    assert held(place) == wanted
    assert place.compaction().version
    place.compact()
    stored = place.read_without_spark().sort_by("k")["v"].to_pylist()
    assert stored == [time.replace(tzinfo=UTC) for _, time in wanted]
    assert held(place, version=0) == [(k, SKIPPED) for k in range(1, 7)]
    assert protocol(place)["readerFeatures"] == ["deletionVectors"]


@pytest.mark.slow
@on_both
def test_no_later_work_changes_the_protocol_or_a_datetime(place):
    place.schema, clauses = schema_of(k="int", v="timestamp_ntz"), "TBLPROPERTIES ('format-version' = '1')"
    load(place, "SELECT 1 AS k, TIMESTAMP '2024-03-10 02:30:00.000001Z' AS v", clauses * (place.sink == "iceberg"))
    adopt(place)

    place.table.append(place.frame((2, FIRST, "r"), (3, LAST, "r")), "note")
    place.merge((2, SKIPPED, "u"))
    place.table.update({"v": "`v` + INTERVAL 1 MINUTE"}, "`k` = 2")
    place.table.delete("`v` = TIMESTAMP_NTZ '9999-12-31 23:59:59'")
    wanted = [(1, SKIPPED), (2, SKIPPED + timedelta(minutes=1))]
    follow(place, schema_of(k="int", v="timestamp_ntz", w="timestamp_ntz"), Origin("k"), Origin("v"), Origin(None))
    follow(place, schema_of(k="int", x="timestamp_ntz"), Origin("k"), Origin("v"))
    assert held(place, "k", "x") == wanted
    follow(place, schema_of(k="int", v="timestamp_ntz"), Origin("k"), Origin(None, "2024-03-10 02:30:00.000001"))
    assert held(place) == [(1, SKIPPED), (2, SKIPPED)]
    place.table.replace_with(place.frame((9, SKIPPED, "r")), place.schema, "copy", PLAIN)
    place.table.expire(PLAIN, timedelta(days=1))

    assert held(place) == [(9, SKIPPED)]
    assert dict(place.spark.table(place.table.sql_name).dtypes)["v"] == "timestamp"
    if place.sink == "iceberg":
        assert place.table.operations.current().head["format-version"] == 1
        adopt(place, "format-version-2")
        place.merge_directly((9, FIRST, "u"))
        assert held(place) == [(9, FIRST)]
    else:
        with pytest.raises(TableError, match="without consent"):
            follow(place, schema_of(k="int", **{"a b": "timestamp_ntz"}), Origin("k"), Origin("v"))
        assert protocol(place) == {"minReaderVersion": 1, "minWriterVersion": 2}


@pytest.mark.slow
@on_both
def test_a_datetime_in_the_key_finds_its_row(place):
    place.schema = schema_of(k="timestamp_ntz", v="int")
    layout = Layout(partition_by=(Partition("k", "days"),)) if place.sink == "iceberg" else PLAIN
    times = [SKIPPED + timedelta(hours=hours) for hours in range(3)]
    values = ", ".join(f"(TIMESTAMP '{time}Z', 0)" for time in times)
    load(place, f"SELECT * FROM VALUES {values} AS t(k, v)", "PARTITIONED BY (days(k))" * bool(layout.partition_by))
    adopt(place, "deletion-vectors", layout=layout)

    place.merge_directly((times[0], 1, "u"))
    place.merge((times[1], 2, "u"))
    changes = place.frame((times[0], 3, "u"), (times[2], 4, "u"))
    place.table.merge(changes, place.schema, {}, ranges=ranges_of_rows(changes, place.schema, 8))
    place.merge_directly((times[1], 5, "u"))

    assert held(place) == list(zip(times, (3, 5, 4), strict=True))


@on_iceberg
def test_equality_deletes_become_position_deletes_with_no_data_written(place):
    place.schema = schema_of(k="bigint", v="string")
    rows = place.spark.range(300).selectExpr("CAST(id AS int) AS k", "STRING(id) AS V")
    foreign.write_as_flink(rows, place.table, ["k"])
    place.spark.sql(f"INSERT INTO {place.table.sql_name} VALUES (300, 'its file loses every row')")
    foreign.delete_by_equality(place.table, place.spark.sql("SELECT EXPLODE(ARRAY(63, 64, 300)) AS k").toArrow())
    files, before = place.written(), place.table.version()
    wanted = {k: str(k) for k in range(300) if k not in (63, 64)}

    adopt(place)

    assert all("deletes" in file.name for file in place.written() - files)
    assert held(place, version=place.table.version()) == sorted(wanted.items())
    assert {row.content for row in place.spark.sql(f"SELECT content FROM {place.table.sql_name}.files").collect()} == {
        0,
        1,
    }
    place.merge_directly((1, "a", "u"), (2, "b", "u"), (3, None, "d"), (63, "c", "c"))
    wanted = sorted((k, v) for k, v in (wanted | {1: "a", 2: "b", 63: "c"}).items() if k != 3)
    assert held(place) == wanted
    assert place.table.read(before).count() == 298
    place.compact()
    place.table.expire(PLAIN, timedelta())
    assert held(place) == wanted
    assert not place.written() & files


@pytest.mark.slow
@on_both
def test_a_crash_after_any_commit_is_finished_by_the_next_call(place):
    place.schema = schema_of(k="bigint", v="string")
    columns = "V varchar(2), loaded_at date, k int NOT NULL"
    place.spark.sql(f"CREATE TABLE {place.table.sql_name} ({columns}) USING {place.sink}")
    place.spark.sql(f"INSERT INTO {place.table.sql_name} VALUES ('a', NULL, 1), ('b', NULL, 2), ('c', NULL, 3)")
    files, crashes = place.written(), []

    def crash(clause, **_):
        crashes.append(clause)
        raise JobError("crash")

    with armed("lake.altered", crash):
        for _ in range(10):
            with suppress(JobError):
                plan = adopt(place, "deletion-vectors", "type-widening", "column-mapping", "drop-columns")
                break

    assert len(crashes) == len(set(crashes)) >= 6
    assert (plan.changes, place.written()) == ((), files)
    place.merge_directly((1, "longer", "u"), (2**40, "d", "c"))
    place.merge((2, "longer too", "u"))
    place.compact()
    assert held(place) == [(1, "longer"), (2, "longer too"), (3, "c"), (2**40, "d")]


@pytest.mark.slow
@on_both
def test_a_rewrite_gives_the_types_of_jdbc_their_landed_values(place):
    landed = {"tinyint(1)": 1, "smallint": -3, "year": 2024, "time": "10:11:12", "char": "a", "datetime": SKIPPED}
    types = ["int", "int", "int", "string", "string", "timestamp_ntz"]
    names = [f"c{index}" for index in range(len(landed))]
    place.schema = schema_of(k="int", **dict(zip(names, types, strict=True)))
    listed = ", ".join(f"{column.name} {column.lake_type}" for column in place.schema.columns)
    rows = place.spark.createDataFrame([(1, *landed.values())], listed)
    by_jdbc = (foreign.by_jdbc(name, kind.partition("(")[0], kind, 3) for name, kind in zip(names, landed, strict=True))
    rows.select("k", *by_jdbc).createOrReplaceTempView("by_jdbc")
    load(place, "SELECT * FROM by_jdbc", "PARTITIONED BY (k)")
    before = place.table.version()
    assert "put `partition_by: ['k']` in its rule" in planned(place)[1].obstacles[-1]

    assert adopt(place, "rewrite", "timestamp-ntz").rewrites

    wanted = landed | ({"char": "a  "} if place.sink == "iceberg" else {})  # Iceberg does not note that it is a CHAR.
    assert held(place, *names) == [tuple(wanted.values())]
    assert place.spark.table(place.table.sql_name).dtypes[6] == ("c5", "timestamp_ntz")
    assert place.table.why_spark(place.schema, PLAIN, merges=True) is None
    assert held(place, "c0", version=before) == [(True,)]
    again = planned(place)[1]
    assert (again.obstacles, again.changes) == ((), ())


@pytest.mark.slow
@on_delta
def test_what_would_refuse_a_row_is_an_obstacle(place):
    load(place, "SELECT 1 AS k, 1 AS v", "TBLPROPERTIES ('delta.appendOnly' = 'true')")
    place.spark.sql(f"ALTER TABLE {place.table.sql_name} ADD CONSTRAINT small CHECK (v < 5)")

    obstacles = " ".join(planned(place, "rewrite")[1].obstacles)

    assert "only appends" in obstacles
    assert "constraint small" in obstacles
