"""What subscribers are told, from messages that are made here."""

from dataclasses import replace
from datetime import UTC, date, datetime

import pyarrow as pa
import pytest

from lakeflow_cdc import ConfigError, Pipeline
from lakeflow_cdc.capture.group import messages_of
from lakeflow_cdc.model.log.cascades import Cause, Comparison, ForeignKey
from lakeflow_cdc.model.log.children import Children
from lakeflow_cdc.model.log.deletions import ColumnMatch, Deletion
from lakeflow_cdc.model.log.position import Cursor, Epoch, Position
from lakeflow_cdc.model.log.schema_change import SchemaChange
from lakeflow_cdc.model.log.segment import MAJOR, MINOR, SEQUENCE, Changes, Gap, Segment
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.source_types import Declared, SqlType
from lakeflow_cdc.model.schema.table import COMMITTED_AT, OP
from lakeflow_cdc.subscribe.cascades import cascade_of
from lakeflow_cdc.subscribe.formats import canal, debezium
from lakeflow_cdc.subscribe.topics import topics_of
from lakeflow_cdc.topic.messages import Checkpoint, SchemaChangeHeader, decode_header
from lakeflow_cdc.topic.names import TopicNames, unified
from lakeflow_cdc.topic.positions import Positions

NOW, AT = datetime(2024, 3, 1, tzinfo=UTC), Position(1, 4)
A, B, C = (TableName("shop", name) for name in "abc")
SOURCE = {"type": "mysql", "host": "127.0.0.1", "user": "u", "include": "*"}
FILE_KEYS = {"version": 1, "name": "p", "sources": {"main": SOURCE}, "sink": {"path": "lake"}}


class EmptyTopic:
    def positions(self):
        return Positions(None, ())


def decoded(changes=(), gaps=(), rules=(), schema_changes=()):
    start = Checkpoint(epoch=Epoch.first("server"), cursor=Cursor(AT), periods=(), after=AT)
    segment = Segment(changes, gaps, Cursor(Position(1, 99)), NOW, schema_changes=schema_changes)
    unit, _ = messages_of(segment, start, NOW, 1_000_000)
    subscription = Pipeline(FILE_KEYS | {"rules": rules}).changes("any")._subscription
    return [change for _, change in subscription.decoder("main", EmptyTopic()).changes(unit)]


def births(key="id"):
    """An insert of a proper date, and an update from one that no date can hold to another."""
    rows = {
        "id": [1, 2, 2],
        "born": [date(1985, 1, 2), None, None],
        "_cdc_text_born": [None, "1985-00-00", "1986-00-00"],
    }
    rows |= {OP: list("cbu"), COMMITTED_AT: [NOW] * 3, MAJOR: [1] * 3, MINOR: [4] * 3, SEQUENCE: [1, 2, 3]}
    declared = Declared((key,), {"id": SqlType("int"), "born": SqlType("date", required=True)})
    return (Changes(A, "", (), pa.table(rows), declared=declared),)


def test_only_a_row_that_has_the_text_of_a_value_carries_it():
    insert, update = decoded(births("born"))
    assert insert.after == {"id": 1, "born": date(1985, 1, 2)}
    assert update.after == {"id": 2, "born": None, "_cdc_text_born": "1986-00-00"}
    assert (update.changed, update.key) == (("born",), {"born": None, "_cdc_text_born": "1986-00-00"})


def test_the_text_of_a_hidden_column_is_hidden():
    changes = decoded(births(), rules=[{"match": "shop.a", "columns": {"exclude": ["born"]}}])
    assert [(change.before, change.after) for change in changes] == [(None, {"id": 1}), ({"id": 2}, {"id": 2})]


def test_canal_has_the_text_and_debezium_a_null_that_its_schema_allows():
    insert, update = decoded(births("born"))
    flat = canal.message(update, NOW)
    assert (flat["data"], flat["old"]) == ([{"id": "2", "born": "1986-00-00"}], [{"born": "1985-00-00"}])
    assert (list(flat["mysqlType"]), canal.key(update)) == (["id", "born"], {"born": "1986-00-00"})
    for change, day in ((insert, 5480), (update, None)):
        value, key = debezium.value(change, "p", NOW, True), debezium.key(change, "p", True)
        assert (value["payload"]["after"], key["payload"]) == ({"id": change.after["id"], "born": day}, {"born": day})
        fields = value["schema"]["fields"][1]["fields"][1], *key["schema"]["fields"]
        assert [field["optional"] for field in fields] == [day is None] * 2


