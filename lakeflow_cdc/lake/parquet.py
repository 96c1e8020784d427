"""Writes a data file with pyarrow, which costs far less than handing the rows to Spark's writer."""

import json
import uuid
from collections.abc import Iterable
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq

from lakeflow_cdc.lake.protocol import DataFile
from lakeflow_cdc.storage.folder import Folder

_LONGEST_TEXT = 256


def write_file(folder: Folder, batches: Iterable[pa.Table]) -> DataFile | None:
    remaining = (batch for batch in batches if batch.num_rows)
    first = next(remaining, None)
    if first is None:
        return None
    # A name of its own for each attempt: what a failed task wrote is never committed.
    name = f"part-{uuid.uuid4()}.snappy.parquet"
    footers: list[pq.FileMetaData] = []
    with folder.create_file(name) as file:
        with pq.ParquetWriter(
            file,
            first.schema,
            compression="snappy",
            store_schema=False,
            dictionary_pagesize_limit=1 << 16,  # so that a column of distinct values gives up its dictionary soon
            metadata_collector=footers,
        ) as writer:
            for batch in chain([first], remaining):
                writer.write_table(batch)
        size = file.tell()
    return DataFile(name, size, _statistics(footers[0]))


def _statistics(footer: pq.FileMetaData) -> str:
    """In Delta's form. A reader takes a missing limit as unknown."""
    least, greatest, nulls = {}, {}, {}
    for index in range(footer.num_columns):
        name = footer.schema.column(index).name
        groups = [footer.row_group(group).column(index).statistics for group in range(footer.num_row_groups)]
        if footer.schema.column(index).max_repetition_level:  # a vector's elements
            continue
        if any(group is None or not group.has_null_count for group in groups):
            continue
        nulls[name] = sum(group.null_count for group in groups)
        filled = [group for group in groups if group.num_values]
        if filled and all(group.has_min_max for group in filled):
            low, high = _limit(min(group.min for group in filled), 0), _limit(max(group.max for group in filled), 999)
            if low is not None and high is not None:
                least[name], greatest[name] = low, high
    return json.dumps({"numRecords": footer.num_rows, "minValues": least, "maxValues": greatest, "nullCount": nulls})


def _limit(value: object, micros_up: int) -> object:
    if isinstance(value, datetime):  # Delta keeps milliseconds
        if value.year == datetime.max.year:
            return None
        return (value + timedelta(microseconds=micros_up)).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, Decimal):  # JSON would hold a fraction inexactly
        return int(value) if value.as_tuple().exponent == 0 else None
    if isinstance(value, str):
        return value if len(value) <= _LONGEST_TEXT else None
    return value if type(value) is int else None
