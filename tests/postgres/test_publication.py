"""The product's own publication: what it takes in and out, and that it does the application no harm."""

import logging
from contextlib import closing

import pytest

from lakeflow_cdc.model.errors import SourceError, TransientError
from lakeflow_cdc.sources.postgres.client.connection import connect
from lakeflow_cdc.sources.postgres.position import publication
from lakeflow_cdc.sources.postgres.schema.catalog import describe_included
from tests.support.crashes import at

PARTITIONED = """
CREATE TABLE parted (id INT PRIMARY KEY, v INT) PARTITION BY RANGE (id);
CREATE TABLE leaf PARTITION OF parted FOR VALUES FROM (0) TO (100)
"""


@pytest.fixture
def align(db):
    """Aligns a new publication with the catalog as it is at the call."""
    with closing(connect(db.config)) as connection:
        publication.create_publication(connection, db.slot)
        yield lambda: publication.align(connection, db.config, describe_included(connection, db.config))


def published(db):
    tables = "pg_publication p JOIN pg_publication_rel ON prpubid = p.oid JOIN pg_class c ON c.oid = prrelid"
    return {name for (name,) in db.sql(f"SELECT relname FROM {tables} WHERE pubname = '{db.slot}'")}


def test_only_tables_with_a_replica_identity_are_published(db, align):
    db.sql(f"""
        {PARTITIONED};
        CREATE TABLE "a ""key"" %s $1" (id INT PRIMARY KEY);
        CREATE TABLE parent (id INT PRIMARY KEY, v INT); CREATE TABLE child () INHERITS (parent);
        CREATE TABLE whole (v INT); ALTER TABLE whole REPLICA IDENTITY FULL;
        CREATE TABLE deferred (id INT PRIMARY KEY DEFERRABLE, v INT);
        CREATE UNLOGGED TABLE unlogged (id INT PRIMARY KEY)""")
    assert align()
    assert published(db) == {'a "key" %s $1', "parent", "whole", "parted"}
    assert not align()
    db.sql("UPDATE child SET v = 1; UPDATE deferred SET v = 1")
    options = (
        f"SELECT puballtables, pubviaroot, to_jsonb(p)->>'pubgencols' FROM pg_publication p WHERE pubname = '{db.slot}'"
    )
    assert db.sql(options) in ([(False, False, None)], [(False, False, "s")])


def test_table_is_taken_out_for_its_identity_or_the_globs_but_not_for_a_policy(db, align):
    for table in ("keyless", "excluded", "guarded"):
        db.fill(table, 1)
    align()
    db.keys["exclude"] = [f"{db.name}.excluded"]
    db.sql("ALTER TABLE keyless DROP CONSTRAINT keyless_pkey")
    db.sql("ALTER TABLE guarded ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
    assert align()
    assert published(db) == {"guarded"}
    db.sql("UPDATE keyless SET v = 1")


@pytest.mark.parametrize(
    ("ddl", "expected"),
    [
        ("ALTER TABLE t DROP CONSTRAINT t_pkey", {"parted"}),
        ("ALTER TABLE t RENAME TO gone; CREATE TABLE t (v INT)", {"parted"}),
        ("DROP TABLE t", {"parted"}),
        ("ALTER TABLE t SET UNLOGGED", {"parted"}),
        ("ALTER TABLE leaf REPLICA IDENTITY NOTHING", {"t"}),
    ],
)
def test_ddl_just_before_the_lock_keeps_the_table_out(db, align, ddl, expected):
    db.sql(f"CREATE TABLE t (id INT PRIMARY KEY); {PARTITIONED}")
    with at("publication.altering", lambda **_: db.sql(ddl), when=lambda oids: len(oids) == 2):
        align()
    assert published(db) == expected


def test_under_the_lock_writers_pass_and_ddl_waits(db, align):
    db.sql(f"CREATE TABLE t (id INT PRIMARY KEY); {PARTITIONED}")

    def meanwhile(**_):
        db.sql("SET lock_timeout = '10ms'; INSERT INTO t VALUES (1); INSERT INTO parted VALUES (1)")
        for table in ("t", "leaf"):
            with pytest.raises(Exception, match="lock timeout"):
                db.sql(f"SET lock_timeout = '10ms'; ALTER TABLE {table} REPLICA IDENTITY NOTHING")

    with at("publication.locked", meanwhile):
        assert align()


@pytest.mark.parametrize(("locked", "busy"), [("t", "t"), ("leaf", "parted")])
def test_busy_table_holds_up_no_other_and_is_published_later(db, align, locked, busy, caplog):
    db.sql(f"CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE written (id INT PRIMARY KEY); {PARTITIONED}")
    with db.connect() as other, other.transaction():
        other.execute(f"LOCK TABLE {locked}; INSERT INTO written VALUES (1)")
        assert align()
        assert published(db) == {"t", "written", "parted"} - {busy}
        assert not align()
    assert align()
    assert published(db) == {"t", "written", "parted"}
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.slow
def test_thousand_tables_take_ten_transactions(db, align):
    db.sql(";".join(f"CREATE TABLE t{number} (id INT PRIMARY KEY)" for number in range(1000)))
    with at("publication.altering", lambda **_: None) as transactions:
        align()
    assert (len(published(db)), len(transactions)) == (1000, 10)


def test_users_publication_is_never_altered(db, align):
    db.fill("t", 1)
    db.keys["publication"] = db.slot
    assert not align()
    assert published(db) == set()


def test_publication_that_is_gone_or_not_ours_or_altered_is_refused(db, align):
    db.sql(f"ALTER PUBLICATION {db.slot} SET (publish = 'insert')", user="cdc")
    with pytest.raises(SourceError, match=r"has been altered: it filters.* DROP PUBLICATION"):
        align()
    db.sql(f"ALTER PUBLICATION {db.slot} OWNER TO postgres", user="postgres")
    with pytest.raises(SourceError, match=r"belongs to postgres.* OWNER TO"):
        align()
    db.sql(f"DROP PUBLICATION {db.slot}", user="postgres")
    with pytest.raises(TransientError, match="was dropped"):
        align()
    db.sql(f"CREATE PUBLICATION {db.slot}")
    with pytest.raises(SourceError, match=r"has not made it\. Name it in `publication`"):
        align()
