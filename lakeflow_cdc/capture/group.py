"""Turns a segment of the log into a group of messages, or a part of one, and into the checkpoint that follows."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import pyarrow as pa

from lakeflow_cdc.model.log.bounds import bounds_of
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.log.segment import MAJOR, MINOR, REMOVALS, UNCHANGED, Lacking, Segment
from lakeflow_cdc.model.schema.table import OP
from lakeflow_cdc.model.schema.text_columns import texts_in
from lakeflow_cdc.topic.messages import (
    MESSAGE_BYTES,
    CascadeTrackingHeader,
    Checkpoint,
    GapHeader,
    Header,
    Heartbeat,
    ParentChangesHeader,
    RowsHeader,
    SchemaChangeHeader,
    encode_rows,
    encode_statements,
)

_ROOM_FOR_A_HEADER = 16_000


def messages_of(
    segment: Segment, before: Checkpoint, complete_through: datetime, largest_message: int
) -> tuple[list[tuple[Header, bytes]], Checkpoint]:
    """Return the segment's messages and the next checkpoint.

    A heartbeat ends them, unless a transaction is unfinished.
    """
    messages: list[tuple[Header, bytes]] = []
    after = before.after

    def group_fields() -> dict[str, Any]:
        return {"after": after, "index": before.index + len(messages)}

    for gap in segment.gaps:  # first, so that a table halts for the DDL itself and not for the rows after it
        messages.append((GapHeader(**group_fields(), gap=gap), b""))
    for schema_change in segment.schema_changes:
        messages.append((SchemaChangeHeader(**group_fields(), schema_change=schema_change), b""))
    for table, since in segment.cascades_since.items():
        messages.append((CascadeTrackingHeader(**group_fields(), table=table, since=since), b""))
    room = min(MESSAGE_BYTES, largest_message - _ROOM_FOR_A_HEADER)
    for changes in segment.changes:
        described = changes.declared.attached(changes.rows) if changes.declared else changes.rows
        for rows, details, value in _pieces(described, room):
            details |= {"fingerprint": changes.fingerprint, "bounds": bounds_of(rows, changes.key_names)}
            details |= {"hidden": changes.hidden, "key_id": changes.key_id, "lacking": _lacking(rows)}
            details["texts"] = texts_in(rows)
            messages.append((RowsHeader(**group_fields(), **details, table=changes.table), value))
    for parent_changes in segment.parent_changes:
        for rows, details, value in _pieces(parent_changes.rows, room):
            messages.append(
                (
                    ParentChangesHeader(
                        **group_fields(), **details, cause=parent_changes.cause, first=_position(rows, 0)
                    ),
                    value,
                )
            )
    index = before.index + len(messages)
    if not segment.end.delivered:
        heartbeat = Heartbeat(
            after=after,
            index=index,
            position=segment.end.position,
            complete_through=complete_through,
            timeline=before.epoch.timeline,
            periods=before.periods,
            held_back={
                reason: [name for name in segment.held_back if segment.held_back[name] == reason]
                for reason in set(segment.held_back.values())
            },
        )
        left = room - len(heartbeat.encode()) if segment.statements else room
        messages.append((heartbeat, encode_statements(segment.statements, left)))
        after, index = segment.end.position, 0
    return messages, before.model_copy(update={"cursor": segment.end, "after": after, "index": index})


def _pieces(table: pa.Table, room: int) -> Iterator[tuple[pa.Table, dict[str, Any], bytes]]:
    """Yield the rows, the header fields and the value of each message. No value exceeds `room` bytes."""
    for rows, value in encode_rows(table):
        starts = range(0, len(value), room)
        details = {"last": _position(rows, -1), "rows": rows.num_rows, "bytes": rows.nbytes // len(starts)}
        for piece, start in enumerate(starts):
            yield rows, details | {"piece": piece, "pieces": len(starts)}, value[start : start + room]


def _lacking(rows: pa.Table) -> Lacking:
    """Return which row images lack values that the source did not send."""
    if UNCHANGED not in rows.column_names:
        return ""
    ops = set(rows[OP].filter(rows[UNCHANGED].is_valid()).unique().to_pylist())
    return "new" if ops - set(REMOVALS) else "old" if ops else ""


def _position(rows: pa.Table, index: int) -> Position:
    return Position(rows[MAJOR][index].as_py(), rows[MINOR][index].as_py())
