"""Counts what a local Spark reads from files."""

from contextlib import contextmanager


@contextmanager
def bytes_read(spark):
    """Yield a function that gives the bytes read within the block, once the block has ended."""

    def so_far():
        # Hadoop does not count vectored reads, so the block runs without them.
        found = spark._jvm.org.apache.hadoop.fs.FileSystem.getAllStatistics()
        return sum(statistics.getBytesRead() for statistics in found)

    spark.conf.set(vectored := "parquet.hadoop.vectored.io.enabled", "false")
    ends = [so_far()]
    try:
        yield lambda: ends[1] - ends[0]
    finally:
        ends.append(so_far())
        spark.conf.unset(vectored)
