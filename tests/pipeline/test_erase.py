"""`erase`."""

import pytest

from lakeflow_cdc import LakeflowError
from tests.support.sinks import both_formats
from tests.support.traces import files_with


@both_formats
def test_erase_leaves_no_trace_of_a_deleted_row_and_keeps_the_rest(rig):
    db = rig.db
    db.fill("t", 3, "id INT PRIMARY KEY, name VARCHAR(20), v INT", "n, ELT(n, 'Zed', 'Ann', 'Bo'), 0")
    targets = [{"target": f"{db.name}.{mode}", "mode": mode} for mode in ("mirror", "soft_delete", "history", "append")]
    properties = (
        {"delta.enableChangeDataFeed": True, "delta.enableDeletionVectors": True} if rig.sink == "delta" else {}
    )
    targets[2] |= {"table_properties": properties}
    views = [{"target": f"{db.name}.names", "sql": f"SELECT DISTINCT name FROM {db.name}.history"}]
    pipeline = rig.pipeline(rules=[{"match": f"{db.name}.t", "target": targets}], views=views)
    pipeline.run(once=True)
    db.sql("UPDATE t SET v = 1; UPDATE t SET name = 'Zed again' WHERE id = 1; DELETE FROM t WHERE id IN (1, 3)")
    pipeline.run(once=True)
    assert files_with("'Zed", rig.folder)
    with pytest.raises(LakeflowError, match="UNRESOLVED_COLUMN"):
        pipeline.erase(f"{db.name}.t", where="absent = 1")
    found = pipeline.erase(f"{db.name}.t", where="name IN ('Zed again', 'Ann')")
    assert [(one.target.partition(".")[2], one.rows, one.still_in_source, one.left) for one in found.tables] == [
        ("append", 4, 1, ()),
        ("history", 3, 1, ()),
        ("mirror", 0, 1, ()),
        ("soft_delete", 1, 1, ()),
        ("names", 0, 0, ()),
    ]
    assert found.kafka_keeps_until
    assert [file for text in ("'Zed", '"Zed', "Zed again") for file in files_with(text, rig.folder)] == []
    assert rig.rows("names", "name") == [("Ann",), ("Bo",)]
    assert pipeline.sql(f"SELECT COUNT(*) AS n FROM {db.name}.history", consistent=True).to_pylist() == [{"n": 4}]
    db.sql("UPDATE t SET v = 2")
    assert {(one.state, one.copies) for one in pipeline.run(once=True).tables} == {("live", 1)}
    assert rig.rows("history", "id", "v") == [(2, 0), (2, 1), (2, 2), (3, 0), (3, 1)]
