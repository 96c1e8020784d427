from dataclasses import replace
from itertools import permutations

import pytest

from lakeflow_cdc import LakeflowError
from lakeflow_cdc.control.control import open_control
from lakeflow_cdc.control.tables import applied, copies, store
from lakeflow_cdc.model.names import Route, SourceTable, TableName
from lakeflow_cdc.model.state.copy import RecopyHistory
from lakeflow_cdc.model.state.progress import Applied, Copied, Halt
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.rules.routing import rule_of
from lakeflow_cdc.storage.folder import Folder
from tests.support.changes import ROUTE, SCHEMA, TIME, at, copy_of
from tests.support.pipelines import wait_for

HALT = Halt("stop", "why", TIME, 2)


def copy_log(path):
    return copies.CopyLog(store.FolderStore(Folder(str(path)), copies.FIELDS))


def test_copy_is_rebuilt_from_its_records_and_a_later_one_replaces_it(tmp_path):
    copy, log = copy_of((5, 10, 10), (None, 20, 30)), copy_log(tmp_path)
    assert log.read() == {}
    log.record(begun=[copy])
    for copied in copy.chunks:
        log.record(chunks=[(copy, copied)])
    log.record(halted=[(ROUTE, HALT)], refused=[(ROUTE, "no")])
    assert copy_log(tmp_path).read() == {ROUTE: Copied(copy, HALT, "no")}
    again = replace(
        copy,
        id="again",
        number=2,
        chunks=copy.chunks[:1],
        recopy_history=RecopyHistory("why", ("copy",), (TIME,), 1),
        began_at=TIME,
        retention_seconds=9,
    )
    copy_log(tmp_path).record(begun=[again], chunks=[(again, again.chunks[0])])
    assert log.read() == {ROUTE: Copied(again)}

    log.trim()
    assert len(store.FolderStore(Folder(str(tmp_path)), copies.FIELDS).read()) == 2
    log.record(chunks=[(again, copy.chunks[1])])
    assert log.read() == {ROUTE: Copied(replace(again, chunks=copy.chunks))}


def test_chunks_that_do_not_join_up_halt_their_table_and_a_forgotten_table_is_gone(tmp_path):
    copy, log = copy_of((5, 10, 10), (9, 20, 20), (None, 30, 30)), copy_log(tmp_path)
    log.record(begun=[copy], chunks=[(copy, copied) for copied in copy.chunks[::2]])
    assert "do not join up" in log.read()[ROUTE].halt.reason
    log.record(forgotten=[ROUTE])
    assert log.read() == {}
    log.trim()
    assert log.read() == {}


class MemoryStore:
    def __init__(self):
        self.records = []

    def read(self):
        return self.records

    def write(self, records, mode):
        empty = dict.fromkeys(name for name, _ in copies.FIELDS)
        self.records = self.records * (mode == "append") + [empty | record for record in records]

    def vacuum(self):
        pass


def test_records_in_any_order_can_be_read_and_trimmed():
    old = copy_of((None, 10, 10))
    new = replace(old, id="new")
    writes = [
        {"begun": [old]},
        {"begun": [new], "chunks": [(new, new.chunks[0])]},
        {"chunks": [(old, old.chunks[0])]},
        {"halted": [(ROUTE, HALT)]},
        {"forgotten": [ROUTE]},
        {"refused": [(ROUTE, "no")]},
    ]
    for order in permutations(writes):
        log = copies.CopyLog(MemoryStore())
        for write in order:
            log.record(**write)
            before = log.read()
            log.trim()
            assert log.read() == before
    log = copies.CopyLog(MemoryStore())
    for write in writes[:3]:
        log.record(**write)
    assert log.read() == {ROUTE: Copied(new)}


@pytest.mark.parametrize(("kept", "files"), [("0 seconds", 1), ("10 minutes", 4)])
def test_applied_sheds_only_its_old_files(tmp_path, monkeypatch, kept, files):
    monkeypatch.setitem(store.PROPERTIES, "delta.deletedFileRetentionDuration", f"interval {kept}")
    log = applied.AppliedLog(store.FolderStore(Folder(str(tmp_path)), applied.FIELDS))
    for offset in range(4):
        log.write(tables := {ROUTE: Applied("copy", at(offset), 7, TIME, at(99), HALT, 3, SCHEMA, at(1), at(2))})
    wait_for(lambda: log.trim() or len(list(tmp_path.glob("*.parquet"))) == files, 10)
    assert log.read() == tables


def test_newer_format_is_refused(tmp_path):
    newer = store.FolderStore(Folder(str(tmp_path)), copies.FIELDS)
    newer.write([{"format_version": store.FORMAT_VERSION + 1}], "append")
    with pytest.raises(LakeflowError, match="newer lakeflow-cdc"):
        copy_log(tmp_path).read()


def test_standings_are_joined_once_until_a_control_table_changes(tmp_path):
    source = {"type": "mysql", "host": "127.0.0.1", "user": "unused", "include": "*"}
    settings = {"version": 1, "name": "shop", "sources": {"main": source}, "sink": {"path": str(tmp_path)}}
    control = open_control(load(settings), None, rule_of)
    copy = copy_of((None, 10, 10))
    control.copies.record(begun=[copy], chunks=[(copy, copy.chunks[0])])
    assert control.route_states()[ROUTE] is control.route_states()[ROUTE]
    control.copies.record(widened=[widened := copy.with_texts(["v"])])
    assert control.route_states()[ROUTE].copy.schema.texts == widened.schema.texts != ()
    control.applied.write({ROUTE: Applied(copy.id, at(20), 7)})
    assert control.route_states()[ROUTE].applied.position == at(20)
    control.requests.record([(copy, "resnapshot")])
    assert control.route_states()[ROUTE].asked


def test_record_of_one_route_leaves_the_state_of_another_as_it_is(tmp_path):
    source = {"type": "mysql", "host": "127.0.0.1", "user": "unused", "include": "*"}
    settings = {"version": 1, "name": "shop", "sources": {"main": source}, "sink": {"path": str(tmp_path)}}
    control, name = open_control(load(settings), None, rule_of), TableName("shop", "other")
    copy = copy_of((None, 10, 10))
    other = replace(copy, route=Route(SourceTable("main", name), name), id="other")
    control.copies.record(begun=[copy, other])
    before = control.route_states()
    control.copies.record(chunks=[(other, other.chunks[0])])
    assert control.route_states()[ROUTE] is before[ROUTE]
    assert control.route_states()[other.route].copy.finished


def test_reader_of_a_control_table_reads_only_what_was_appended_and_lists_nothing(tmp_path, monkeypatch):
    writer, reader, copy, opened = copy_log(tmp_path), copy_log(tmp_path), copy_of((None, 10, 10)), []
    for number in range(45):
        writer.record(refused=[(ROUTE, f"cause {number}")])
    assert reader.read()[ROUTE].refused == "cause 44"
    read_file = Folder.read_file
    monkeypatch.setattr(Folder, "read_file", lambda *given: opened.append(given[1]) or read_file(*given))
    for listing in ("names", "names_after"):
        monkeypatch.delattr(Folder, listing)
    writer.record(begun=[copy], chunks=[(copy, copy.chunks[0])])
    opened.clear()
    assert reader.read() == {ROUTE: Copied(copy)}
    assert sum(name.endswith(".parquet") for name in opened) == 1
