"""Lists the live files of an Iceberg table through Spark, for the plan of a compaction."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lakeflow_cdc.lake.files.table import StoredFile
from lakeflow_cdc.lake.iceberg.manifests import DATA, PATH_ID
from lakeflow_cdc.model.schema.table import COMMITTED_AT
from lakeflow_cdc.model.text.spark_sql import quote

if TYPE_CHECKING:
    from pyspark.sql import Row

_AS_BOUND = {
    **dict.fromkeys(("int", "bigint", "decimal", "string", "binary"), "{}"),
    "date": "UNIX_DATE({})",
    "timestamp": "UNIX_MICROS({})",
    "timestamp_ntz": "TIMESTAMPDIFF(MICROSECOND, TIMESTAMP_NTZ '1970-01-01 00:00:00', {})",
}


@dataclass(frozen=True)
class FileListing:
    """The live data files of a table."""

    partitions: dict[str, list[StoredFile]]  # Each file's name is its path.
    first_column: tuple[str, str]  # the name and lake type of the column that orders the table first
    latest: Mapping[str, int]  # the greatest `_cdc_committed_at` of each file that has one
    stray_share: float  # the share of the delete files that do not refer to exactly one live data file


def list_files(
    run: Callable[[str], "list[Row]"],
    sql_name: str,
    lake_types: Mapping[str, str],
    order: Sequence[str],
    is_partitioned: bool,
) -> FileListing:
    def bound(name: str, side: str) -> str:
        form = _AS_BOUND.get(lake_types.get(name, "").partition("(")[0], "NULL")
        return form.format(f"readable_metrics.{quote(name)}.{side}_bound")

    least, greatest = (f"{side}_bounds[{PATH_ID}]" for side in ("lower", "upper"))
    selected = [
        *("content", "file_path", "file_size_in_bytes", "record_count"),
        f"{'TO_JSON(partition)' if is_partitioned else repr('')} AS partition",
        f"COALESCE(referenced_data_file, IF({least} = {greatest}, CAST({least} AS STRING), NULL)) AS data_file",
        f"{bound(COMMITTED_AT, 'upper')} AS latest",
        *(f"{bound(name, side)} AS {side}{index}" for index, name in enumerate(order) for side in ("lower", "upper")),
    ]
    rows = run(f"SELECT {', '.join(selected)} FROM {sql_name}.files")
    data, deletes = [row for row in rows if row.content == DATA], [row for row in rows if row.content != DATA]
    deleted, partitions = Counter[str](), defaultdict(list)
    for row in deletes:
        deleted[row.data_file] += row.record_count
    for row in data:
        pairs: dict[str, Any] = {
            name: (_hashable(row[f"lower{index}"]), _hashable(row[f"upper{index}"])) for index, name in enumerate(order)
        }
        bounds = {name: pair for name, pair in pairs.items() if None not in pair}
        deleted_rows = min(deleted[row.file_path], row.record_count)
        partitions[row.partition].append(
            StoredFile(row.file_path, row.file_size_in_bytes, bounds, row.record_count, deleted_rows)
        )
    live = {row.file_path for row in data}
    return FileListing(
        dict(partitions),
        next(((name, lake_types[name]) for name in order), ("", "")),
        {row.file_path: row.latest for row in data if row.latest is not None},
        sum(row.data_file not in live for row in deletes) / max(len(deletes), 1),
    )


def _hashable(value: object) -> object:
    return bytes(value) if isinstance(value, bytearray) else value
