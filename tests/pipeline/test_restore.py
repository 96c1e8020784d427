"""MySQL is restored after a wave's rows were committed, and before anything else was recorded."""

import os

import pytest

from tests.support import servers
from tests.support.crashes import at, crash_at
from tests.support.database import Database
from tests.support.pipelines import Rig

pytestmark = [pytest.mark.slow, pytest.mark.needs("gtids")]


@pytest.mark.parametrize("sink", ["iceberg", "iceberg in a catalog"])
def test_rows_of_the_lost_history_do_not_stay(db, broker, spark, tmp_path, sink):
    """Capture has read all that the backup holds. Spark's writer reads a change from after its wave began."""
    folder, backup = tmp_path / "server", []
    with servers.start(folder) as server:
        private_db = Database.create(server, "d")
        private_db.fill("t", 3)
        rig = Rig(private_db, broker, spark, tmp_path, sink, name=db.name)
        rig.pipeline().capture(once=True)

        def back_up_and_write(**_):
            backup.extend(private_db.sql("SHOW BINARY LOGS")[-1][:2])
            private_db.sql("UPDATE t SET v = 1 WHERE id = 1")

        with (
            at("snapshot.read" if sink == "iceberg" else "snapshot.commit", back_up_and_write),
            crash_at("snapshot.committed"),
        ):
            rig.pipeline().snapshot()
        assert (1, 1) in rig.rows("t", "id", "v")
        # As if from a backup of the running server: the row and the log are put back.
        private_db.sql("SET sql_log_bin = 0; UPDATE t SET v = 0")
    os.truncate(folder / "data" / backup[0], backup[1])
    with servers.again(folder) as private_db.server:
        private_db.sql("UPDATE t SET v = 2 WHERE id = 2")
        rig.pipeline().run(once=True)
        assert rig.differences() == []
