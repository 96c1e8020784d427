"""Dates before 1582 and times before 1900, in a Spark that would refuse or shift them."""

from contextlib import contextmanager
from datetime import UTC, date, datetime

import pyarrow.parquet as pq
import pytest

from lakeflow_cdc.lake.files import parquet
from lakeflow_cdc.lake.sql import calendar
from lakeflow_cdc.lake.sql import table as sql_table
from lakeflow_cdc.lake.sql.session_settings import settings_restored
from lakeflow_cdc.model.schema.table import Column, KeyPart, TableSchema

SCHEMA = TableSchema((Column("k", "date"), Column("v", "timestamp")), (KeyPart("k"),))
TIME = datetime(1000, 1, 1, tzinfo=UTC)
DAYS = [date(1, 1, 1), date(1000, 1, 1), date(1582, 10, 10)]
on_delta = pytest.mark.parametrize("place", ["delta"], indirect=True)


@contextmanager
def modes(spark, mode):
    for key in calendar.MODES:
        spark.conf.set(key, mode)
    try:
        yield
    finally:
        for key in calendar.MODES:
            spark.conf.unset(key)


def read_by_another_spark(place):
    rows = place.spark.table(place.table.sql_name).orderBy("k").toArrow()
    return rows["k"].to_pylist(), set(rows["v"].to_pylist())


@on_delta
@pytest.mark.parametrize("mode", ["EXCEPTION", "LEGACY"])
def test_old_dates_are_written_and_read_as_they_are(place, mode):
    place.create(schema=SCHEMA)
    place.add((DAYS[0], TIME, "r"))
    place.add((DAYS[1], TIME, "r"))
    with modes(place.spark, mode):
        assert read_by_another_spark(place) == (DAYS[:2], {TIME})
        with settings_restored():
            place.merge((DAYS[1], TIME, "u"), (DAYS[2], TIME, "c"))
            place.compact()
        assert {place.spark.conf.get(key) for key in calendar.MODES} == {mode}
        assert read_by_another_spark(place) == (DAYS, {TIME})
    [(file, _, _)] = place.files()
    rows = pq.read_table(file).sort_by("k")
    assert (rows["k"].to_pylist(), set(rows["v"].to_pylist())) == (DAYS, {TIME})


@on_delta
def test_maintenance_rewrites_once_the_files_that_do_not_tell_their_calendar(place, monkeypatch):
    with monkeypatch.context() as first_release:
        first_release.setattr(parquet, "FOOTER", {})
        first_release.setattr(sql_table, "CALENDAR_STATED", {})
        place.create(schema=SCHEMA)
        place.add(*((day, TIME, "r") for day in DAYS))
    with modes(place.spark, "LEGACY"):
        assert read_by_another_spark(place)[0] != DAYS
        with settings_restored():
            place.compact()
            version = place.table.version()
            place.compact()
        assert (read_by_another_spark(place), place.table.version()) == ((DAYS, {TIME}), version)