def test_two_gaps_of_one_transaction_are_no_ddl():
    gaps = tuple(Gap(AT, "It was rolled back.", "shop", name) for name in "ab")
    assert [change.op for change in decoded(gaps=gaps)] == ["gap", "gap"]


def key(table, parent, on_delete="cascade", on_update=None, column="up", refers="id"):
    return ForeignKey(table, (column,), parent, (refers,), on_delete, on_update, (Comparison(),))


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ([key(A, A)], [("a", "delete", True), ("a", "delete", False)]),
        ([key(B, A), key(A, B)], [("b", "delete", True), ("a", "delete", False), ("b", "delete", False)]),
        ([key(B, A, "set null"), key(C, B, on_update="cascade")], [("b", "set null", True)]),
        (
            [key(B, A, "set null", column="Up"), key(C, B, on_update="cascade", refers="up")],
            [("b", "set null", True), ("c", "update", False)],
        ),
        ([key(B, A, None, "cascade")], []),
    ],
)
def test_what_a_delete_reaches(keys, wanted):
    reached = Children(keys).reached_by(Cause(A, ("id",), "delete"))
    assert [(child.key.table.table, child.effect, child.is_direct) for child in reached] == wanted


@pytest.mark.parametrize(("old", "new", "feeds_generated"), [("x", "y", False), (1, 2, True)])
def test_a_cascade_names_no_rows_where_equality_would_mislead(old, new, feeds_generated):
    cause, foreign_key = (
        Cause(A, ("id",), "update"),
        replace(key(B, A, on_update="cascade"), feeds_generated=feeds_generated),
    )
    [reached] = Children([foreign_key]).reached_by(cause)
    cascade = cascade_of(cause, {"id": old}, {"id": new}, reached, ["id"])
    assert (cascade.key, cascade.where, cascade.values) == ({"id": old}, None, None)


def test_topics_do_not_collide_and_stay_with_their_tables():
    owners = [("p", TableName(*name)) for name in (("a_b", "c_d"), ("a", "b_c_d"), ("a_b_c", "d"), ("a.b", "c_d"))]
    owners += [(prefix, TableName("a", "é")) for prefix in ("p.s_t", "p.s.t")]
    topics = topics_of(owners, TopicNames((), ()))
    assert len(set(map(unified, topics.values()))) == len(owners)
    assert topics[owners[0]] == "p.a_b.c_d"
    assert topics_of(reversed(owners), TopicNames(topics.values(), ())) == topics
    assert topics_of(owners[1:], TopicNames(list(topics.values())[1:], ())).items() <= topics.items()


def test_topics_that_exist_keep_their_names():
    existing = ["p.a_b.c", "p.a.b_c", "p.shop.caf_-603e5958"]
    owners = [("p", TableName(*name)) for name in (("a_b", "c"), ("a", "b_c"), ("shop", "café"))]
    assert list(topics_of(owners, TopicNames(existing, ())).values()) == existing


def test_no_topic_of_the_pipeline_is_given_out():
    topic = "x.p.consumer.changes"  # of a source named `consumer`, and of a consumer named `changes`
    assert TopicNames([topic], [topic]).choose(topic, [topic]).startswith(f"{topic}-")


def test_a_prefix_that_kafka_cannot_take_is_refused():
    with pytest.raises(ConfigError, match="'a b' cannot begin"):
        Pipeline(FILE_KEYS).tail(to_topic="a b", name="fine")


def test_dropped_partition_is_ddl_with_a_reason_in_a_version_that_earlier_releases_refuse():
    schema_change = SchemaChange(AT, A, deleted=Deletion("DROP PARTITION", ((ColumnMatch("id", end=5),),)))
    [change] = decoded(schema_changes=(schema_change,))
    assert (change.op, change.reason) == ("ddl", "DROP PARTITION changed its rows.")
    header = SchemaChangeHeader(after=AT, index=0, schema_change=schema_change)
    assert decode_header(header.encode(), "") == header.model_copy(update={"version": 3})
