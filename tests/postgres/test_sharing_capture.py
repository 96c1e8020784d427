"""Several processes that each want the one slot."""

import pytest

from lakeflow_cdc.capture import standby
from lakeflow_cdc.runtime.on_demand import capture_on_demand
from tests.support.pipelines import started, wait_for


def checkpoint(rig):
    return rig.topic.positions().checkpoint


def writer_after_a_write(rig, *commands):
    """Of the checkpoint that has the write. None of the commands may end meanwhile."""
    rig.db.sql("UPDATE t SET v = v + 1")
    position = rig.db.position()
    wait_for(lambda: any(command.done() for command in commands) or checkpoint(rig).after >= position, 60)
    assert [command.result() for command in commands if command.done()] == []
    return checkpoint(rig).writer


@pytest.mark.slow
def test_capture_on_demand_gives_way_to_a_real_one_and_leaves_the_slot_to_a_standby(rig, monkeypatch):
    monkeypatch.setattr(standby, "SILENCE_SECONDS", 3600)
    rig.db.fill("t", 3)
    rig.pipeline().run(once=True)
    with started(rig.pipeline(), "capture", standby=True) as waiting:
        with capture_on_demand(rig.jobs(rig.db.source)) as capture:
            capture.demand("main")
            first = writer_after_a_write(rig, waiting)
            with started(rig.pipeline(), "capture") as real:
                wait_for(lambda: real.done() or checkpoint(rig).writer != first, 60)
                capture.demand("main")
                second = writer_after_a_write(rig, waiting, real)
            real.result()
            third = writer_after_a_write(rig, waiting)
        monkeypatch.setattr(standby, "SILENCE_SECONDS", 0)
        assert len({first, second, third, writer_after_a_write(rig, waiting)}) == 4
    rig.pipeline().run(once=True)
    assert (rig.differences(), rig.status("t").copies) == ([], 1)
