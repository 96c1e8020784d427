"""What Kafka will never take ends the job with a cause and a remedy, and nothing is lost once that is mended."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from lakeflow_cdc import ConfigError
from lakeflow_cdc.model.errors import FencedError
from lakeflow_cdc.telemetry import outages
from lakeflow_cdc.topic import clearing
from lakeflow_cdc.topic.writer import TopicWriter
from tests.support.pipelines import Rig, wait_for
from tests.support.topics import messages


@pytest.fixture
def shop(db, broker, tmp_path, monkeypatch):
    monkeypatch.setattr(outages, "OUTAGE_TIMEOUT_SECONDS", 3)
    db.sql("CREATE TABLE t (id INT PRIMARY KEY, v LONGBLOB); CREATE TABLE keyless (v INT)")
    rig = Rig(db, broker, None, tmp_path)
    rig.pipeline().capture(once=True)
    return rig


def limit(topic, most):
    clearing.configure(topic, {"max.message.bytes": most})
    wait_for(lambda: topic.largest_message() == most)


def rows_sent(rig):
    return sum(message.rows for message in messages(rig.topic) if message.kind == "rows")


@pytest.mark.parametrize("which", ["name", "positions_name"])
def test_capture_ends_on_a_topic_whose_limit_is_too_low(shop, which):
    topic = replace(shop.topic, name=getattr(shop.topic, which))
    limit(topic, 200)
    with pytest.raises(ConfigError, match=f"{topic.name}.*Raise the topic's max.message.bytes"):
        shop.pipeline().capture(once=True)
    limit(topic, 1 << 20)
    shop.db.sql("INSERT INTO t VALUES (1, '')")
    shop.pipeline().capture(once=True)
    assert rows_sent(shop) == 1


def test_limit_that_is_lowered_under_a_running_capture_is_followed(shop, caplog):
    pipeline, before = shop.pipeline(), shop.topic.offsets().stop
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(pipeline.capture)
        try:
            wait_for(lambda: running.done() or shop.topic.offsets().stop > before)
            limit(shop.topic, 100_000)
            shop.db.sql(f"INSERT INTO t VALUES (1, x'{random.Random(1).randbytes(300_000).hex()}')")
            wait_for(lambda: running.done() or rows_sent(shop))
        finally:
            pipeline.stop()
    running.result()
    assert "has been lowered" in caplog.text


@pytest.mark.parametrize(
    ("table", "values", "setting", "cause"),
    [
        ("keyless", "1", {"cleanup.policy": "compact"}, "A compacted topic takes no message without a key"),
        ("t", "1, RANDOM_BYTES(1000)", {"max.message.bytes": "500"}, "Raise the topic's max.message.bytes"),
    ],
)
def test_tail_ends_on_a_change_that_its_topic_refuses(shop, table, values, setting, cause):
    name = f"{shop.db.name}.{shop.db.name}.{table}"
    shop.topic.create_missing({name: setting})
    shop.db.sql(f"INSERT INTO {table} VALUES ({values})")
    shop.pipeline().capture(once=True)
    with pytest.raises(ConfigError, match=f"for {name}: .*{cause}"):
        shop.pipeline().tail(to_topic=shop.db.name, once=True)


def test_writer_that_was_fenced_says_so_however_many_messages_it_holds(shop):
    header, checkpoint = messages(shop.topic)[-1], shop.topic.positions().checkpoint
    paused = TopicWriter(shop.topic)
    for count in (1, 2, 50) * 4:  # the client's callbacks race with its fatal error
        successor = TopicWriter(shop.topic)
        with pytest.raises(FencedError):
            paused.commit([(header, b"")] * count, checkpoint, {})
        paused = successor
