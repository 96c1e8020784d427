"""What keeps a replaced job's late commits out of a control table in a catalog, or finds them in a Delta table."""

import uuid

import pyarrow as pa
import pytest

from lakeflow_cdc.control.tables.catalog_store import CatalogStore
from lakeflow_cdc.control.tables.stamps import Stamp
from lakeflow_cdc.lake.delta.path import DeltaFolderLake
from lakeflow_cdc.lake.delta.signatures import DeltaSignatures
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.storage.folder import Folder
from tests.support.changes import NAME, SCHEMA

pytestmark = pytest.mark.slow


def test_late_write_of_a_control_table_in_a_catalog_does_not_land(spark, tmp_path):
    name, stamp = f"t_{uuid.uuid4().hex}", Stamp(Folder(str(tmp_path)), "apply")
    old, new = (CatalogStore("default", name, [("n", pa.int64())], lambda: spark, stamp) for _ in range(2))
    old.fence = new.fence = lambda: None
    old.write([{"n": 1}], "overwrite")
    takeovers = [new.seal]
    old.fence = lambda: takeovers and takeovers.pop()()  # just after it has found that it may write
    old.write([{"n": 2}], "overwrite")
    new.write([{"n": 3}], "append")
    assert sorted(record["n"] for record in new.read()) == [1, 3]


def test_commit_that_has_taken_the_place_of_another_is_found(spark, tmp_path):
    lake = DeltaFolderLake(Folder(str(tmp_path)), lambda: spark)
    table, signatures = lake.table(NAME), DeltaSignatures(lake)
    table.create(SCHEMA, "copy", Layout())
    mark = {"version": 0}
    assert not signatures.is_overwritten(NAME, ["old"], mark)
    table.direct_writes().append([], "by the successor")
    assert not signatures.is_overwritten(NAME, ["paused"], mark)
    commit = next(tmp_path.rglob(f"{1:020}.json"))
    commit.write_text(commit.read_text().replace("successor", "paused job"))
    assert signatures.is_overwritten(NAME, ["paused"], mark)
