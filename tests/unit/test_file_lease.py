"""The jobs' locks with state in a volume, where two machines share the state and nothing else."""

from threading import Event

import pytest

from lakeflow_cdc import LakeflowError
from lakeflow_cdc.control.locking import renewal
from lakeflow_cdc.control.locking.file_lease import FileLease
from lakeflow_cdc.control.locking.locks import Locks
from lakeflow_cdc.storage.folder import Folder
from tests.support.crashes import at
from tests.support.pipelines import wait_for


def test_job_on_another_machine_is_kept_out_until_the_first_ends(tmp_path):
    first, second = (Locks(tmp_path / name, Folder(str(tmp_path / "state")), False) for name in "ab")
    with first.job("apply", Event()) as held, second.job("apply", Event(), wait=False) as also:
        assert (held, also) == (True, False)
    with second.job("apply", Event(), wait=False) as held:
        assert held


def test_of_two_that_both_saw_it_free_only_one_gets_it(tmp_path):
    first, second = (FileLease(Folder(str(tmp_path)), Event()) for _ in range(2))
    taken = []
    with at("lease.announce", lambda **_: taken.append(first.try_to_take()), lambda lease: lease is second):
        assert not second.try_to_take()
    assert taken == [True]
    first.release()
    assert list(tmp_path.iterdir()) == []


def test_paused_holder_is_waited_out_and_told_when_it_wakes(tmp_path, monkeypatch):
    monkeypatch.setattr(renewal, "LEASE_SECONDS", 0.2)
    lost, woken = Event(), Event()
    paused, newcomer = FileLease(Folder(str(tmp_path)), lost), FileLease(Folder(str(tmp_path)), Event())
    monkeypatch.setattr(paused._released, "wait", lambda _: not woken.wait())
    assert paused.try_to_take()
    assert not newcomer.try_to_take()
    wait_for(newcomer.try_to_take)
    woken.set()
    assert lost.wait(60)
    with pytest.raises(LakeflowError, match="taken over"):
        paused.release()
    held = set(tmp_path.iterdir())
    wait_for(lambda: set(tmp_path.iterdir()) - held)  # it is renewed
    newcomer.release()
