"""`run --sample` on a PostgreSQL that is not yet set up for replication."""

import shutil

import pytest

from lakeflow_cdc import Pipeline
from tests.support import sinks
from tests.support.postgres import servers
from tests.support.postgres.schema import PostgresSchema


@pytest.mark.slow
def test_sample_needs_no_logical_wal(spark, tmp_path):
    with servers.start("--wal_level=replica") as server:
        db = PostgresSchema.create(server, "shop")
        db.fill("t", 2000)
        db.fill("keyless", 700, "v int", "n")
        db.sql("ALTER TABLE keyless REPLICA IDENTITY FULL")
        settings = {"version": 1, "name": "trial", "sources": {"main": db.settings}}
        trial = Pipeline(settings | sinks.sink_settings("delta", tmp_path), spark).run(sample=500)
        try:
            landed = {
                table.table: (table.state, len(sinks.read_with_deltalake(table.location))) for table in trial.tables
            }
        finally:
            shutil.rmtree(trial.folder)
        assert landed == {"shop.t": ("live", 500), "shop.keyless": ("live", 500)}
        assert sorted(projection.rows for projection in trial.projections) == [700, 2000]
        assert db.sql("SELECT FROM pg_publication") == []
