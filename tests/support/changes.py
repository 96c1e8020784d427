"""Changes, copies and messages made by hand, for a table with an integer `k` and a value `v`."""

from datetime import UTC, datetime

import pyarrow as pa
from pydantic import SecretStr

from lakeflow_cdc.apply.read.decode import ChangeDecoder
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Route, Selection, SourceTable, TableName
from lakeflow_cdc.model.rules.masks import Mask
from lakeflow_cdc.model.schema.table import Column, KeyPart, TableSchema
from lakeflow_cdc.model.state.chunks import Chunk, CopiedChunk
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.rules.masking import Masker
from lakeflow_cdc.topic.messages import CapturePeriod

NAME = TableName("shop", "t")
TABLE = SourceTable("main", NAME)
ROUTE = Route(TABLE, NAME)
SCHEMA = TableSchema((Column("k", "int"), Column("v", "int")), (KeyPart("k"),))
EVERYTHING = Selection(("*",))
TIME = datetime(2025, 1, 1, tzinfo=UTC)


def at(offset):
    return Position(1, offset)


PERIODS = (CapturePeriod(since=at(0), selection=EVERYTHING),)


def decoder(chunks, schema=SCHEMA):
    return ChangeDecoder(schema, Mask(), Masker(SecretStr(""), lambda rows: rows), chunks)


def rows(*pairs):
    return pa.table({name: pa.array([pair[index] for pair in pairs], pa.int32()) for index, name in enumerate("kv")})


def images(*changes):
    """Each is the offset of its transaction, the operation, `k` and `v`."""
    table = rows(*(change[2:] for change in changes))
    cdc_columns = {
        "_cdc_op": pa.array([change[1] for change in changes], pa.string()),
        "_cdc_committed_at": pa.repeat(pa.scalar(TIME), len(changes)),
        "_cdc_file": pa.repeat(1, len(changes)),
        "_cdc_offset": pa.array([change[0] for change in changes], pa.int64()),
        "_cdc_sequence": pa.array(range(1, len(changes) + 1), pa.int64()),
    }
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | cdc_columns)


def copy_of(*chunks, schema=SCHEMA):
    """Each chunk is the key that ends it, its `replay_after` and its high watermark."""
    ends = [None, *(end and (str(end),) for end, _, _ in chunks)]
    copied = tuple(
        CopiedChunk(Chunk(number, ends[number], ends[number + 1]), 0, at(replay_after), at(high), at(replay_after))
        for number, (_, replay_after, high) in enumerate(chunks)
    )
    return Copy(ROUTE, "copy", 1, schema, "server", 0, len(copied), copied)
