"""Feeds that the tests write themselves, and a table with a column of every type."""

import json
from dataclasses import dataclass, field

from confluent_kafka import Producer, TopicPartition

from lakeflow_cdc.topic.client import Topic

# Each column's type, and its values in two rows.
EVERY_TYPE = {
    "tiny": ("TINYINT", "-128", "127"),
    "flag": ("TINYINT(1)", "1", "0"),
    "utiny": ("TINYINT UNSIGNED", "255", "0"),
    "small": ("SMALLINT", "-32768", "1"),
    "usmall": ("SMALLINT UNSIGNED", "65535", "1"),
    "medium": ("MEDIUMINT", "-8388608", "1"),
    "umedium": ("MEDIUMINT UNSIGNED", "16777215", "1"),
    "uint": ("INT UNSIGNED", "4294967295", "1"),
    "big": ("BIGINT", "-9223372036854775808", "1"),
    "ubig": ("BIGINT UNSIGNED", "9223372036854775807", "1"),
    "one_bit": ("BIT(1)", "1", "0"),
    "bits": ("BIT(9)", "258", "1"),
    "all_bits": ("BIT(64)", "18446744073709551615", "0"),
    "single": ("FLOAT", "1.1", "-3.25e20"),
    "twice": ("DOUBLE", "0.1", "1e-300"),
    "money": ("DECIMAL(10,2)", "123.45", "-1.28"),
    "whole": ("DECIMAL(8,0)", "1234", "0"),
    "wide": ("DECIMAL(60,20)", "-1234567890123456789012345678901234567890.5", "0"),
    "yr": ("YEAR", "2155", "1901"),
    "day": ("DATE", "'2024-03-01'", "'1000-01-01'"),
    "sec": ("DATETIME", "'2024-03-01 12:00:00'", "'9999-12-31 23:59:59'"),
    "milli": ("DATETIME(3)", "'2024-03-01 12:00:00.12'", "'1969-12-31 23:59:59.999'"),
    "micro": ("DATETIME(6)", "'2024-03-01 12:00:00.123456'", "'1969-12-31 23:59:59.000001'"),
    "stamp": ("TIMESTAMP NULL", "'2024-03-01 12:00:00'", "'2038-01-01 00:00:00'"),
    "fine_stamp": ("TIMESTAMP(4) NULL", "'2024-03-01 12:00:00.12'", "'2001-01-01 00:00:00'"),
    "span": ("TIME", "'838:59:59'", "'-01:02:03'"),
    "fine_span": ("TIME(3)", "'12:00:00.5'", "'00:00:00'"),
    "fixed": ("CHAR(5)", "'é'", "''"),
    "words": ("VARCHAR(30)", "'naïve \"😀\" \\\\'", "''"),
    "latin": ("VARCHAR(9) CHARACTER SET latin1", "'déjà'", "''"),
    "prose": ("TEXT", "'a\\nb'", "''"),
    "padded": ("BINARY(4)", "x'01ff'", "x'01020304'"),
    "bytes": ("VARBINARY(9)", "x'00fe80'", "x''"),
    "lob": ("BLOB", "x'ff00'", "x''"),
    "choice": ("ENUM('a','b c','d')", "'b c'", "'a'"),
    "several": ("SET('x','y','z')", "'x,z'", "''"),
    "doc": ("JSON", """'{"a": [1, 2.5, null, true], "b": "x, y: é"}'""", "'[]'"),
    "spot": ("POINT", "POINT(1.5, -2)", "ST_GeomFromText('POINT(1 2)', 3857)"),
    "shape": ("GEOMETRY", "ST_GeomFromText('LINESTRING(0 0, 1 1)')", "ST_GeomFromText('POINT(1 2)', 3857)"),
}
EVERY_TYPE_TABLE = f"CREATE TABLE every (id INT PRIMARY KEY, {', '.join(f'{n} {t[0]}' for n, t in EVERY_TYPE.items())})"


