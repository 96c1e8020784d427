"""The process that a local Spark forks its Python tasks from. Spark's own leaves each of them seconds of importing."""

import gc
import re
import sys
from importlib import import_module
from importlib.machinery import PathFinder

_SPARK_ARCHIVE = re.compile(r"/(pyspark\.zip|py4j-[^/]*\.zip|spark-core[^/]*\.jar)$")
_FOR_TASKS = (
    "pyspark.worker",
    "lakeflow_cdc.apply.merge.arrow",
    "lakeflow_cdc.snapshot.read.wave",
    "lakeflow_cdc.sources",
)


def main() -> None:
    # An archive has no compiled code, and its whole list of files is read again before every task.
    plain = [path for path in sys.path if not _SPARK_ARCHIVE.search(path)]
    if all(PathFinder.find_spec(name, plain) for name in ("pyspark", "py4j")):
        sys.path[:] = plain
        sys.path_importer_cache.clear()
    for name in _FOR_TASKS:
        import_module(name)
    gc.freeze()  # Spark collects after every task
    import_module("pyspark.daemon").manager()


if __name__ == "__main__":
    main()
