"""The jobs' locks with state in a volume or on S3, where two machines share the state and nothing else."""

from threading import Event

import pyarrow as pa
import pytest
from deltalake import CommitProperties, DeltaTable

from lakeflow_cdc import LakeflowError
from lakeflow_cdc.control.locking import lease as lease_module
from lakeflow_cdc.control.locking.lease import LEASE_SECONDS, Lease
from lakeflow_cdc.control.locking.locks import Locks
from lakeflow_cdc.storage.delta.log import DeltaLog
from lakeflow_cdc.storage.delta.snapshot import creation
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.storage.s3.access import S3Access
from tests.support.aws import mock_aws
from tests.support.crashes import at, failing_at
from tests.support.pipelines import wait_for

HOLDER, SCHEMA = "lakeflow-cdc.holder", pa.schema([("unused", pa.int32())])


@pytest.fixture(params=["volume", "s3"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "volume":
        yield Folder(str(tmp_path / "state"))
        return
    with mock_aws(monkeypatch) as aws:
        yield Folder(f"s3a://{aws.bucket}/state", S3Access.of(aws.conf(()), aws.bucket))


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(lease_module, "time", clock := Clock())
    return clock


def test_job_on_another_machine_is_kept_out_until_the_first_ends(tmp_path, folder):
    first, second = (Locks(tmp_path / name, folder, False) for name in "ab")
    with first.job("apply", Event()) as held, second.job("apply", Event(), wait=False) as also:
        assert (held, also) == (True, False)
    with second.job("apply", Event(), wait=False) as held:
        assert held


def test_of_two_that_both_saw_it_free_only_one_gets_it(folder):
    first, second = (Lease(folder, Event()) for _ in range(2))
    taken = []
    with at("lease.announce", lambda **_: taken.append(first.try_to_take()), lambda lease: lease is second):
        assert not second.try_to_take()
    assert taken == [True]
    first.release()
    assert folder.names() == []


def test_paused_holder_is_waited_out_and_told_when_it_wakes(folder, monkeypatch):
    monkeypatch.setattr(lease_module, "LEASE_SECONDS", 0.2)
    lost, woken = Event(), Event()
    paused, newcomer = Lease(folder, lost), Lease(folder, Event())
    monkeypatch.setattr(paused._released, "wait", lambda _: not woken.wait())
    assert paused.try_to_take()
    assert not newcomer.try_to_take()
    wait_for(newcomer.try_to_take)
    woken.set()
    assert lost.wait(60)
    with pytest.raises(LakeflowError, match="taken over"):
        paused.release()
    files = set(folder.names())
    wait_for(lambda: set(folder.names()) - files)  # it is renewed
    newcomer.release()


def test_lease_outlasts_a_renewal_whose_answer_was_lost(folder, monkeypatch):
    monkeypatch.setattr(lease_module, "LEASE_SECONDS", 0.5)
    holder = Lease(folder, lost := Event())
    assert holder.try_to_take()
    with failing_at("lease.announced", OSError("Connection reset"), lambda lease: lease is holder, times=1) as renewals:
        wait_for(lambda: len(renewals) > 2)
    holder.release()
    assert not lost.is_set()
    assert folder.names() == []


def commit_with_deltalake(folder, holder):
    location, options = folder.location, folder.delta_options
    table = DeltaTable.create(location, SCHEMA, "ignore", storage_options=options)
    properties = CommitProperties(custom_metadata={HOLDER: holder})
    table.create_write_transaction([], "append", table.schema(), commit_properties=properties)


def commit_with_delta_log(folder, holder):
    base = (log := DeltaLog(folder)).snapshot()
    log.commit(base, [] if base else creation(SCHEMA, {}), info={HOLDER: holder})


@pytest.fixture(params=[commit_with_deltalake, commit_with_delta_log])
def old_commit(request, folder):
    """Commits to a Delta lease in each of the two ways that earlier releases did. An empty holder releases it."""
    return lambda holder: request.param(folder, holder)


def test_released_delta_lease_is_taken_at_once_and_removed(folder, old_commit):
    old_commit("old job")
    assert folder.names() == ["_delta_log"]
    lease = Lease(folder, Event())
    assert not lease.try_to_take()
    old_commit("")
    assert lease.try_to_take()
    lease.release()
    assert folder.names() == []


def test_delta_lease_is_taken_only_once_its_renewals_have_ceased(folder, old_commit, clock):
    lease = Lease(folder, Event())
    for _ in range(3):
        old_commit("old job")
        assert not lease.try_to_take()
        clock.now += LEASE_SECONDS - 1
        assert not lease.try_to_take()
        clock.now += 1
    assert lease.try_to_take()
    lease.release()
    assert folder.names() == []


@pytest.mark.parametrize("removed", [[0], [2], [0, 1, 2]])
def test_delta_lease_that_a_crash_left_half_removed_is_no_obstacle(folder, clock, removed):
    for holder in ("old job", "old job", ""):
        commit_with_delta_log(folder, holder)
    (folder / "_delta_log").replace_file("_last_checkpoint", b"{}")
    (folder / "_delta_log").delete_files([f"{version:020}.json" for version in removed])
    if not (lease := Lease(folder, Event())).try_to_take():
        clock.now += LEASE_SECONDS
        assert lease.try_to_take()
    lease.release()
    assert folder.names() == []


def test_holder_gives_way_to_an_old_job_that_cannot_see_its_lease(folder, monkeypatch):
    monkeypatch.setattr(lease_module, "LEASE_SECONDS", 0.2)
    lease = Lease(folder, lost := Event())
    assert lease.try_to_take()
    commit_with_delta_log(folder, "old job")
    assert lost.wait(60)
    with pytest.raises(LakeflowError, match="taken over"):
        lease.release()
    assert folder.names() == ["_delta_log"]
