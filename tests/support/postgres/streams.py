"""Reads a slot with no capture around it."""

from collections import Counter
from contextlib import closing, contextmanager

import numpy as np
import pyarrow as pa

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.postgres.client.connection import connect, quote
from lakeflow_cdc.sources.postgres.position import lsn
from lakeflow_cdc.sources.postgres.schema.catalog import describe
from lakeflow_cdc.sources.postgres.stream.batch import Layout, Relation
from lakeflow_cdc.sources.postgres.stream.gathering import Gatherer
from lakeflow_cdc.sources.postgres.stream.tuples import decode_changes
from lakeflow_cdc.sources.postgres.stream.wire import ReplicationStream
from lakeflow_cdc.waiting import wait_until


def make_slot(db, tables="t"):
    """Publish the tables, and return the new slot's LSN."""
    db.sql(f"CREATE PUBLICATION {quote(db.config.publication_name)} FOR TABLE {tables}")
    [(text,)] = db.sql(f"SELECT lsn::text FROM pg_create_logical_replication_slot('{db.slot}', 'pgoutput')", user="cdc")
    return lsn.parse(text)


def slot_state(db):
    """The slot's confirmed LSN, and the process that has it."""
    query = f"SELECT confirmed_flush_lsn::text, active_pid FROM pg_replication_slots WHERE slot_name = '{db.slot}'"
    [(text, pid)] = db.sql(query)
    return lsn.parse(text), pid


def flushed(db):
    return lsn.parse(db.sql("SELECT pg_current_wal_flush_lsn()::text")[0][0])


@contextmanager
def gathering(db, start, delivered=0):
    with closing(ReplicationStream(db.config, None, start)) as stream:
        yield stream, Gatherer(stream, start, delivered)


def until(gatherer, end):
    """The stretches that have changes, up to that LSN."""
    stretches = []

    def has_reached():
        stretches.append(gatherer.next())
        return stretches[-1].reached >= end and not stretches[-1].delivered

    assert wait_until(has_reached, every=0, timeout=60)
    return [stretch for stretch in stretches if len(stretch.batch)]


def read(db, start, delivered=0):
    with gathering(db, start, delivered) as (_, gatherer):
        return until(gatherer, flushed(db))


def described(db, name="t"):
    with closing(connect(db.config)) as connection:
        return describe(connection, db.config, TableName(db.name, name))


def layout_by_name(relation, table, missing=None):
    places = {column.name: index for index, column in enumerate(relation.columns)}
    return Layout(tuple(places.get(column.name) for column in table.columns), (missing,) * len(table.columns))


def decoded(stretches, table, key_names=("id",), missing=None):
    """The row images of the stretches, whose rows must all be of that table."""
    parts = []
    for batch in (stretch.batch for stretch in stretches):
        relations = {number: each for number, each in enumerate(batch.subjects) if isinstance(each, Relation)}
        layouts = {number: layout_by_name(relation, table, missing) for number, relation in relations.items()}
        if len(rows := batch[np.flatnonzero(np.isin(batch.subject_numbers, list(relations)))]):
            parts.append(decode_changes(rows, table, layouts, key_names, None, Counter()))
    return pa.concat_tables(parts, promote_options="default")
