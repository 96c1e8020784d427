"""The feed's reader on a consumer that gives all of its messages in the first look."""

import json
import time
from dataclasses import dataclass

from confluent_kafka import KafkaError

from lakeflow_cdc.model.log.position import Cursor, Position
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.sources.feed import partitions
from lakeflow_cdc.sources.feed.debezium.reader import DebeziumReader
from lakeflow_cdc.sources.feed.reader import FeedReader
from tests.support.feeds import event


@dataclass
class Message:
    facts: dict

    def __getattr__(self, name):
        return lambda: self.facts.get(name)

    def __len__(self):
        return 1


class AllAtOnce:
    def __init__(self, *by_partition):
        self._ends, self._messages = list(map(len, by_partition)), []
        for partition, messages in enumerate(by_partition):
            for offset, facts in enumerate([*messages, {"error": KafkaError(KafkaError._PARTITION_EOF)}]):
                self._messages.append(Message(facts | {"topic": "feed", "partition": partition, "offset": offset}))

    def get_watermark_offsets(self, asked, timeout):
        return 0, self._ends[asked.partition]

    def incremental_assign(self, _):
        pass

    def consume(self, most, timeout):
        messages, self._messages = self._messages, []
        return messages


def sent(op, id, lsn, **headers):
    images = ({"id": id}, None) if op == "d" else (None, {"id": id})
    value = event(op, *images, fields={"id": "int32"}, connector="postgresql", sequence=f'["{lsn}","{lsn}"]')
    return {
        "key": json.dumps({"id": id}).encode(),
        "value": json.dumps(value).encode(),
        "headers": [(f"__debezium.{name}", json.dumps(key).encode()) for name, key in headers.items()],
        "timestamp": (1, time.time() * 1000),
    }


def test_no_segment_ends_between_the_halves_of_a_key_change(monkeypatch):
    monkeypatch.setattr(partitions, "SETTLE_SECONDS", 0.3)
    source = {"type": "debezium", "topics": "feed", "bootstrap_servers": "127.0.0.1:1"}
    config = load({"version": 1, "name": "p", "sources": {"main": source}, "sink": {"path": "lake"}}).sources["main"]
    consumer = AllAtOnce([sent("c", 2, 20, oldkey={"id": 1})], [sent("c", 1, 10), sent("d", 1, 20, newkey={"id": 2})])
    reading = partitions.Partitions(consumer, DebeziumReader(config).read)
    feed = FeedReader("main", config, lambda _: TableRule(), lambda _: False, reading, Cursor(Position(1, 0)), {})
    feed.follow({"feed": [0, 1]})
    segments = []
    while not feed.has_arrived:
        segments += feed.segments()
    changes = [change for segment in (*segments, feed.flush()) for change in segment.changes]
    assert [change.rows["id"].to_pylist() for change in changes] == [[1, 1, 2]]
