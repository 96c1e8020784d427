"""Looks at a pipeline's slot, and acts on it as another program would."""

from contextlib import closing, contextmanager

from lakeflow_cdc.sources.postgres.stream.wire import ReplicationStream
from tests.support.pipelines import wait_for


def slots(db):
    return [name for (name,) in db.sql(f"SELECT slot_name FROM pg_replication_slots WHERE slot_name ~ '{db.name}'")]


def publications(db):
    return [name for (name,) in db.sql(f"SELECT pubname FROM pg_publication WHERE pubname ~ '{db.name}'")]


def of_slot(db, expression):
    return db.sql(f"SELECT {expression} FROM pg_replication_slots WHERE slot_name = '{db.slot}'")[0][0]


def when_idle(db, statement):
    """The server frees a slot a moment after its reader has gone."""
    wait_for(lambda: not of_slot(db, "active"), every=0.02)
    db.sql(statement, user="postgres")


def drop_slot(db):
    when_idle(db, f"SELECT pg_drop_replication_slot('{db.slot}')")


def advance_slot(db):
    when_idle(db, f"SELECT pg_replication_slot_advance('{db.slot}', pg_current_wal_flush_lsn())")


@contextmanager
def read_by_another(db):
    when_idle(db, "SELECT")
    with closing(ReplicationStream(db.config, None, 0)):
        yield


def catch_up(rig, **more):
    """Capture goes first, which spares the snapshot job its wait for a new epoch."""
    rig.pipeline(**more).capture(once=True)
    rig.pipeline(**more).run(once=True)


def copies(rig):
    """Compare the lake with the source, and return how many copies each table has had."""
    assert rig.differences() == []
    return {table: rig.copy(table).number for table in rig.db.tables()}
