"""Turns a segment of the log into messages, and the checkpoint that follows them."""

from datetime import datetime

import pyarrow as pa

from lakeflow_cdc.model.bounds import bounds_of
from lakeflow_cdc.model.changes import FILE, OFFSET, Gap, Segment
from lakeflow_cdc.model.position import Position
from lakeflow_cdc.topic.messages import Checkpoint, GapHeader, Header, Heartbeat, RowsHeader, encode_rows

_ROOM_FOR_A_HEADER = 16_000


def messages_of(
    segment: Segment, before: Checkpoint, complete_through: datetime, largest_message: int
) -> tuple[list[tuple[Header, bytes]], Checkpoint]:
    messages: list[tuple[Header, bytes]] = []
    after = before.after

    def add_gap(gap: Gap) -> None:
        messages.append((GapHeader(after=after, index=before.index + len(messages), gap=gap), b""))

    for gap in segment.gaps:  # first, so that a table stops for the DDL itself and not for the rows after it
        add_gap(gap)
    for changes in segment.changes:
        for rows, value in encode_rows(changes.rows):
            if len(value) + _ROOM_FOR_A_HEADER > largest_message:
                reason = (
                    f"One of its rows takes {len(value):,} bytes compressed, and a message holds {largest_message:,}. "
                    "Raise the topic's max.message.bytes, and restart capture."
                )
                add_gap(Gap(_last_position(rows), reason, changes.table.database, changes.table.table))
                continue
            header = RowsHeader(
                after=after,
                index=before.index + len(messages),
                table=changes.table,
                fingerprint=changes.fingerprint,
                last=_last_position(rows),
                rows=rows.num_rows,
                bytes=rows.nbytes,
                bounds=bounds_of(rows, changes.key_names),
            )
            messages.append((header, value))
    index = before.index + len(messages)
    if not segment.end.delivered:
        heartbeat = Heartbeat(
            after=after,
            index=index,
            position=segment.end.position,
            complete_through=complete_through,
            server=before.server,
            carried=before.carried,
        )
        messages.append((heartbeat, b""))
        after, index = segment.end.position, 0
    return messages, before.model_copy(update={"cursor": segment.end, "after": after, "index": index})


def _last_position(rows: pa.Table) -> Position:
    return Position(rows[FILE][-1].as_py(), rows[OFFSET][-1].as_py())
