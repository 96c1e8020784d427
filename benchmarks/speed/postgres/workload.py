"""Changes with the shape of ../changes.sql, over any number of tables. Half of the tables are customers, half orders.

For each of the two kinds, a round has a transaction that inserts 1,000 rows, and one that updates 1,000. Each of those
is spread over all tables of the kind. Then come 500 one-row transactions for each round: 50% insert, 40% update, 10%
delete. The tables begin with the rows that the rounds update, so every row that they end with has changed.
"""

from dataclasses import dataclass

BULK_ROWS, SINGLE_ROWS = 1000, 500
ROUND_CHANGES = 2 * (2 * BULK_ROWS + SINGLE_ROWS)
# By kind: the key, and what an update in bulk and one of a single row set.
KINDS = {
    "customer": ("c_customer_sk", "c_last_review_date_sk = -i - 1", "c_current_addr_sk = -i - 1"),
    "orders": ("id", "amount = amount + 1, status = 'paid'", "amount = amount + 1, status = 'shipped'"),
}


@dataclass(frozen=True)
class Workload:
    schema: str
    pairs: int  # of tables. It must divide 500.
    changes: int

    @property
    def tables(self):
        return [table for kind in KINDS for table in self.tables_of(kind)]

    def tables_of(self, kind):
        return [f"{self.schema}.{kind}_{number}" for number in range(self.pairs)]

    def set_up(self, server):
        """Make the tables, and for each kind one more in the schema `<schema>_new`, which has the rows to insert."""
        server.sql(f"CREATE SCHEMA {self.schema}; CREATE SCHEMA {self.schema}_new")
        for kind, (key, *_) in KINDS.items():
            new, count = f"{self.schema}_new.{kind}", 2 * self._first_rows + self._rounds * SINGLE_ROWS
            server.sql(f"CREATE TABLE {new} AS SELECT * FROM bench.{kind}(1, {count})")
            server.sql(f"ALTER TABLE {new} ADD PRIMARY KEY ({key}); ANALYZE {new}")
            server.sql("; ".join(f"CREATE TABLE {table} (LIKE {new} INCLUDING ALL)" for table in self.tables_of(kind)))
            _repeat(server, self._rounds, self._inserts(kind, shift=0))

    def write(self, server):
        _repeat(server, self._rounds, [step for kind in KINDS for step in self._round(kind)])
        singles = [self._single(kind, number) for number in range(self.pairs) for kind in KINDS]
        _repeat(server, self._rounds * SINGLE_ROWS // self.pairs, singles)

    @property
    def _rounds(self):
        return self.changes // ROUND_CHANGES

    @property
    def _first_rows(self):
        return self._rounds * BULK_ROWS

    @property
    def _share(self):
        """How many of each 1,000 keys a table has."""
        return BULK_ROWS // self.pairs

    def _in_round(self, kind, number, shift):
        first = shift + number * self._share + 1
        return f"{KINDS[kind][0]} BETWEEN i * {BULK_ROWS} + {first} AND i * {BULK_ROWS} + {first + self._share - 1}"

    def _inserts(self, kind, shift):
        return [
            f"INSERT INTO {table} SELECT * FROM {self.schema}_new.{kind} WHERE {self._in_round(kind, number, shift)}"
            for number, table in enumerate(self.tables_of(kind))
        ]

    def _round(self, kind):
        updates = [
            f"UPDATE {table} SET {KINDS[kind][1]} WHERE {self._in_round(kind, number, 0)}"
            for number, table in enumerate(self.tables_of(kind))
        ]
        return [*self._inserts(kind, self._first_rows), "COMMIT", *updates, "COMMIT"]

    def _single(self, kind, number):
        table, (key, _, assignments), share = self.tables_of(kind)[number], KINDS[kind], self._share
        row = f"(i * 7919::bigint % {self._rounds * share})"  # one of the table's first rows, and another each time
        old_key = f"{row} / {share} * {BULK_ROWS} + {row} % {share} + {number * share + 1}"
        new_key = f"i * {self.pairs} + {2 * self._first_rows + number + 1}"
        return (
            f"IF i % 10 < 5 THEN INSERT INTO {table} SELECT * FROM {self.schema}_new.{kind} WHERE {key} = {new_key}; "
            f"ELSIF i % 10 < 9 THEN UPDATE {table} SET {assignments} WHERE {key} = {old_key}; "
            f"ELSE DELETE FROM {table} WHERE {key} = {old_key}; END IF; COMMIT"
        )


def _repeat(server, times, statements):
    """Run the statements so many times in the server, with the count in `i`. Each is planned once, by its key."""
    with server.connect() as connection:
        connection.execute("SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET jit = off")
        connection.execute(f"DO $$ BEGIN FOR i IN 0 .. {times - 1} LOOP {'; '.join(statements)}; END LOOP; END $$")
