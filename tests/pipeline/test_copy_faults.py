"""What goes wrong with one table inside a real Spark task. tests/simulated has the other stages."""

import os
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
from pyspark import TaskContext

from lakeflow_cdc.model.state import failures
from tests.support.faults import NewError, short_pauses, warnings_about  # noqa: F401
from tests.support.racing import RacingSource


@dataclass
class Faulty(RacingSource):
    @contextmanager
    def connect(self):
        with self.db.source.connect() as session:
            if TaskContext.get():
                describe = session.table
                session.table = lambda name: fail(name.table) or describe(name)
            yield session


def fail(table):
    if table == "dies":
        os._exit(1)
    if table.startswith("raises"):
        raise NewError("no way")


@pytest.mark.usefixtures("short_pauses")
def test_task_that_raises_or_dies_stops_only_its_table(rig, caplog, monkeypatch):
    monkeypatch.setattr(failures, "MAX_ERRORS", 2)
    for table in ("a", "dies", "raises", "z"):
        rig.db.fill(table, 3)
    rig.db.fill("raises_in_sparks_writer", 3, "id INT PRIMARY KEY, `a b` INT")
    rig.jobs(Faulty(rig.db), snapshot={"parallelism": 2}).snapshot()
    stopped = {table.table.partition(".")[2]: table.reason for table in rig.pipeline().status().stopped}
    assert stopped.keys() == {"dies", "raises", "raises_in_sparks_writer"}
    assert "Python worker exited" in stopped["dies"]
    assert "NewError: no way" in stopped["raises"]
    assert "NewError: no way" in stopped["raises_in_sparks_writer"]
    for table in stopped:
        assert len(warnings_about(caplog, rig, table)) == 1
    for table in ("a", "z"):
        assert rig.db.differences(table, rig.landed_without_spark(table)) == []
