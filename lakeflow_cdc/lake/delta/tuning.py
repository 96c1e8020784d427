"""Session settings that make Spark's work on Delta tables cheaper. The rows are the same with or without them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Lock
from typing import TYPE_CHECKING

from lakeflow_cdc.lake.sql.key_ranges import VALUES_IN_A_LIST
from lakeflow_cdc.lake.sql.session_settings import set_if_unset, suggest

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

MERGE_WRITES_VECTORS = "spark.databricks.delta.merge.deletionVectors.persistent"
_FOR_LOOKUPS = {
    # Spark skips a file's pages by their statistics, and by default a page has 20,000 rows.
    "parquet.page.row.count.limit": "2000",
    # Of a longer IN list, Parquet would look only at the least and the greatest value.
    "spark.sql.parquet.pushdown.inFilterThreshold": str(VALUES_IN_A_LIST),
}

_lock = Lock()
_running_merges: list[bool] = []  # whether each one's table is small
_sessions_without_vectors: "list[SparkSession]" = []


def tune_for_lookups(spark: "SparkSession") -> None:
    for key, value in _FOR_LOOKUPS.items():
        suggest(spark, key, value)


@contextmanager
def merging(spark: "SparkSession", is_small: bool) -> Iterator[None]:
    """Wrap each MERGE. A small table's files are rewritten, which takes far fewer Spark jobs than deletion vectors.

    Delta's switch holds for the whole session, so it is off only while every running MERGE is into a small table.
    No MERGE waits for another: a small one that overlaps a large one may write vectors.
    """
    try:
        with _lock:
            _running_merges.append(is_small)
            _switch_vectors(spark)
        yield
    finally:
        with _lock:
            _running_merges.remove(is_small)
            _switch_vectors(spark)


def _switch_vectors(spark: "SparkSession") -> None:
    if _running_merges and all(_running_merges):
        if set_if_unset(spark, MERGE_WRITES_VECTORS, "false"):
            _sessions_without_vectors.append(spark)
    else:
        for session in list(_sessions_without_vectors):
            with suppress(Exception):  # the session may have ended, and if not, the next MERGE tries again
                session.conf.unset(MERGE_WRITES_VECTORS)
                _sessions_without_vectors.remove(session)
