"""Finds the tables that need a copy, and begins one for each."""

import uuid
from collections.abc import Mapping

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control import Control
from lakeflow_cdc.lake.claims import require_free
from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.model.chunks import Copy
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.state import Copied
from lakeflow_cdc.model.tables import SourceTable
from lakeflow_cdc.rules.layouts import layout_of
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
    # Recorded first: a target that no record names would look like someone else's.
    control.copies.record(begun=begun, stopped=refused)
    for copy in begun:
        with control.locks.table(copy.table):
            lake.table(copy.table.name).create(copy.schema, copy.id, layout_of(config.rules, copy.table))


def _start_topic(topic: Topic, session: Session) -> int:
    """Make sure that capture begins before any watermark, and return where in the topic a new copy can begin."""
    checkpoint = topic.started(Start(server=session.server, position=session.position())).checkpoint
    return checkpoint.heartbeat_offset if checkpoint else 0
