"""What the parts need of PostgreSQL beyond `Bench`: checksums, and the server's own programs."""

import os
from dataclasses import dataclass
from functools import cache

from benchmarks.speed.bench import Bench


@dataclass(frozen=True)
class PostgresBench(Bench):
    changes: int

    def columns(self, table):
        """The name and the type of each column."""
        return self.server.sql(
            "SELECT attname, atttypid::regtype::text FROM pg_attribute "
            f"WHERE attrelid = '{table}'::regclass AND attnum > 0 ORDER BY attnum"
        )

    def digest(self, table, padded=False):
        """A number for each row, in Spark. PostgreSQL pads a CHAR for every reader."""
        return f"CAST(CONV(LEFT({self._hash(table)}, 8), 16, 10) AS BIGINT)"

    @cache  # noqa: B019
    def sums(self, table):
        """The count and the checksum of a table that no longer changes."""
        digest = f"('x' || LEFT({self._hash(table)}, 8))::bit(32)::bigint"
        return list(self.server.sql(f"SELECT COUNT(*), SUM({digest}) FROM {table}")[0])

    def _hash(self, table):
        return f"MD5(CONCAT_WS('|', {', '.join(name for name, _ in self.columns(table))}))"

    def client(self, program, *arguments):
        """The seconds of one of the server's own clients."""
        login = f"host=127.0.0.1 port={self.server.port} dbname=app user=cdc password={self.server.password}"
        return self._run(self.server.programs / program, "-d", login, *arguments)

    def settle(self):
        """Keeps the writing of the set-up's pages out of the times."""
        self.server.sql("CHECKPOINT", user="postgres")
        os.sync()
