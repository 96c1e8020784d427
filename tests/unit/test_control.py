from dataclasses import replace

import pytest

from lakeflow_cdc import LakeflowError
from lakeflow_cdc.control import store
from lakeflow_cdc.control.applied import AppliedLog
from lakeflow_cdc.control.copies import CopyLog
from lakeflow_cdc.model.state import Applied, Copied
from tests.support.changes import TABLE, TIME, at, copy_of


def test_copy_is_rebuilt_from_its_records_and_a_later_one_replaces_it(tmp_path):
    copy, log = copy_of((5, 10, 10), (None, 20, 30)), CopyLog(tmp_path)
    assert log.read() == {}
    log.record(begun=[copy])
    for copied in copy.chunks:
        log.record(chunks=[(copy, copied)])
    log.record(stopped=[(TABLE, "why")])
    assert CopyLog(tmp_path).read() == {TABLE: Copied(copy, "why")}
    again = replace(copy, id="again", number=2, chunks=())
    CopyLog(tmp_path).record(begun=[again])
    assert log.read() == {TABLE: Copied(again)}


def test_applied_is_read_back_whole_after_a_vacuum(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_VACUUM_EVERY", 2)
    for offset in range(4):
        tables = {TABLE: Applied("copy", at(offset), 7, TIME, at(99), "why")}
        AppliedLog(tmp_path).write(tables)
        assert AppliedLog(tmp_path).read() == tables


def test_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(store, "FORMAT_VERSION", store.FORMAT_VERSION + 1)
        CopyLog(tmp_path).record(stopped=[(TABLE, "why")])
    with pytest.raises(LakeflowError, match="newer lakeflow-cdc"):
        CopyLog(tmp_path).read()
