"""When apply thins its Iceberg tables. With no cuts to read, that needs no Spark."""

import os
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from lakeflow_cdc.apply.maintenance import thinning
from lakeflow_cdc.context import Context
from lakeflow_cdc.control.control import open_control
from lakeflow_cdc.lake.iceberg import history
from lakeflow_cdc.lake.metadata.tables import STATUS, MetadataTables, StatusRow
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.state.progress import Applied
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.rules.routing import rule_of
from tests.support.changes import TABLE, at, copy_of
from tests.support.places import open_place


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(history, "MAX_SNAPSHOTS", 3)
    monkeypatch.setattr(history, "NEWEST_KEPT", 2)
    monkeypatch.setattr(thinning, "WRITES_BETWEEN_CHECKS", 3)
    place = open_place(None, "iceberg", tmp_path)
    place.create()
    return place


def add_snapshots(place, count):
    for _ in range(count):
        place.add((1, 0, "r"))


def thinner_of(place):
    """Returns a function that ends a batch, after which the table's last write is at that offset."""
    thinner = thinning.Thinner(
        Context(place.config, place.lake, open_control(place.config, place.lake.session, rule_of))
    )

    def end_batch(offset, copy_id="copy"):
        copy = replace(copy_of((None, 1, 1)), route=Route(TABLE, place.table.name), id=copy_id)
        thinner.count({copy.route: RouteState(TableRule(), copy, Applied(copy_id, at(offset), 0, changed=at(offset)))})
        thinner.wait()

    return end_batch


def test_table_is_thinned_at_the_start_and_then_only_after_some_writes(place, monkeypatch):
    monkeypatch.setattr(thinning, "_PAUSE_FACTOR", 0)
    end_batch, counts = thinner_of(place), []
    for offset in (10, 10, 10, 10, 11, 12, 13):
        add_snapshots(place, 4 - place.table.snapshot_count())
        end_batch(offset)
        counts.append(place.table.snapshot_count())
    assert counts == [2, 4, 4, 4, 4, 4, 2]


def test_table_of_another_owner_is_left_alone(place):
    add_snapshots(place, 4)
    thinner_of(place)(10, copy_id="another")
    assert place.table.snapshot_count() == 4


def test_pause_after_a_pass_holds_back_the_targets_but_not_the_metadata_tables(place, monkeypatch):
    monkeypatch.setattr(thinning, "_PAUSE_FACTOR", 10**9)
    end_batch, metadata_tables = thinner_of(place), MetadataTables(place.config, place.lake)
    add_snapshots(place, 4)
    end_batch(10)
    add_snapshots(place, 2)
    for _ in range(4):
        metadata_tables.write_status([StatusRow("shop.t", "live", None, None, datetime.now(UTC))])
    for offset in (11, 12, 13):
        end_batch(offset)
    assert (place.table.snapshot_count(), metadata_tables.table(STATUS).snapshot_count()) == (4, 2)