def every_type_changes():
    first, second = (", ".join(values[index] for values in EVERY_TYPE.values()) for index in (1, 2))
    swap = ", ".join(f"{name} = {values[2]}" for name, values in EVERY_TYPE.items())
    return (
        f"SET time_zone = '+00:00'; INSERT INTO every VALUES (1, {first}), (2, {second}), (3, {first}), (4, {first}); "
        f"INSERT INTO every (id) VALUES (5); UPDATE every SET {swap} WHERE id = 3; "
        "UPDATE every SET id = 6 WHERE id = 2; DELETE FROM every WHERE id = 4"
    )


def partitions_of(broker, topic):
    """Each one's messages, once every transaction that has begun there has ended. None of a topic that is missing."""
    cluster = Topic(broker, "test")
    with cluster.consumer(**{"isolation.level": "read_uncommitted"}) as consumer:
        found = consumer.list_topics(timeout=60).topics.get(topic)
        numbers = sorted(found.partitions if found else ())
        kept = {
            partition: range(*consumer.get_watermark_offsets(TopicPartition(topic, partition), 60))
            for partition in numbers
        }
    with cluster.consumer() as consumer:
        consumer.assign([TopicPartition(topic, partition, kept[partition].start) for partition in numbers])
        messages, open_ones = {partition: [] for partition in numbers}, set(numbers)
        while open_ones:
            if not (message := consumer.poll(60)).error():
                messages[message.partition()].append(message)
            elif message.offset() >= kept[message.partition()].stop:
                open_ones.discard(message.partition())
        return list(messages.values())


def contents(broker, topic):
    """The key and the value of every message, parsed."""
    messages = (message for partition_messages in partitions_of(broker, topic) for message in partition_messages)
    return [tuple(part and json.loads(part) for part in (message.key(), message.value())) for message in messages]


def event(op, before=None, after=None, pos=None, table="t", fields=None, **source):
    """One of Debezium's, from MySQL unless `source` says otherwise. With `fields` it has a schema."""
    usual = {"connector": "mysql", "name": "prod", "db": "shop", "table": table, "ts_ms": 1_709_294_400_000}
    place = {} if pos is None else {"server_id": 1, "file": "binlog.000001", "pos": pos, "row": 0}
    payload = {"before": before, "after": after, "source": usual | place | source, "op": op, "ts_ms": 0}
    if fields is None:
        return payload
    row = [
        {"field": name} | ({"type": field_type} if isinstance(field_type, str) else field_type)
        for name, field_type in fields.items()
    ]
    images = [{"type": "struct", "field": name, "fields": row} for name in ("before", "after")]
    return {"schema": {"type": "struct", "fields": images}, "payload": payload}


def flat(kind, data=None, old=None, ts=1, table="t", types=None, sql=""):
    """One of Canal's."""
    message = {"database": "shop", "table": table, "type": kind, "isDdl": data is None, "sql": sql, "pkNames": ["id"]}
    return message | {"data": data, "old": old, "mysqlType": types or {"id": "int", "v": "int"}, "es": 1, "ts": ts}


@dataclass
class Feed:
    broker: str
    topic: str
    partitions: int = 1
    producer: Producer = field(init=False)

    def __post_init__(self):
        cluster = Topic(self.broker, self.topic)
        cluster.create_missing({self.topic: {}}, self.partitions)
        self.producer = cluster.producer(**{"max.in.flight": 1, "linger.ms": 0})

    def send(self, value, key=None, partition=0, headers=None):
        """The key of one of Debezium's is its row's `id`, unless it is given."""
        if key is None and isinstance(value, dict):
            payload = value.get("payload", value)
            key = (row := payload.get("after") or payload.get("before")) and {"id": row["id"]}
        key, value = (json.dumps(part).encode() if isinstance(part, dict) else part for part in (key, value))
        headers = {
            name: header if isinstance(header, bytes) else json.dumps(header)
            for name, header in (headers or {}).items()
        }
        self.producer.produce(self.topic, value, key, partition, headers=headers)
        assert self.producer.flush(60) == 0
