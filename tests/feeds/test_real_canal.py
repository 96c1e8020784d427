"""A real Canal on MySQL 8.0: its feed lands equal, and our messages equal its own."""

import json

import pytest

from tests.support import peers, servers
from tests.support.feeds import EVERY_TYPE_TABLE, Feed, contents, every_type_changes

pytestmark = pytest.mark.slow
CHANGES = every_type_changes().replace("déjà", "deja")  # Canal reads all text as UTF-8


@pytest.fixture(scope="module")
def mysql(tmp_path_factory):
    with servers.start(tmp_path_factory.mktemp("mysql") / "server", "8.0") as server:
        server.sql("CREATE USER peer IDENTIFIED WITH mysql_native_password BY 'peer'; GRANT ALL ON *.* TO peer")
        yield server


def through_canal(rig, partitions, *scripts):
    """Canal reads a table's definition when it meets its rows, so it must pass each script before the next."""
    db, feed = rig.db, Feed(rig.broker, f"canal-{rig.db.name}", partitions)
    db.sql("CREATE TABLE marks (id INT PRIMARY KEY)")
    [(file, offset, *_)] = db.sql("SHOW MASTER STATUS")
    settings = {"port": db.server.port, "user": "peer", "password": "peer", "file": file, "offset": offset}
    settings |= {"topic": feed.topic, "peer.broker": rig.broker, "peer.partitions": partitions}
    with peers.running("canal", rig.folder, settings) as until:
        for mark, script in enumerate(scripts):
            db.sql(f"{script}; INSERT INTO marks VALUES ({mark})")
            until(
                lambda mark=mark: (
                    sum(message["table"] == "marks" for _, message in contents(rig.broker, feed.topic)) > mark
                )
            )
    return feed.topic


def test_it_lands_equal(rig):
    rig.db.sql(f"{EVERY_TYPE_TABLE}; CREATE TABLE t (id INT PRIMARY KEY, v INT, old INT)")
    moves = "".join(f"UPDATE t SET id = id + 100 WHERE id = {n}; INSERT INTO t VALUES ({n}, -1, 0); " for n in range(9))
    topic = through_canal(
        rig,
        3,
        f"{CHANGES}; INSERT INTO t VALUES (50, 0, 0)",
        "TRUNCATE t",
        f"BEGIN; INSERT INTO t VALUES {', '.join(f'({n}, {n}, 1)' for n in range(12))}; {moves} COMMIT",
        "ALTER TABLE t ADD tier VARCHAR(9) NOT NULL DEFAULT 'it''s', CHANGE v w BIGINT, DROP old; "
        "UPDATE t SET w = 1 << 40 WHERE id = 3; DELETE FROM t WHERE id IN (4, 105)",
    )
    rig.usual = {"sources": {"feed": {"type": "canal", "topics": topic, "time_zone": "UTC"}}}
    rig.pipeline().run(once=True)
    assert rig.differences() == []


def test_our_messages_equal_its_own(rig, capsys):
    rig.db.sql(EVERY_TYPE_TABLE)
    rig.pipeline().capture(once=True)
    topic = through_canal(rig, 1, CHANGES, "ALTER TABLE every ADD more INT; TRUNCATE every")
    rig.pipeline().capture(once=True)
    rig.pipeline().tail(format="canal", once=True, include="*.every")
    ours = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    real = [message for _, message in contents(rig.broker, topic) if message["table"] == "every"]

    def evened(row):
        """Canal leaves out some trailing zeros."""
        zeros = {"padded": "\0", "wide": "0"}
        return row and {name: value and value.rstrip(zeros.get(name, "")) for name, value in row.items()}

    def rows(messages):
        for message in messages:
            for index, row in enumerate(message["data"] or [None]):
                shared = {name: message[name] for name in ("database", "table", "type", "isDdl", "sql", "pkNames")}
                yield shared | {"data": evened(row), "old": message["old"] and evened(message["old"][index])}

    assert ours[0].keys() == real[0].keys()
    assert ours[0]["sqlType"] == real[0]["sqlType"]
    assert ours[0]["mysqlType"] == real[0]["mysqlType"] | {"flag": "tinyint"}  # a display width is not kept
    for tailed, theirs in zip(rows(ours), rows(real), strict=True):
        assert tailed == theirs
