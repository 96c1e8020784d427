"""The in-memory rig lands what a real one does, and shows it when the product goes wrong."""

import random

import pytest

from lakeflow_cdc.apply.merge import arrow
from tests.support import books

MODES = ("mirror", "soft_delete", "history", "append")


@pytest.mark.parametrize("is_plain", [True, False])
def test_each_mode_lands_what_is_expected_of_it(rig, is_plain):
    rig.lake.is_plain, book = is_plain, books.Book(rig.db, "t", random.Random(1))
    rig.rules = [{"match": "*.t", "target": [{"target": f"{rig.db.name}.{mode}", "mode": mode} for mode in MODES]}]
    for change in (book.write, book.truncate, book.write, book.write_unlogged):
        rig.pipeline().run(once=True)
        change()
    rig.pipeline().resnapshot("*")
    rig.pipeline().run(once=True)
    for mode in MODES:
        assert books.landed(rig.landed(mode).to_pylist(), mode) == book.expected(mode), mode


def test_maintenance_runs_and_changes_no_row(rig):
    rig.db.fill("t", 1)
    rig.pipeline().run(once=True)
    rig.db.sql("UPDATE t SET v = 1")
    rig.pipeline().run(once=True)
    rig.pipeline().maintain()
    assert rig.target("t").history[-1].operation == "compact"
    assert rig.differences() == []


def test_merge_that_takes_the_wrong_change_shows_as_a_difference(rig, monkeypatch):
    rig.db.fill("t", 1)
    rig.pipeline().run(once=True)
    assert rig.differences() == []
    for _ in range(2):
        rig.db.sql("UPDATE t SET v = v + 1")
        rig.pipeline().capture(once=True)
    latest = arrow.latest_per_key
    monkeypatch.setattr(arrow, "latest_per_key", lambda changes, key: latest(changes.slice(0, 1), key))
    rig.pipeline().apply(once=True)
    assert rig.differences() == ["t: lacks (1, 2)", "t: has too many of (1, 1)"]


def test_what_the_rig_lacks_fails_the_test_and_stops_no_table(rig):
    rig.db.fill("t", 1)
    with pytest.raises(pytest.fail.Exception, match="The in-memory rig has no"):
        rig.pipeline(rules=[{"match": "*.t", "where": "v > 0"}]).run(once=True)
