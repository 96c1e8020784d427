"""A replica as the source."""

from datetime import UTC, datetime

import pytest

from tests.support import servers
from tests.support.database import Database
from tests.support.pipelines import Rig, wait_for


@pytest.mark.slow
@pytest.mark.needs("mysql")
def test_replica_lands_what_its_own_source_wrote(broker, spark, tmp_path):
    with (
        servers.start(tmp_path / "primary") as primary,
        servers.start(tmp_path / "replica", more=["--server-id=2", "--read-only"]) as replica,
    ):
        replica.sql(
            f"CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {primary.port}, "
            f"SOURCE_USER = 'cdc', SOURCE_PASSWORD = '{primary.password}', GET_SOURCE_PUBLIC_KEY = 1; START REPLICA"
        )
        written, rig = (
            Database.create(primary, "replicated"),
            Rig(Database(replica, "replicated"), broker, spark, tmp_path),
        )

        def land(script):
            written.sql(script)
            [(executed,)] = primary.sql("SELECT @@gtid_executed")
            wait_for(lambda: replica.sql(f"SELECT WAIT_FOR_EXECUTED_GTID_SET('{executed}', 1)") == [(0,)])
            rig.pipeline().run(once=True)
            assert rig.differences() == []
            assert written.differences("child", rig.landed("child")) == []

        began = datetime.now(UTC)
        written.fill("parent", 30)
        written.fill("child", 30, "id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES parent (id) ON DELETE CASCADE", "n")
        land("DO 0")
        land("XA START 'x'; DELETE FROM parent WHERE id < 9; XA END 'x'; XA PREPARE 'x'; XA COMMIT 'x'")

        replica.sql("STOP REPLICA")
        stopped = datetime.now(UTC)
        written.sql("DELETE FROM parent")
        status = rig.pipeline().run(once=True)
        assert [(table.state, began < table.complete_through < stopped) for table in status.tables] == [
            ("live", True)
        ] * 2
