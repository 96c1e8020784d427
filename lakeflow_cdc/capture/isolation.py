"""Keeps an error in one table's part of a segment from ending capture. The part becomes a gap in that table."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime
from typing import TypeVar

import pyarrow as pa

from lakeflow_cdc.capture.group import messages_of
from lakeflow_cdc.model.error_policy import blame, cause_of
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.log.schema_change import SchemaChange
from lakeflow_cdc.model.log.segment import MAJOR, MINOR, Changes, Gap, ParentChanges, Segment
from lakeflow_cdc.telemetry.at_work import at_work_on, watcher
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log
from lakeflow_cdc.topic.messages import Checkpoint, Header

Part = TypeVar("Part", Changes, ParentChanges, SchemaChange)


def map_or_gap(parts: Iterable[Part], work: Callable[[Part], Part], gaps: list[Gap], failed: str) -> tuple[Part, ...]:
    """Return the result of `work` for each part.

    For a part that fails, add a gap to `gaps`, which apply then reports.
    """
    done = []
    for part in parts:
        try:
            with at_work_on(part.cause.table if isinstance(part, ParentChanges) else part.table):
                done.append(work(part))
        except Exception as error:
            if blame(error) != "table":
                raise
            log.debug("%s:", failed, exc_info=True)
            gaps.append(_gap_for(part, str(error) if isinstance(error, TableError) else f"{failed}: {cause_of(error)}"))
    return tuple(done)


def _gap_for(part: Changes | ParentChanges | SchemaChange, reason: str) -> Gap:
    if isinstance(part, SchemaChange):
        return Gap(part.position, reason, part.table.database, part.table.table)
    if isinstance(part, Changes):  # the cascades that these changes cause are a separate part
        return Gap(_last(part.rows), reason, part.table.database, part.table.table, cascades=False)
    return Gap(_last(part.rows), reason, part.cause.table.database, part.cause.table.table, direct=False)


def encode_isolated(
    segment: Segment, before: Checkpoint, complete_through: datetime, largest_message: int
) -> tuple[list[tuple[Header, bytes]], Checkpoint]:
    """Like `messages_of`, but turn a part that cannot be encoded into a gap.

    The parts are tried one by one only if the whole segment fails, or if capture has been dying at this position.
    """

    def whole(segment: Segment) -> tuple[list[tuple[Header, bytes]], Checkpoint]:
        for changes in segment.changes:
            failpoint("capture.encode", table=changes.table)
        messages, checkpoint = messages_of(segment, before, complete_through, largest_message)
        for header, _ in messages:
            header.encode()  # or a bad header would first fail inside the Kafka transaction
        return messages, checkpoint

    def alone(part: Part) -> Part:
        whole(
            Segment(
                changes=(part,) if isinstance(part, Changes) else (),
                gaps=(),
                end=segment.end,
                complete_through=None,
                parent_changes=(part,) if isinstance(part, ParentChanges) else (),
                schema_changes=(part,) if isinstance(part, SchemaChange) else (),
            )
        )
        return part

    try:
        if not watcher.get():
            return whole(segment)
    except Exception as error:
        if blame(error) != "table":
            raise
    gaps, failed = list(segment.gaps), "Capture could not encode its changes"
    changes = map_or_gap(segment.changes, alone, gaps, failed)
    parent_changes = map_or_gap(segment.parent_changes, alone, gaps, failed)
    schema_changes = map_or_gap(segment.schema_changes, alone, gaps, failed)
    return whole(
        replace(
            segment, changes=changes, parent_changes=parent_changes, schema_changes=schema_changes, gaps=tuple(gaps)
        )
    )


def _last(rows: pa.Table) -> Position:
    """Return the last row's position. Our columns follow the table's own, which may have the same names."""
    return Position(*(rows[rows.schema.get_all_field_indices(name)[-1]][-1].as_py() for name in (MAJOR, MINOR)))
