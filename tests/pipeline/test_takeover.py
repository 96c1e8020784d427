"""Jobs take over from each other."""

import signal
from contextlib import contextmanager
from itertools import count

import pytest

from lakeflow_cdc import LakeflowError
from lakeflow_cdc.apply.maintenance.outside_edits import OutsideEdits
from lakeflow_cdc.apply.merge import choose
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control.locking.lease import Lease
from lakeflow_cdc.control.tables.requests import RequestLog
from lakeflow_cdc.lake.delta.format import DeltaFormat
from lakeflow_cdc.lake.delta.path import DeltaFolderTable
from lakeflow_cdc.lake.delta.table import DeltaSqlTable
from lakeflow_cdc.model.problems import Problem
from tests.support.crashes import at
from tests.support.pipelines import wait_for
from tests.support.product import Product
from tests.support.sinks import both_formats, on_iceberg
from tests.support.topics import messages


@pytest.mark.slow
@on_iceberg
def test_standby_takes_over_from_a_paused_leader_which_then_adds_nothing(rig):
    rig.db.fill("t", 1)
    pipeline, product = rig.pipeline(), Product(rig.db, rig.folder)
    pipeline.run(once=True)
    product.write(**rig.settings())

    def write(value):
        rig.db.sql(f"UPDATE t SET v = {value}")
        position = rig.db.position()
        wait_for(lambda: rig.topic.positions().checkpoint.cursor.position >= position)
        return rig.topic.positions().checkpoint.writer

    with product.running("capture") as leader:
        first = write(1)
        with product.running("capture", "--standby") as standby:
            assert write(2) == first
            leader.send_signal(signal.SIGSTOP)
            second = write(3)
            leader.send_signal(signal.SIGCONT)
            assert (leader.wait(300), write(4), standby.poll()) == (1, second, None)
            assert second != first
    pipeline.apply(once=True)
    assert (rig.differences(), sum(header.rows for header in messages(rig.topic) if header.kind == "rows")) == ([], 8)


@pytest.fixture
def leased(rig, monkeypatch):
    """As with the state in a volume, where the last holder's lease has always run out."""
    monkeypatch.setattr(PipelineConfig, "state_is_on_a_disk", False)
    monkeypatch.setattr(PipelineConfig, "local_folder", rig.folder / "first machine")
    monkeypatch.setattr(Lease, "try_to_take", lambda _: True)
    monkeypatch.setattr(Lease, "release", lambda _: None)
    monkeypatch.setattr(Lease, "require", lambda _: None)
    monkeypatch.setattr(OutsideEdits, "check", lambda *_: [])  # which would find most late writes too
    rig.db.fill("t", 1)
    return rig


@contextmanager
def paused(rig, point):
    """A job is paused at that point, and another machine goes further at no cost of a copy.

    The job then goes on, and is killed before it can tell anyone.
    """
    calls = count()

    def late(**_):
        with pytest.MonkeyPatch.context() as elsewhere:
            elsewhere.setattr(PipelineConfig, "local_folder", rig.folder / "second machine")
            rig.db.sql("UPDATE t SET v = 2")
            assert [table.copies for table in rig.pipeline().run(once=True).tables] == [1]
            assert rig.differences() == []
        patch.setattr(RequestLog, "record", lambda *_: None)

    with (
        pytest.MonkeyPatch.context() as patch,
        at(point, late, lambda **_: next(calls) == 0),
        pytest.raises(LakeflowError, match="taken over"),
    ):
        yield


def capture_an_update(rig):
    rig.pipeline().run(once=True)
    rig.db.sql("UPDATE t SET v = 1")
    rig.pipeline().capture(once=True)


@both_formats
def test_direct_merge_of_a_replaced_apply_does_not_land(leased):
    capture_an_update(leased)
    with paused(leased, "apply.write"):
        leased.pipeline().apply(once=True)
    assert (leased.rows("t", "v"), leased.status("t").state) == ([(2,)], "live")


@both_formats
def test_late_merge_of_a_killed_apply_is_found_by_its_signature(leased, monkeypatch):
    monkeypatch.setattr(choose, "why_steps_need_spark", lambda *_: "The test wants Spark's MERGE.")
    capture_an_update(leased)
    with paused(leased, "apply.write"):
        leased.pipeline().apply(once=True)
    assert leased.rows("t", "v") == [(1,)]
    for _ in range(2):
        assert ([table.copies for table in leased.pipeline().run(once=True).tables], leased.differences()) == ([2], [])


@pytest.mark.slow
@both_formats
def test_late_wave_of_a_killed_snapshot_is_found_by_its_commit_metadata(leased):
    with paused(leased, "snapshot.commit"):
        leased.pipeline().snapshot()
    assert leased.rows("t", "v") == [(0,), (2,)]
    assert ([table.copies for table in leased.pipeline().run(once=True).tables], leased.differences()) == ([2], [])


@pytest.mark.slow
def test_late_maintenance_is_found_where_a_commit_can_take_the_place_of_another(leased, monkeypatch):
    monkeypatch.setattr(DeltaFormat, "single_writer_warning", lambda *_: Problem("warning", "As on S3.", ""))
    monkeypatch.setattr(DeltaFolderTable, "expire", DeltaSqlTable.expire)  # as where only Spark reaches its files
    monkeypatch.setattr(DeltaFolderTable, "remove_expired", DeltaSqlTable.remove_expired)
    leased.pipeline().run(once=True)
    with paused(leased, "maintain.expire"):
        leased.pipeline().maintain()
    leased.pipeline().apply(once=True)
    assert leased.status("t").state == "recopying"
