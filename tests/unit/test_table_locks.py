"""The locks of the lake's tables, of which one round of apply holds thousands."""

import os
import subprocess
import sys

import pytest

from lakeflow_cdc.control.locking import range_lock
from lakeflow_cdc.control.locking.locks import Locks
from lakeflow_cdc.control.locking.range_lock import RangeLock
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.storage.folder import Folder

_TRY = """
import pathlib, runpy, sys
lock = runpy.run_path(sys.argv[1])["RangeLock"]
print(*(lock(pathlib.Path(sys.argv[2]), byte).acquire(blocking=False) for byte in range(3)))
"""


@pytest.fixture
def locks(tmp_path):
    return Locks(tmp_path / "locks", Folder(str(tmp_path / "state")))


def test_lock_keeps_out_the_same_process_only_for_its_own_table(locks):
    with locks.table(TableName("shop", "a")):
        refused = locks.table(TableName("shop", "a"))
        assert not refused.acquire(blocking=False)
        refused.release()
        assert not refused.acquire(blocking=False)
        with locks.table(TableName("shop", "b")):
            pass
    assert refused.acquire(blocking=False)
    refused.release()


def test_lock_keeps_out_another_process_while_others_come_and_go(tmp_path):
    path = tmp_path / "tables.lock"
    (tmp_path / "link").symlink_to(tmp_path)
    with RangeLock(path, 1):
        with RangeLock(tmp_path / "link" / path.name, 0):
            assert not RangeLock(tmp_path / "link" / path.name, 1).acquire(blocking=False)
        tried = subprocess.check_output([sys.executable, "-c", _TRY, range_lock.__file__, path], text=True)
    assert tried.split() == ["True", "False", "True"]
    left_by_the_dead = RangeLock(path, 2)
    assert left_by_the_dead.acquire(blocking=False)
    left_by_the_dead.release()


def test_thousands_of_locks_take_one_file_and_one_descriptor(locks):
    def descriptors():
        links = (os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))
        return sum(link.endswith("/tables.lock") and str(locks.folder) in link for link in links)

    held = [locks.table(TableName("shop", f"t{number}")) for number in range(2000)]
    assert all(lock.acquire(blocking=False) for lock in held)
    assert (descriptors(), len(list(locks.folder.iterdir()))) == (1, 1)
    for lock in held:
        lock.release()
    assert descriptors() == 0
