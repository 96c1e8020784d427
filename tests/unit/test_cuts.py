"""The rows of `_cdc_commits`, as the manual's queries read them."""

import sqlite3
from contextlib import closing, contextmanager
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from itertools import combinations, pairwise

import pytest

from lakeflow_cdc.lake.metadata.cut_lookup import UNLISTED_TARGETS
from lakeflow_cdc.lake.metadata.cut_rows import ROWS_PER_REPEAT, CutListing
from lakeflow_cdc.lake.metadata.tables import Gone, epoch_micros
from tests.support.cuts import OF_ALL_CUTS, OF_LISTED_CUTS, WATCHED, ends_at, random_history, rows_of

START = datetime(2026, 3, 1, tzinfo=UTC)


@contextmanager
def reading(rows):
    """Gives a function that runs one of the manual's queries for two targets and a time."""

    def versions(query, targets, time):
        query = query.replace("'shop.orders', 'shop.order_lines'", "?, ?").replace("current_timestamp()", "?")
        return dict(database.execute(query, (*targets, epoch_micros(time))))

    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE _cdc_commits (pipeline, cut, target, version, source, complete_through)")
        for row in map(asdict, rows):
            time = epoch_micros(row["complete_through"]) if "version" in row else None
            values = row["cut"], row["target"], row.get("version"), row["source"], time
            database.execute("INSERT INTO _cdc_commits VALUES ('shop', ?, ?, ?, ?, ?)", values)
        yield versions


def versions_in(cut):
    return {target: rows[0].version for target, rows in (cut or {}).items()}


@pytest.mark.parametrize("seed", range(3))
def test_the_manuals_queries_find_what_each_cut_held(seed):
    history = random_history(seed)
    assert any(row.target == UNLISTED_TARGETS for row in history.rows)
    assert any(isinstance(row, Gone) for row in history.rows)
    names = [*WATCHED, "shop.idle0"]
    with reading(row for row in history.rows if row.target in (*names, UNLISTED_TARGETS)) as versions:
        for targets in combinations(names, 2):
            so_far = []
            for time in history.cuts:
                so_far.append(versions_in(history.expected(targets, time)))
                assert versions(OF_ALL_CUTS, targets, time) == so_far[-1]
                assert versions(OF_LISTED_CUTS, targets, time) in [{}, *so_far]


def written(idle, cuts, changes=lambda index: index):
    """The rows of each cut, two seconds apart, while one table changes beside idle ones."""
    listing = CutListing()
    for index in range(cuts):
        time = START + timedelta(seconds=2 * index)
        versions = {"shop.orders": changes(index)} | {f"shop.idle{n}": 0 for n in range(idle)}
        rows = [row for target, version in versions.items() for row in rows_of(target, version, time)]
        listing, rows = listing.add(epoch_micros(time), rows, ends_at(time))
        yield rows


@pytest.mark.parametrize("idle", [20, 1000])
def test_idle_tables_get_no_row_after_the_first_cut(idle):
    _, *later = written(idle, 61)
    assert {row.target for rows in later for row in rows} == {"shop.orders", UNLISTED_TARGETS}


def test_full_cuts_bound_what_a_reader_needs_and_add_a_tenth_to_the_rows():
    _, *later = sizes = [len(rows) for rows in written(30, 500)]
    full = [index for index, size in enumerate(sizes) if size == 31]
    assert len(full) > 2
    assert all(sum(sizes[first + 1 : second]) <= 30 * ROWS_PER_REPEAT for first, second in pairwise(full))
    assert sum(later) <= 3 * len(later) * (1 + 1 / ROWS_PER_REPEAT)


def test_tables_that_are_all_idle_are_listed_once():
    _, *later = written(100, 20, changes=lambda _: 0)
    assert {row.target for rows in later for row in rows} == {UNLISTED_TARGETS}


def test_cut_in_which_every_target_has_changed_is_full():
    assert [[row.target for row in rows] for rows in written(0, 3)] == [["shop.orders"]] * 3
