"""Spark's errors run to pages. This keeps the line that names the cause; the whole stays as `__cause__`."""

from collections.abc import Iterator
from contextlib import contextmanager

from lakeflow_cdc.model.errors import LakeflowError


@contextmanager
def spark_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error).__module__.partition(".")[0] not in ("pyspark", "py4j"):
            raise
        raise LakeflowError(f"Spark failed: {gist(str(error))}") from error


def gist(message: str) -> str:
    """The first line; or, if Python code failed inside Spark, the line that ends the last traceback."""
    tail = message.rpartition("Traceback (most recent call last):")[2]
    lines = [line for line in tail.splitlines() if line[:1].strip() and "An error occurred while calling" not in line]
    return lines[0].removeprefix(": ")[:1000] if lines else message.strip()[:1000]
