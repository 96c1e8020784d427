"""Measures what a batch costs as tables grow, age and multiply. Ends with 1 if a goal is missed, or a part fails.

python -m benchmarks.scale [--format delta|iceberg] [--share FRACTION] [PART ...]
"""

import sys
import tempfile
from pathlib import Path

from benchmarks import parts
from benchmarks.scale import by_age, by_number, by_size
from benchmarks.scale.bench import Bench
from lakeflow_cdc.local.mysql import TUNED, local_mysql

PARTS = {
    part.__name__: part
    for part in (
        by_size.integers,
        by_size.uuids,
        by_size.generated,
        by_size.spark_writer,
        by_age.wear,
        by_age.versions,
        by_number.many,
        by_number.steady,
    )
}
SETTINGS = [*TUNED, "--innodb-buffer-pool-size=3G", "--innodb-redo-log-capacity=2G"]


def options():
    parser = parts.parser_of(__doc__, PARTS)
    parser.add_argument("--share", type=float, default=1, help="of the rows, versions and minutes, for a short trial")
    chosen = parser.parse_args()
    if not 0.01 <= chosen.share <= 1:
        parser.error("--share must be from 0.01 to 1")
    return chosen


def main():
    chosen = options()
    with tempfile.TemporaryDirectory() as folder, local_mysql(Path(folder) / "mysql", settings=SETTINGS) as server:
        bench = Bench(server, Path(folder), chosen.format, chosen.share)
        return not parts.run(PARTS, chosen.parts, bench)


if __name__ == "__main__":
    sys.exit(main())
