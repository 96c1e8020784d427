"""`erase`."""

from dataclasses import replace

import pytest

from lakeflow_cdc import LakeflowError
from lakeflow_cdc.ops.erase import job as erasing
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.runtime.services import open_topics
from tests.support.crashes import crash_at, of_table
from tests.support.sinks import both_formats
from tests.support.traces import files_with, topics_have

FAMILY = """
CREATE TABLE customers (email VARCHAR(30) PRIMARY KEY, name VARCHAR(20));
CREATE TABLE addresses (id INT PRIMARY KEY, email VARCHAR(30), street VARCHAR(20),
    FOREIGN KEY (email) REFERENCES customers (email) ON DELETE CASCADE);
CREATE TABLE parcels (id INT PRIMARY KEY, address INT, label VARCHAR(20),
    FOREIGN KEY (address) REFERENCES addresses (id) ON DELETE CASCADE);
CREATE TABLE orders (id INT PRIMARY KEY, email VARCHAR(30), total INT,
    FOREIGN KEY (email) REFERENCES customers (email) ON DELETE SET NULL);
INSERT INTO customers VALUES ('ann@x', 'Ann'), ('bo@x', 'Bo'), ('zebedee@x', 'Zebedee');
INSERT INTO addresses VALUES (1, 'ann@x', 'Ann St'), (2, 'bo@x', 'Bo St'), (3, 'Zebedee@x', 'Zebedee St');
INSERT INTO parcels VALUES (1, 1, 'For Ann'), (2, 2, 'For Bo'), (3, 3, 'For Zebedee');
INSERT INTO orders VALUES (1, 'ann@x', 10), (3, 'zebedee@x', 30)
"""


def counts(found):
    return {
        erased.target.partition(".")[2]: (erased.deleted, erased.rows, erased.detached, erased.left)
        for erased in found.tables
    }


def every_file(folder):
    """The broker goes on writing its own."""
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and "kafka" not in str(file)}


@both_formats
def test_erase_leaves_no_trace_of_a_deleted_row_and_keeps_the_rest(rig, tmp_path_factory):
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
    assert [
        (erased.target.partition(".")[2], erased.rows, erased.still_in_source, erased.left) for erased in found.tables
    ] == [
        ("append", 4, 1, ()),
        ("history", 3, 1, ()),
        ("mirror", 0, 1, ()),
        ("soft_delete", 1, 1, ()),
        ("names", 0, 0, ()),
    ]
    assert found.kafka_keeps_until
    assert [file for text in ("'Zed", '"Zed', "Zed again") for file in files_with(text, rig.folder)] == []
    assert files_with("Zed", tmp_path_factory.getbasetemp() / "spark0", "log") == []
    assert rig.rows("names", "name") == [("Ann",), ("Bo",)]
    assert pipeline.sql(f"SELECT COUNT(*) AS n FROM {db.name}.history", consistent=True).to_pylist() == [{"n": 4}]
    db.sql("UPDATE t SET v = 2")
    assert {(table.state, table.copies) for table in pipeline.run(once=True).tables} == {("live", 1)}
    assert rig.rows("history", "id", "v") == [(2, 0), (2, 1), (2, 2), (3, 0), (3, 1)]


@pytest.mark.slow
@both_formats
def test_erase_follows_cascades_and_leaves_nothing_in_the_state(rig):
    db = rig.db
    db.sql(FAMILY)
    rules = [{"match": f"{db.name}.{name}", "mode": "history"} for name in ("parcels", "orders")]
    rig.usual = {"rules": rules, "kafka": {}, "snapshot": {"chunk_rows": 1}}
    pipeline, config = rig.pipeline(), load(rig.settings())

    def erase(table="customers", where="name = 'Zebedee'", **more):
        return erasing.erase(config, lambda: rig.spark, f"{db.name}.{table}", where, **more)

    with open_topics(config) as topics:
        pipeline.run(once=True)
        db.sql("DELETE FROM customers WHERE name <> 'Ann'")
        pipeline.run(once=True)
        for name in ("spark.log", "spark.old"):
            (config.local_folder / "logs" / name).write_text('WARN DeltaLog: "maxValues":{"name":"Zebedee"}')
        stray = rig.folder / "lake" / db.name / "customers" / "part-of-a-failed-task.parquet"
        stray.write_bytes(next(file for file in files_with("ebedee", stray.parent, "*.parquet")).read_bytes())
        places = {file.relative_to(config.local_folder).parts[0] for file in files_with("ebedee", config.local_folder)}
        assert places >= {"cascades", "control", "logs"}
        assert topics_have("ebedee", topics["main"])

        before, rehearsed = every_file(rig.folder), erase(dry_run=True)
        assert every_file(rig.folder) == before
        assert counts(rehearsed) == {
            "customers": (1, 0, 0, ()),
            "addresses": (1, 0, 0, ()),
            "orders": (0, 0, 1, ()),
            "parcels": (1, 1, 0, ()),
        }

        with crash_at("erase.remove_rows", when=of_table("parcels")):
            erase()
        found = erase()
        assert found.tables == tuple(replace(erased, detached=0) for erased in rehearsed.tables)
        assert (found.left, found.kafka_is_cleared) == ((), True)
        assert files_with("ebedee", rig.folder) == []
        assert not topics_have("ebedee", topics["main"])
        assert rig.rows("parcels", "label") == [("For Ann",), ("For Bo",)]
        assert rig.rows("orders", "id", "email", "total") == [(1, "ann@x", 10), (3, None, 30), (3, None, 30)]

        # Bo's address has gone with the old versions, so only its key still leads to the parcel.
        *_, rows, _, [note] = counts(erase("addresses", "street = 'Bo St'", dry_run=True))["parcels"]
        assert (rows, "cannot be told to match: 1. If some do, name that row by id alone" in note) == (0, True)
        assert counts(erase("addresses", "id = 2", dry_run=True))["parcels"] == (1, 1, 0, ())

        db.sql("UPDATE customers SET name = 'Anne'; DELETE FROM addresses; DROP TABLE orders")
        assert {(table.state, table.copies) for table in pipeline.run(once=True).tables} == {("live", 1)}
        assert rig.differences("customers", "addresses") == []
        assert counts(erase("orders", "total = 10", dry_run=True)) == {"orders": (1, 1, 0, ())}
