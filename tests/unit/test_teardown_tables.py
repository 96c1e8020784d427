"""Which tables `teardown` drops. An object store deletes file by file, so a crash may leave files with no owner."""

import shutil
from pathlib import Path

import pytest

from lakeflow_cdc.context import Context
from lakeflow_cdc.control.runs import RunLog
from lakeflow_cdc.control.teardown_record import Inventory, OwnedTable, TeardownRecord
from lakeflow_cdc.lake.adoption.mark import adoption_mark
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.schema.table import Column, KeyPart, TableSchema
from lakeflow_cdc.ops.teardown.results import Plan
from lakeflow_cdc.ops.teardown.tables import LakeTeardown
from lakeflow_cdc.pipeline_file import load

NAME, SCHEMA = TableName("shop", "orders"), TableSchema((Column("id", "int"),), (KeyPart("id"),))


def begun(sink, folder, *owners):
    source = {"type": "mysql", "host": "127.0.0.1", "user": "cdc", "include": "shop.*"}
    config = load({"version": 1, "name": "a", "sources": {"main": source}, "sink": {"format": sink, "path": folder}})
    context, record = Context.open(config, pytest.fail), TeardownRecord(RunLog.of(config))
    record.write(Inventory((OwnedTable("table", NAME, owners),), ("main",)))
    return context, record, Plan()


def test_table_whose_adoption_has_not_ended_stays(tmp_path):
    context, record, plan = begun("delta", tmp_path, "ours", mark := adoption_mark("a"))
    context.lake.table(NAME).create(SCHEMA, mark, Layout())
    LakeTeardown(context, record, plan).add(record.read(), with_landed=True)
    assert plan.steps == []
    assert "waits to be adopted" in plan.left[0]


@pytest.mark.parametrize("sink", ["delta", "iceberg"])
@pytest.mark.parametrize(
    ("was_dropping", "is_replaced", "goes"), [(True, False, True), (False, False, False), (True, True, False)]
)
def test_files_with_no_owner_go_only_if_their_drop_had_begun(sink, was_dropping, is_replaced, goes, tmp_path):
    context, record, plan = begun(sink, tmp_path, "ours")
    (table := context.lake.table(NAME)).create(SCHEMA, "another" if is_replaced else "ours", Layout())
    (file := Path(table.location, "part-0.parquet")).touch()
    if not is_replaced:
        shutil.rmtree(file.with_name("_delta_log" if sink == "delta" else "metadata"))
    record.set_dropping(table.display_name if was_dropping else None)

    LakeTeardown(context, record, plan).add(record.read(), with_landed=True)
    for _, delete in plan.steps:
        delete()
    assert (file.exists(), len(plan.left)) == (not goes, not goes)
