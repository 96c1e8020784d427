"""What capture sends for a table whose part of a segment it cannot hide or encode."""

from dataclasses import replace

import pyarrow as pa
from pydantic import SecretStr

from lakeflow_cdc.capture.crash_counter import Crashes
from lakeflow_cdc.capture.isolation import encode_isolated
from lakeflow_cdc.capture.masking import SegmentMasker
from lakeflow_cdc.model.log.position import Cursor, Epoch
from lakeflow_cdc.model.log.segment import Changes, Segment
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.rules.inheritance import SourceRules
from lakeflow_cdc.rules.masking import Masker
from lakeflow_cdc.topic.messages import Checkpoint
from lakeflow_cdc.topic.positions import Positions
from tests.support.changes import NAME, PERIODS, TIME, at, images

OWN = Changes(NAME, "shape", ("k",), images((51, "c", 1, 0), (60, "c", 2, 0)))
OTHER = replace(OWN, table=TableName("shop", "other"))
SEGMENT = Segment((OWN, OTHER), (), Cursor(at(99)), TIME)


def test_nothing_of_a_masked_table_is_sent_while_its_definition_cannot_be_read():
    source = {"type": "mysql", "host": "h", "user": "u", "include": "*"}
    keys = {"version": 1, "name": "p", "sources": {"main": source}, "sink": {"path": "l"}}
    rules = SourceRules(load(keys | {"rules": [{"match": str(NAME), "columns": {"exclude": "v"}}]}), "main")
    segment_masker = SegmentMasker(
        rules, Masker(SecretStr("k"), lambda rows: rows), lambda _: 1 / 0, Positions(None, ())
    )
    segment_masker.learn({NAME: "k v", OTHER.table: "k v"})
    hidden = segment_masker.hide(SEGMENT)
    assert hidden.changes == (OTHER,)
    [gap] = hidden.gaps
    assert gap.touches(NAME)
    assert gap.position == at(60)
    assert "ZeroDivisionError" in gap.reason


def test_rows_that_cannot_be_encoded_become_a_gap_before_the_other_tables_rows():
    twice = OWN.rows.add_column(0, "_cdc_file", pa.array([1, 1]))
    before = Checkpoint(epoch=Epoch.first("server"), cursor=Cursor(at(50)), periods=PERIODS, after=at(50))
    messages, after = encode_isolated(replace(SEGMENT, changes=(replace(OWN, rows=twice), OTHER)), before, TIME, 10**6)
    gap, rows, _ = (header for header, _ in messages)
    assert gap.gap.touches(NAME)
    assert gap.gap.position == at(60)
    assert rows.table == OTHER.table
    assert after.after == at(99)


def test_progress_starts_the_count_of_deaths_over_but_a_fatal_table_stays_out_of_its_transaction():
    deaths = Crashes().at(Cursor(at(50)))
    for table in (None, None, "a", "b", "a", "a"):
        deaths = deaths.after_death(table).at(Cursor(at(50)))
    next_part = deaths.at(Cursor(at(50), delivered=9))
    assert next_part.is_fatal("a")
    assert next_part.is_suspect
    assert "b" not in next_part.tables
    assert next_part.at(Cursor(at(70))) == Crashes(str(at(70)))
