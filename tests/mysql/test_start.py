"""Each form of `start`, on a server of its own whose binlog is purged."""

from datetime import UTC, datetime, timedelta

import pytest

from lakeflow_cdc.model.errors import SourceError
from lakeflow_cdc.sources.mysql.config.keys import MySqlConfig
from lakeflow_cdc.sources.registry import open_source
from tests.support import servers
from tests.support.database import Database
from tests.support.pipelines import wait_for

MARIADB = servers.has("mariadb")


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """The forms of the place just before each of four rows. The first one's file is purged."""
    with servers.start(tmp_path_factory.mktemp("start") / "server") as server:
        db, places = Database.create(server, "d"), {}
        db.sql("CREATE TABLE t (id INT PRIMARY KEY)")
        for number in (1, 2, 3, 4):
            second = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=1)
            wait_for(lambda second=second: datetime.now(UTC) > second)  # MariaDB's times have whole seconds
            [(gtids,)] = db.sql(f"SELECT @@global.{'gtid_binlog_pos' if MARIADB else 'gtid_executed'}")
            file = db.sql("SHOW BINARY LOGS")[-1][0]
            places[number] = {"offset": f"{file}:{db.position().minor}", "gtids": gtids, "time": second.isoformat()}
            special = "SET gtid_next = 'AUTOMATIC:tag', binlog_transaction_compression = ON;" * servers.has("gtids")
            db.sql(f"{special * (number == 2)} INSERT INTO t VALUES ({number})")
            db.sql("FLUSH BINARY LOGS" if number % 2 else "DO 0")
        oldest = places[2]["offset"].partition(":")[0]
        wait_for(lambda: db.sql(f"PURGE BINARY LOGS TO '{oldest}'; SHOW BINARY LOGS")[0][0] == oldest)
        yield db, places, oldest


def rows_from(db, start):
    with open_source("main", MySqlConfig(**db.settings, start=start)).connect() as session:
        segments = db.segments(session.start_position())
    return [key for segment in segments for changes in segment.changes for key in changes.rows["id"].to_pylist()]


@pytest.mark.parametrize("form", ["offset", "time", "gtids"])
def test_start_is_just_before_its_transaction_and_a_purged_one_is_refused(history, form):
    db, places, oldest = history
    if form == "gtids" and servers.has("mysql", "no-gtids"):
        with pytest.raises(SourceError, match="GTIDs off"):
            rows_from(db, "3e11fa47-71ca-11e1-9e33-c80aa9429562:1")
        return
    assert [rows_from(db, places[number][form]) for number in (2, 3, 4)] == [[2, 3, 4], [3, 4], [4]]
    with pytest.raises(SourceError, match=f"oldest position that it has is {oldest}:4"):
        rows_from(db, places[1][form])


def test_both_ends(history):
    db, _, oldest = history
    newest = {"file": db.sql("SHOW BINARY LOGS")[-1][0], "offset": db.position().minor}
    assert [rows_from(db, start) for start in ("earliest", f"{oldest}:4")] == [[2, 3, 4]] * 2
    assert [rows_from(db, start) for start in ("latest", newest)] == [[]] * 2


def test_place_that_never_was_is_refused(history):
    db, places, _ = history
    file, _, offset = places[3]["offset"].partition(":")
    wrong = {
        f"{file}:{int(offset) + 1}": f"nearest start before it is {file}:{offset}",
        f"{file}:99999999": "No transaction begins",
        "binlog.999999:4": "has no binlog.999999",
        "other.000002:4": "has no other",
        "2999-01-01": "has not reached",
    }
    if MARIADB or servers.has("gtids"):
        wrong["0-1-9999" if MARIADB else "3e11fa47-71ca-11e1-9e33-c80aa9429562:1"] = "has not run"
    for start, cause in wrong.items():
        with pytest.raises(SourceError, match=cause):
            rows_from(db, start)
