"""Measures speed on PostgreSQL beside the peers. Ends with 1 if a goal is missed, or a part fails.

python -m benchmarks.speed.postgres [--format delta|iceberg] [--rows ROWS] [--changes CHANGES] [PART ...]
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import parts
from benchmarks.speed.postgres import captures, copies
from benchmarks.speed.postgres.bench import PostgresBench
from benchmarks.speed.postgres.workload import ROUND_CHANGES
from lakeflow_cdc.local.broker import embedded_broker
from lakeflow_cdc.local.postgres import LOGICAL, local_postgres

PARTS = {part.__name__: part for part in (captures.changes, captures.spread, copies.copy)}
# The last four shorten the set-up, and keep the server's own upkeep out of the times.
SETTINGS = [*LOGICAL, "--shared_buffers=3GB", "--maintenance_work_mem=512MB"]
SETTINGS += ["--fsync=off", "--synchronous_commit=off", "--max_wal_size=16GB", "--autovacuum=off"]


def options():
    parser = parts.parser_of(__doc__, PARTS)
    parser.add_argument("--rows", type=int, default=10_000_000, help="to copy")
    parser.add_argument("--changes", type=int, default=1_000_000, help="to capture")
    chosen = parser.parse_args()
    if chosen.rows < 1 or chosen.changes < 1 or chosen.changes % ROUND_CHANGES:
        parser.error(f"--rows must be positive, and --changes a positive multiple of {ROUND_CHANGES}")
    return chosen


def prepared(server):
    """With the empty tables, and the password that the peers use."""
    server.sql((Path(__file__).parent / "tables.sql").read_text())
    server.sql("; ".join(f"ALTER ROLE {role} PASSWORD 'cdc'" for role in ("app", "cdc", "postgres")), user="postgres")
    return replace(server, password="cdc")


def main():
    chosen = options()
    with (
        tempfile.TemporaryDirectory() as folder,
        local_postgres(settings=SETTINGS) as server,
        embedded_broker((work := Path(folder)) / "kafka", work / "kafka.log") as broker,
    ):
        bench = PostgresBench(prepared(server), broker, None, work, chosen.format, chosen.rows, chosen.changes)
        return not parts.run(PARTS, chosen.parts, bench)


if __name__ == "__main__":
    sys.exit(main())
