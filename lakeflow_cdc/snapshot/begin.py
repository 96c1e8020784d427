"""Finds the tables that need a copy, and begins one for each."""

import uuid
from collections.abc import Mapping

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control import Control
from lakeflow_cdc.lake.claims import require_free
from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.model.chunks import Copy
from lakeflow_cdc.model.errors import LakeflowError, TableError
from lakeflow_cdc.model.layout import Layout
from lakeflow_cdc.model.spark_errors import gist
from lakeflow_cdc.model.state import Copied, recopy_advice
from lakeflow_cdc.model.tables import SourceTable
from lakeflow_cdc.rules.matching import layout_of
from lakeflow_cdc.snapshot.plan import rows_per_chunk
from lakeflow_cdc.sources.protocol import Session
from lakeflow_cdc.telemetry.logs import warn_of_stop
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.messages import Start


def begin_copies(
    config: PipelineConfig, sessions: Mapping[str, Session], topics: Mapping[str, Topic], lake: Lake, control: Control
) -> None:
    """A table needs one if it has none, or if its target has been removed."""
    known = control.copies.read()
    included = [SourceTable(source, name) for source, session in sessions.items() for name in session.tables()]
    begun, refused, offsets = [], [], {}
    for table in included:
        session, target = sessions[table.source], lake.table(table.name)
        before = known.get(table, Copied(None))
        if before.copy and target.exists():
            continue
        try:
            reader = session.table(table.name)
            require_free(table, reader.schema, layout_of(config.rules, table), target, included)
        except TableError as error:
            if str(error) != before.stopped:
                warn_of_stop(table, str(error))
                refused.append((table, str(error)))
            continue
        if table.source not in offsets:
            offsets[table.source] = _start_topic(topics[table.source], session)
        size = session.size(table.name)
        chunks = size.rows // rows_per_chunk(config.snapshot.chunk_rows, size) + 1
        number = before.copy.number + bool(before.copy.chunks) if before.copy else 1
        begun.append(
            Copy(table, str(uuid.uuid4()), number, reader.schema, session.server, offsets[table.source], chunks)
        )
    # A table that is gone from both sides leaves nothing to report.
    absent = (table for table in known.keys() - included if config.includes(table))
    forgotten = [table for table in absent if not known[table].copy or not lake.table(table.name).exists()]
    # Recorded first: a target that no record names would look like someone else's.
    control.copies.record(begun=begun, stopped=refused, forgotten=forgotten)
    for copy in begun:
        if reason := _create(copy, layout_of(config.rules, copy.table), lake, control):
            if reason != known.get(copy.table, Copied(None)).stopped:
                warn_of_stop(copy.table, reason)
            control.copies.record(stopped=[(copy.table, reason)])


def _create(copy: Copy, layout: Layout, lake: Lake, control: Control) -> str | None:
    """Return why it failed. With no target, the table is begun again the next time."""
    target = lake.table(copy.table.name)
    try:
        with control.locks.table(copy.table):
            target.create(copy.schema, copy.id, layout)
    except LakeflowError:  # such as a Spark that does not start, which is no fault of this table
        raise
    except Exception as error:  # Spark's, the catalog's or the store's
        cause = f"It cannot be made at {target.place}: {gist(str(error)).rstrip('.')}."
        return recopy_advice(cause, target.place) if target.exists() else f"{cause} Check its rules, and the sink."
    return None


def _start_topic(topic: Topic, session: Session) -> int:
    """Make sure that capture begins before any watermark, and return where in the topic a new copy can begin."""
    start = Start(server=session.server, position=session.position())
    checkpoint = topic.started(start, session.definitions).checkpoint
    return checkpoint.heartbeat_offset if checkpoint else 0
