"""One schema on the test server. It stands where `Database` does for MySQL."""

import os
import subprocess
from dataclasses import dataclass, field

from lakeflow_cdc.local.postgres import DATABASE, LocalPostgres
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.sources.postgres.client.connection import quote
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.registry import open_source
from tests.support.postgres import oracle


@dataclass
class PostgresSchema:
    server: LocalPostgres
    name: str
    rules: dict = field(default_factory=dict)  # by a table's name
    keys: dict = field(default_factory=dict)  # more keys of the source

    @classmethod
    def create(cls, server, name):
        server.sql(f"CREATE SCHEMA {name}")
        return cls(server, name)

    @property
    def slot(self):
        """Also the name of the product's publication. It is the default for a `Rig`."""
        return f"lakeflow_{self.name}_main"

    @property
    def settings(self):
        return self.server.source(f"{self.name}.*") | self.keys

    @property
    def config(self):
        return PostgresConfig(**{"slot": self.slot} | self.settings)

    @property
    def source(self):
        return open_source("main", self.config, self.rule)

    def rule(self, name):
        return self.rules.get(name.table, TableRule())

    def connect(self, **options):
        return self.server.connect(self.name, **options)

    def sql(self, script, **options):
        """As one transaction, under the role that owns the tables."""
        return self.server.sql(script, self.name, **options)

    def play(self, script, user="app"):
        """Through psql, which sends each statement by itself."""
        login = f"host=127.0.0.1 port={self.server.port} user={user} dbname={DATABASE} client_encoding=UTF8"
        secret = {"PGPASSWORD": self.server.password, "PGOPTIONS": f"-c search_path={self.name},public"}
        command = [self.server.programs / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", login]
        done = subprocess.run(command, input=script.encode(), capture_output=True, env=os.environ | secret)
        assert done.returncode == 0, done.stderr.decode()

    def fill(self, table, rows, columns="id INT PRIMARY KEY, v INT", values="n, 0"):
        self.sql(
            f"CREATE TABLE {table} ({columns}); INSERT INTO {table} SELECT {values} FROM generate_series(1, {rows}) n"
        )

    def tables(self):
        return list(oracle.tables(self.server, self.name))

    def differences(self, table, landed):
        return oracle.differences(self.server, self.name, table, landed)

    def position(self):
        with self.source.connect() as session:
            return session.position()

    def drop(self):
        """Drop the schemas, slots and publications that have its name in theirs."""
        with self.server.connect(user="postgres") as connection:

            def named(kind, column):
                query = f"SELECT {column} FROM {kind} WHERE strpos({column}, %s) > 0"
                return [name for (name,) in connection.execute(query, [self.name])]

            for slot in named("pg_replication_slots", "slot_name"):
                end = "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name = %s"
                connection.execute(end, [slot])
                if slot in named("(SELECT * FROM pg_replication_slots WHERE NOT temporary) slots", "slot_name"):
                    self.server.sql(f"DROP_REPLICATION_SLOT {slot} WAIT", user="postgres", replication="database")
            for publication in named("pg_publication", "pubname"):
                connection.execute(f"DROP PUBLICATION {quote(publication)}")
            connection.execute("SET lock_timeout = '10s'")
            for schema in named("pg_namespace", "nspname"):
                connection.execute(f"DROP SCHEMA {quote(schema)} CASCADE")
