"""Apply beside other writers, and beside jobs that fail."""

from itertools import count

import pytest

from lakeflow_cdc import LakeflowError
from lakeflow_cdc.apply.merge import choose
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.model.errors import TransientError
from tests.support.crashes import at, failing_at


def test_idle_table_is_not_live_once_its_target_is_another(rig):
    rig.db.fill("t", 3)
    rig.pipeline().run(once=True)
    rig.target("t").drop()
    rig.target("t").occupy()
    (stopped,) = rig.pipeline().apply(once=True).stopped
    assert "no longer the one" in stopped.reason


def test_apply_that_commits_after_a_takeover_has_its_table_copied_again(rig, monkeypatch):
    rig.db.fill("t", 1)
    rig.db.fill("other", 1)
    pipeline, calls = rig.pipeline(), count()
    monkeypatch.setattr(
        choose, "why_steps_need_spark", lambda *_: "Only Spark's MERGE can land on a successor's commit."
    )
    pipeline.run(once=True)
    rig.db.sql("UPDATE t SET v = 1")
    pipeline.capture(once=True)

    def paused(**_):
        """Another machine, with file locks of its own, takes over and goes further."""
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(PipelineConfig, "local_folder", rig.folder / "second machine")
            rig.db.sql("UPDATE t SET v = 2")
            rig.pipeline().run(once=True)
            assert rig.differences() == []

    with at("apply.write", paused, lambda **_: next(calls) == 0), pytest.raises(LakeflowError, match="taken over"):
        pipeline.apply(once=True)
    assert rig.rows("t", "v") == [(1,)]
    assert rig.status("t").state == "recopying"
    assert [table.copies for table in pipeline.run(once=True).tables] == [1, 2]
    assert rig.differences() == []


def test_run_outlives_a_failed_copy_and_failed_maintenance(rig, caplog):
    rig.db.fill("t", 3)
    with (
        failing_at("snapshot.begin", TransientError("Too many connections"), times=1),
        failing_at("maintain.compact", ZeroDivisionError()) as rounds,
        rig.running(maintain={"every": "100ms"}) as until,
    ):
        until(lambda: rounds and "ZeroDivisionError" in caplog.text)
        rig.db.sql("UPDATE t SET v = 1")
        assert rig.catches_up(until)
    assert "Too many connections" in caplog.text
