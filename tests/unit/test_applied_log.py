"""Apply's control table: what a write costs, and what every reader then sees."""

import random
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from lakeflow_cdc.control.tables import applied, keyed_table
from lakeflow_cdc.control.tables.store import SERIAL, FolderStore, OvertakenError
from lakeflow_cdc.model.names import Route, SourceTable, TableName
from lakeflow_cdc.model.state.applied_routes import Advance, IdleProgress
from lakeflow_cdc.model.state.progress import Applied, Halt
from lakeflow_cdc.storage.folder import Folder
from tests.support import crashes
from tests.support.changes import TIME, at


def log_at(path, fields=applied.FIELDS):
    return applied.AppliedLog(FolderStore(Folder(str(path)), fields))


def routes_of(count):
    return [Route(SourceTable("main", name := TableName("shop", f"t{number}")), name) for number in range(count)]


def progress(offset):
    return IdleProgress(at(offset), offset, TIME)


def progress_at(offset, **more):
    return Applied("copy", at(offset), offset, TIME, **more)


def idle_log(path, routes):
    """Has those routes idle at 1."""
    log = log_at(path)
    log.write(dict.fromkeys(routes, progress_at(0)))
    log.update(dict.fromkeys(routes, progress_at(1)), {"main": Advance(None, progress(1), set())}, routes)
    return log


def test_rows_that_a_batch_writes_do_not_follow_the_idle_routes(tmp_path):
    def rows_written(count):
        routes, path = routes_of(count), tmp_path / str(count)
        log, before = idle_log(path, set(routes)), set(path.glob("*.parquet"))
        for end in range(2, 6):
            log.update({routes[0]: progress_at(end - 1, merging_to=at(end))}, {}, routes)
            # The second route has been woken for nothing.
            results = {routes[0]: progress_at(end, changed=at(end)), routes[1]: progress_at(end)}
            log.update(results, {"main": Advance(progress(end - 1), progress(end), set(routes[2:]))}, routes)
        assert log_at(path).read() == dict.fromkeys(routes, progress_at(5)) | results
        return sum(pq.read_metadata(file).num_rows for file in set(path.glob("*.parquet")) - before)

    assert rows_written(50) == rows_written(500) == 15


@pytest.mark.parametrize("can_remove_parts", [True, False])
def test_readers_see_every_update_and_the_files_stay_few(tmp_path, monkeypatch, can_remove_parts):
    monkeypatch.setattr(keyed_table, "FEW_ROWS", 1)
    monkeypatch.setattr(keyed_table, "MAX_PARTS", 6)
    monkeypatch.setattr(FolderStore, "can_remove_parts", can_remove_parts)
    dice, routes = random.Random(0), routes_of(60)
    log, reader, expected = idle_log(tmp_path, routes), log_at(tmp_path), dict.fromkeys(routes, progress_at(1))
    for end in range(2, 40):
        if end == 15:
            DeltaTable(tmp_path).optimize.compact()  # as a person might, which mixes the parts
        if end == 25:
            del expected[routes[0]]
            routes = routes[1:]
        if end % 10 == 0:
            log = log_at(tmp_path)
        idle = log.read().idle["main"]
        followers = {route for route in routes if route in idle and dice.random() < 0.98}
        states = [progress_at(end, changed=at(end)), progress_at(end), progress_at(1, halt=Halt("stop", "Why."))]
        changed = {route: dice.choice(states) for route in dice.sample(routes, dice.randint(0, 3))}
        log.update(changed, {"main": Advance(progress(end - 1), progress(end), followers)}, routes)
        expected |= {route: replace(expected[route], position=at(end), topic_offset=end) for route in followers}
        expected |= changed
        assert log.read() == reader.read() == expected
        assert len(DeltaTable(tmp_path).file_uris()) <= 6


def test_advance_from_another_start_takes_no_route_along(tmp_path):
    log = idle_log(tmp_path, routes := routes_of(2))
    log.update({}, {"main": Advance(progress(5), progress(6), set(routes))}, routes)
    assert log_at(tmp_path).read() == dict.fromkeys(routes, progress_at(1))


def test_table_of_the_first_release_gains_its_column_and_keeps_its_rows(tmp_path):
    routes = routes_of(50)
    log_at(tmp_path, [field for field in applied.FIELDS if field[0] != SERIAL]).write(
        earlier := dict.fromkeys(routes, progress_at(1))
    )
    log = log_at(tmp_path)
    assert log.read() == earlier
    log.update(changed := {routes[0]: progress_at(2)}, {"main": Advance(None, progress(2), set())}, routes)
    assert log_at(tmp_path).read() == earlier | changed
    rows = pa.table(DeltaTable(tmp_path).scan()).select(["format_version", SERIAL]).to_pylist()
    assert {tuple(row.values()) for row in rows} == {(1, None), (2, 1)}


def test_update_never_makes_a_table_that_has_just_been_lost(tmp_path):
    log = idle_log(tmp_path / "apply", routes := routes_of(50))
    with (
        crashes.at("control.write", lambda **_: Folder(str(tmp_path / "apply")).remove()),
        pytest.raises(OvertakenError),
    ):
        log.update({routes[0]: progress_at(2)}, {}, routes)
    assert log.read() == {}
    assert not log.was_found
