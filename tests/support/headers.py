"""A topic's headers, made by hand. Each function gives a maker for `topic`."""

from lakeflow_cdc.apply.plan.planner import next_step
from lakeflow_cdc.apply.read.header_index import HeaderIndex, Message
from lakeflow_cdc.model.log.cascades import Cause
from lakeflow_cdc.model.log.schema_change import SchemaChange
from lakeflow_cdc.model.log.segment import Gap
from lakeflow_cdc.topic.messages import GapHeader, Heartbeat, ParentChangesHeader, RowsHeader, SchemaChangeHeader
from tests.support.changes import NAME, PERIODS, SCHEMA, TIME, at


def rows(last, **more):
    details = {"table": NAME, "fingerprint": SCHEMA.fingerprint, "bounds": {"k": (last, last)}} | more
    return lambda **place: RowsHeader(**place, last=at(last), rows=1, bytes=100, **details)


def parent_changes(offset, table, event="delete", rows=1):
    details = {"cause": Cause(table, ("k",), event), "first": at(offset), "last": at(offset), "rows": rows, "bytes": 9}
    return lambda **place: ParentChangesHeader(**place, **details)


def gap(offset, table="t"):
    return lambda **place: GapHeader(**place, gap=Gap(at(offset), "DDL", "shop", table))


def schema_change(offset, **details):
    return lambda **place: SchemaChangeHeader(**place, schema_change=SchemaChange(at(offset), NAME, **details))


def beat(offset, timeline="server", periods=PERIODS):
    return lambda **place: Heartbeat(
        **place, position=at(offset), complete_through=TIME, timeline=timeline, periods=periods
    )


def topic(*makers):
    messages, after, index = [], at(0), 0
    for offset, make in enumerate(makers):
        header = make(after=after, index=index)
        messages.append(Message(offset, header))
        after, index = (header.position, 0) if isinstance(header, Heartbeat) else (after, index + 1)
    return messages


def planned(copy, applied, messages, *more, **named):
    return next_step(copy, applied, HeaderIndex(messages), *more, **named)
