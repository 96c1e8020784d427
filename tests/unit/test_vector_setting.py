"""Which Delta tables have deletion vectors, and what is said of the others."""

import pytest

from lakeflow_cdc.lake.delta.vector_setting import default_for, rewrite_warning
from lakeflow_cdc.lake.protocol import TableStats
from lakeflow_cdc.model.names import TableName, rejects_of
from lakeflow_cdc.model.schema.layout import Layout
from tests.support.changes import SCHEMA
from tests.support.places import open_place

KEY, FEATURE = "delta.enableDeletionVectors", "delta.feature.deletionVectors"
ON, OFF = {KEY: "true"}, {KEY: "false"}


def test_new_table_has_them_unless_it_is_ruled_out_or_the_pipelines_own(tmp_path):
    lake = open_place(None, "delta", tmp_path).lake
    usual, ruled, rejects, metadata_table = map(
        lake.table, (*(TableName("d", name) for name in "ab"), rejects_of("d"), TableName("", "_cdc_x"))
    )
    for table, layout in ((usual, Layout()), (ruled, Layout(OFF)), (rejects, Layout())):
        table.create(SCHEMA, "copy", layout)
        assert table.layout_warning(layout) is None
    metadata_table.put(open_place(None, "delta", tmp_path).rows((1, 1, "r")), "_cdc_op", replace=False)
    assert [FEATURE in table.properties() for table in (usual, ruled, rejects, metadata_table)] == [
        True,
        False,
        False,
        False,
    ]


@pytest.mark.parametrize(
    "properties",
    [
        {"delta.enabledeletionvectors": "FALSE"},
        {"delta.compatibility.symlinkFormatManifest.enabled": "true"},
        {"delta.enableIcebergCompatV2": "true"},
        {"delta.minReaderVersion": "1"},
    ],
)
def test_property_for_older_readers_turns_off_the_default_and_the_warning(properties):
    assert (default_for(Layout(properties)), rewrite_warning({}, Layout(properties), None)) == ({}, None)


def test_other_properties_leave_the_default():
    assert default_for(Layout({"delta.enableChangeDataFeed": "true", "delta.enableIcebergCompatV2": "false"})) == ON


def test_warning_says_what_is_rewritten_until_the_table_has_them():
    unasked = rewrite_warning({"delta.minReaderVersion": "1"}, Layout(), TableStats(7, 33, 193_000_000))
    assert ("up to all 193.0 MB" in unasked.cause, KEY in unasked.fix) == (True, True)
    assert all("next maintenance" in rewrite_warning(held, Layout(ON), None).fix for held in ({}, OFF))
    assert [rewrite_warning(held, Layout(), None) for held in (ON, OFF)] == [None, None]
