"""`Pipeline.changes` and `tail`."""

import json
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date
from decimal import Decimal
from itertools import islice
from pathlib import Path

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient

from lakeflow_cdc import ConfigError, FellBehindError, LakeflowError, Pipeline
from lakeflow_cdc.sources.mysql.binlog import reader
from lakeflow_cdc.subscribe import consumer as consumer_module
from lakeflow_cdc.topic import messages
from lakeflow_cdc.topic.bookmarks import BookmarkStore
from tests.support.feeds import EVERY_TYPE_TABLE, contents, every_type_changes, partitions_of
from tests.support.pipelines import Rig, wait_for
from tests.support.product import Product
from tests.support.sinks import FORMATS, on_iceberg


@pytest.fixture
def shop(db, broker, tmp_path):
    """With no Spark. `send` makes changes, and has capture send them."""
    db.sql("CREATE TABLE t (id INT PRIMARY KEY, v INT); CREATE TABLE u (id INT PRIMARY KEY, price DECIMAL(5,2))")
    rig = Rig(db, broker, None, tmp_path)
    rig.send = lambda script: (db.sql(script), rig.pipeline().capture(once=True))
    rig.pipeline().capture(once=True)
    return rig


def inserts(*ids):
    return "; ".join(f"INSERT INTO t VALUES ({row_id}, 0)" for row_id in ids)


def ids(batch):
    return [change.key["id"] for change in batch.changes]


def child(name, parent, on="ON DELETE CASCADE ON UPDATE CASCADE"):
    return f"CREATE TABLE {name} (id INT PRIMARY KEY, up INT, FOREIGN KEY (up) REFERENCES {parent} (id) {on})"


def everything(rig, name="a", size=99, **more):
    """What is new for that consumer. It must resume from its bookmark after each batch."""
    changes = []
    with rig.pipeline().changes(name, **more) as consumer:
        while batch := consumer.get(size, 0):
            changes += batch.changes
            consumer.ack(batch.id)
            if len(batch) == size:
                consumer.rollback()
    return changes


def brief(change):
    return change.table.partition(".")[2], change.op


def expire(rig, offset):
    admin = AdminClient({"bootstrap.servers": rig.broker})
    [done] = admin.delete_records([TopicPartition(rig.topic.name, 0, offset)]).values()
    done.result()


def test_a_change_tells_all_about_itself(shop):
    shop.send(
        "BEGIN; INSERT INTO t VALUES (1, 1); INSERT INTO u VALUES (7, 1.5); UPDATE t SET v = 2; COMMIT; DELETE FROM u; "
        "ALTER TABLE t ADD d DATE; UPDATE t SET id = 2, d = '2024-03-01'; CREATE INDEX i ON u (price); TRUNCATE t; "
        "DROP TABLE u"
    )
    with shop.pipeline().changes("all") as consumer:
        changes = consumer.get(100, 60).changes
    price, day = {"id": 7, "price": Decimal("1.50")}, date(2024, 3, 1)
    assert [
        (change.table.partition(".")[2], change.op, change.before, change.after, change.changed) for change in changes
    ] == [
        ("t", "c", None, {"id": 1, "v": 1}, ("id", "v")),
        ("u", "c", None, price, ("id", "price")),
        ("t", "u", {"id": 1, "v": 1}, {"id": 1, "v": 2}, ("v",)),
        ("u", "d", price, None, ("id", "price")),
        ("t", "ddl", None, None, ()),
        ("t", "u", {"id": 1, "v": 2, "d": None}, {"id": 2, "v": 2, "d": day}, ("id", "d")),
        ("u", "ddl", None, None, ()),
        ("t", "t", None, None, ()),
        ("u", "ddl", None, None, ()),
    ]
    bounds = [(change.begins_transaction, change.ends_transaction) for change in changes]
    assert bounds == [(True, False), (False, False), (False, True), *[(True, True)] * 6]
    assert len({change.transaction for change in changes}) == 7
    assert [change.position for change in changes] == sorted({change.position for change in changes})
    assert all(change.committed_at for change in changes)
    assert [change.ddl.split()[0] for change in changes if change.ddl] == ["ALTER", "CREATE", "TRUNCATE", "DROP"]
    assert [bool(change.reason) for change in changes] == [False] * 8 + [True]


def test_batches_are_acknowledged_in_order_and_consumers_are_independent(shop):
    shop.send(f"BEGIN; {inserts(*range(7))}; COMMIT; INSERT INTO u VALUES (99, 1)")
    with shop.pipeline().changes("a", include="*.t") as consumer:
        first, second = consumer.get(2, 60), consumer.get(2, 60)
        assert (ids(first), ids(second)) == ([0, 1], [2, 3])
        with pytest.raises(LakeflowError, match="still out"):
            consumer.ack(second.id)
        consumer.ack(first.id)
        consumer.rollback()
        with pytest.raises(LakeflowError, match="not out"):
            consumer.ack(second.id)
        again = consumer.get(3, 60)
        assert ids(again) == [2, 3, 4]
        assert not again.changes[0].begins_transaction
        consumer.ack(again.id)
        assert ids(consumer.get(9, 60)) == [5, 6]
        empty = consumer.get(9, 0)
        assert empty.changes == ()
        consumer.ack(empty.id)
    with shop.pipeline().changes("a") as same, shop.pipeline().changes("b") as other:
        assert ids(same.get(9, 60)) == [5, 6, 99]
        assert ids(other.get(9, 60)) == [*range(7), 99]


def test_latest_counts_only_the_first_time_and_the_iterator_acknowledges(shop):
    shop.send(inserts(1))
    with shop.pipeline().changes("a", start="latest"):
        pass
    shop.send(inserts(2, 3))
    with shop.pipeline().changes("a", start="latest") as consumer:
        changes = iter(consumer)
        assert [change.key for change in islice(changes, 2)] == [{"id": 2}, {"id": 3}]
        shop.send(inserts(4))
        assert next(changes).key == {"id": 4}
    with shop.pipeline().changes("a") as consumer:
        assert ids(consumer.get(9, 60)) == [4]


_KILLED = """
import json, sys
from lakeflow_cdc import Pipeline
from lakeflow_cdc.topic import election
election.SESSION_MILLISECONDS = 2500
with Pipeline(json.loads(sys.argv[1])).changes("cache") as consumer:
    consumer.ack(consumer.get(2).id)
    print([change.key["id"] for change in consumer.get(2).changes], "pyspark" in sys.modules, flush=True)
    input()
"""


def test_a_standby_gets_what_a_killed_consumer_had_not_acknowledged(shop):
    shop.send(f"BEGIN; {inserts(*range(5))}; COMMIT")
    command = [sys.executable, "-c", _KILLED, json.dumps(shop.settings())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as first:
        assert first.stdout.readline() == "[2, 3] False\n"
        with shop.pipeline().changes("cache") as standby:
            assert standby.is_standby
            assert not standby.get(9, 0)
            first.kill()
            assert ids(standby.get(9, 120)) == [2, 3, 4]


def test_one_that_has_been_replaced_cannot_acknowledge(shop):
    shop.send(inserts(1))
    with shop.pipeline().changes("a") as consumer:
        batch = consumer.get(9, 60)
        bookmark_topic = replace(shop.topic, name=shop.topic.name.replace("main.changes", "consumer.a"))
        BookmarkStore(bookmark_topic)  # as a successor does while this process is paused
        with pytest.raises(LakeflowError, match="taken over"):
            consumer.ack(batch.id)


def test_a_transaction_of_many_messages_keeps_its_order_and_bounds(shop, monkeypatch):
    monkeypatch.setattr(reader, "SEGMENT_BYTES", 50_000)
    monkeypatch.setattr(messages, "MESSAGE_BYTES", 20_000)
    shop.send("ALTER TABLE t ADD pad LONGBLOB")
    rows = (f"INSERT INTO t VALUES ({n}, 0, RANDOM_BYTES(1000)); INSERT INTO u VALUES ({n}, 0); " for n in range(900))
    huge = f"INSERT INTO t VALUES (900, 0, x'{random.Random(1).randbytes(1_200_000).hex()}')"
    shop.send(f"BEGIN; {''.join(rows)}{huge}; COMMIT")
    changes = []
    while len(changes) < 1802:
        with shop.pipeline().changes("a") as consumer:
            changes += (batch := consumer.get(700, 60)).changes
            consumer.ack(batch.id)
    assert [change.key["id"] for change in changes[1:]] == [n // 2 for n in range(1801)]
    assert [n for n, change in enumerate(changes) if change.begins_transaction] == [0, 1]
    assert [n for n, change in enumerate(changes) if change.ends_transaction] == [0, 1801]
    assert len(changes[-1].after["pad"]) == 1_200_000


def test_one_that_fell_behind_is_told_and_a_quiet_one_does_not(shop, monkeypatch):
    monkeypatch.setattr(consumer_module, "IDLE_SAVE_SECONDS", 0)
    with shop.pipeline().changes("late"), shop.pipeline().changes("quiet", include="*.u") as quiet:
        shop.send(inserts(1))
        assert not quiet.get(9, 0)
    expire(shop, shop.topic.offsets().stop)
    shop.send("INSERT INTO u VALUES (2, 0)")
    with shop.pipeline().changes("late") as consumer:
        for _ in range(2):
            with pytest.raises(FellBehindError, match="no longer keeps"):
                consumer.get(9, 60)
    with shop.pipeline().changes("late", restart=True) as late, shop.pipeline().changes("quiet") as quiet:
        assert ids(late.get(9, 60)) == ids(quiet.get(9, 60)) == [2]


def test_what_the_log_does_not_tell_is_a_gap(shop):
    shop.send("SET binlog_format = STATEMENT; UPDATE t, t AS twin SET t.v = 1")
    with shop.pipeline().changes("a") as consumer:
        [change] = consumer.get(9, 60).changes
    assert (change.op, change.table) == ("gap", f"{shop.db.name}.*")
    assert "as text" in change.reason


def test_hidden_columns_stay_hidden(shop):
    shop.rules = [{"match": "*.t", "columns": {"exclude": ["v"]}}]
    shop.send(f"{inserts(1)}; ALTER TABLE t ALTER v SET DEFAULT 12345")
    with shop.pipeline().changes("a") as consumer:
        assert [(change.after, change.ddl) for change in consumer.get(9, 60).changes] == [
            ({"id": 1}, None),
            (None, None),
        ]


def test_a_rule_also_hides_what_was_sent_before_it(shop):
    shop.send("ALTER TABLE t ADD twice INT AS (v * 2); INSERT INTO t (id, v) VALUES (1, 5)")
    shop.rules = [{"match": "*.t", "columns": {"exclude": ["v"]}}]
    assert [(change.after, change.ddl) for change in everything(shop)] == [(None, None), ({"id": 1}, None)]


@pytest.mark.needs("silent-cascades")
def test_a_cascade_is_told_to_each_table_that_it_reaches(shop):
    name = shop.db.name
    shop.send(f"{child('kid', 't')}; {child('grandkid', 'kid')}; {child('pet', 't', 'ON DELETE SET NULL')}")
    with shop.pipeline().changes("a", start="latest"), shop.pipeline().changes("low", start="latest"):
        pass
    shop.send(
        f"BEGIN; {inserts(1)}; INSERT INTO kid VALUES (5, 1); UPDATE t SET v = 1; UPDATE t SET id = 2; DELETE FROM t; "
        f"{inserts(3)}; DELETE FROM t; COMMIT; SET foreign_key_checks = 0; {inserts(4)}; DELETE FROM t"
    )
    changes = everything(shop, size=3)
    deleted = [("t", "d"), ("kid", "gap"), ("pet", "gap"), ("grandkid", "gap")]
    moved = [("t", "c"), ("kid", "c"), ("t", "u"), ("t", "u"), ("kid", "gap")]
    assert list(map(brief, changes)) == [*moved, *deleted, ("t", "c"), *deleted, ("t", "c"), ("t", "d")]
    assert [n for n, change in enumerate(changes) if change.ends_transaction] == [13, 14, 15]
    told = [change.cascade for change in changes[:9] if change.reason]
    assert [
        (cascade.key, cascade.new_key, cascade.effect, cascade.through, cascade.where, cascade.values)
        for cascade in told
    ] == [
        ({"id": 1}, {"id": 2}, "update", None, {"up": 1}, {"up": 2}),
        ({"id": 2}, None, "delete", None, {"up": 2}, None),
        ({"id": 2}, None, "set null", None, {"up": 2}, {"up": None}),
        ({"id": 2}, None, "delete", f"{name}.kid", None, None),
    ]
    assert all((cascade.parent, cascade.columns) == (f"{name}.t", {"up": "id"}) for cascade in told)
    assert all(f"{name}.t " in change.reason and change.table in change.reason for change in changes if change.reason)
    assert [change.cascade.key for change in everything(shop, "low", include="*.grandkid")] == [{"id": 2}, {"id": 3}]

    shop.rules = [{"match": "*.pet", "cascades": "ignore"}, {"match": "*.kid", "columns": {"exclude": ["up"]}}]
    hidden = [(brief(change)[0], change.cascade) for change in everything(shop, "b") if change.reason]
    assert hidden == [("kid", None), *[("kid", None), ("grandkid", None)] * 2]


@pytest.mark.needs("silent-cascades")
def test_a_gap_in_an_ancestor_reaches_its_descendants(shop):
    shop.send(f"{child('kid', 't')}; {child('grandkid', 'kid')}; {inserts(1, 2)}")
    shop.send("SET binlog_row_image = MINIMAL; DELETE FROM t WHERE id = 1")
    shop.rules = [{"match": "*.t", "columns": {"exclude": ["id"]}}]
    shop.send("DELETE FROM t")
    _, unreadable, hidden = everything(shop, include="*.grandkid")
    assert (brief(unreadable), brief(hidden)) == (("grandkid", "gap"),) * 2
    assert "binlog_row_image" in unreadable.reason
    assert "A rule hides" in hidden.reason


@pytest.mark.needs("silent-cascades")
def test_a_cascade_is_told_by_the_foreign_keys_of_its_time(shop):
    shop.send(f"{child('kid', 't')}; {inserts(1, 2)}")
    shop.send("DELETE FROM t WHERE id = 1; SET binlog_row_image = MINIMAL; DELETE FROM t")
    shop.send(f"ALTER TABLE kid DROP FOREIGN KEY kid_ibfk_1; {child('late', 't')}")
    changes = everything(shop, include=["*.kid", "*.late"])
    assert [(brief(change)[0], change.cascade and change.cascade.where) for change in changes if change.reason] == [
        ("kid", {"up": 1}),
        ("kid", None),
    ]


def test_pipelines_whose_topics_collide_are_refused(shop):
    name = shop.db.name
    shop.pipeline(name=f"{name}.a", sources={"b": shop.db.settings}).capture(once=True)
    for pipeline, source, cause in ((f"{name}_a", "b", "only by"), (name, "a.b", "belongs to the source b of")):
        with pytest.raises(ConfigError, match=cause):
            shop.pipeline(name=pipeline, sources={source: shop.db.settings}).capture(once=True)
    with pytest.raises(ConfigError, match="collides"):
        replace(shop.topic, name=shop.topic.name.replace(".", "_", 1)).create()


def test_a_time_in_which_the_pipeline_left_a_table_out_is_a_gap(shop):
    narrow = {"sources": {"main": shop.db.settings | {"include": f"{shop.db.name}.u"}}}
    shop.db.sql(inserts(1))
    shop.pipeline(**narrow).capture(once=True)
    shop.send(inserts(2))
    assert [(change.op, change.key) for change in everything(shop)] == [("gap", {}), ("gap", {}), ("c", {"id": 2})]
    with shop.pipeline(**narrow).changes("old") as consumer, pytest.raises(ConfigError, match="now includes"):
        consumer.get(9, 0)


def test_consumers_whose_names_collide_in_kafka_are_independent(shop):
    shop.send(inserts(1))
    assert [len(everything(shop, name)) for name in ("a.b", "a_b", "a.b", "a_b")] == [1, 1, 0, 0]


@pytest.mark.parametrize("arguments", [{"name": "a b"}, {"start": "now"}, {"include": "orders"}])
def test_bad_arguments_are_refused(arguments):
    source = {"type": "mysql", "host": "127.0.0.1", "user": "u", "include": "*"}
    pipeline = Pipeline({"version": 1, "name": "p", "sources": {"main": source}, "sink": {"path": "lake"}})
    with pytest.raises(ConfigError, match=repr(*arguments.values())):
        pipeline.changes(**{"name": "a"} | arguments)


@pytest.mark.parametrize("rig", FORMATS, indirect=True)
def test_a_cache_from_a_snapshot_stays_fresh(rig):
    rig.db.fill("t", 9)
    rig.db.fill("past", 2)
    rig.rules = [{"match": "*.past", "mode": "history"}]
    rig.pipeline().run(once=True)
    rig.db.sql("UPDATE t SET v = 1 WHERE id < 3; UPDATE past SET v = 1; DELETE FROM past WHERE id = 2")
    rig.pipeline().run(once=True)
    rig.db.sql("UPDATE t SET id = 10 WHERE id = 1; DELETE FROM t WHERE id = 2")
    rig.pipeline().capture(once=True)
    cache, ops = {}, []
    for size in (4, 99):
        with rig.pipeline().changes("cache", start="snapshot") as consumer:
            for change in (batch := consumer.get(size, 60)):
                ops.append(change.op)
                if change.before:
                    del cache[change.table, change.before["id"]]
                if change.after:
                    cache[change.table, change.after["id"]] = change.after["v"]
            consumer.ack(batch.id)
    assert ops == ["r"] * 10 + ["u", "d"]
    rows = ((name, row) for name in ("t", "past") for row in rig.db.sql(f"SELECT * FROM {name}"))
    assert cache == {(f"{rig.db.name}.{name}", id): v for name, (id, v) in rows}


def test_the_text_of_an_improper_date_comes_from_the_lake_and_from_the_log(rig):
    rig.db.sql("CREATE TABLE t (id INT PRIMARY KEY, born DATE)")
    rig.db.sql("SET sql_mode = ''; INSERT INTO t VALUES (1, '1985-00-00'), (2, '1985-01-02')")
    rig.pipeline().run(once=True)
    rig.db.sql("SET sql_mode = ''; INSERT INTO t VALUES (3, '1986-00-00'), (4, NULL)")
    rig.pipeline().capture(once=True)
    assert [(change.op, change.after) for change in everything(rig, start="snapshot")] == [
        ("r", {"id": 1, "born": None, "_cdc_text_born": "1985-00-00"}),
        ("r", {"id": 2, "born": date(1985, 1, 2)}),
        ("c", {"id": 3, "born": None, "_cdc_text_born": "1986-00-00"}),
        ("c", {"id": 4, "born": None}),
    ]


@on_iceberg
@pytest.mark.needs("silent-cascades")
def test_the_manuals_cache_follows_cascades(rig, monkeypatch):
    db = rig.db
    db.fill("brands", 3)
    db.fill("makers", 2)
    keys = (
        "FOREIGN KEY (brand) REFERENCES brands (id) ON DELETE CASCADE ON UPDATE CASCADE, "
        "FOREIGN KEY (maker) REFERENCES makers (id) ON DELETE SET NULL"
    )
    db.fill("products", 6, f"id INT PRIMARY KEY, brand INT, maker INT, {keys}", "n, n % 3 + 1, n % 2 + 1")
    rig.usual = {"sources": {"main": db.settings | {"exclude": f"{db.name}.brands"}}}
    rig.pipeline().run(once=True)
    db.sql(
        "BEGIN; DELETE FROM brands WHERE id = 1; UPDATE brands SET id = 1 WHERE id = 2; INSERT INTO products "
        "VALUES (7, 1, 1); COMMIT; DELETE FROM makers WHERE id = 1"
    )
    wanted = {id: {"id": id, "brand": brand, "maker": maker} for id, brand, maker in db.sql("SELECT * FROM products")}
    db.sql("DROP TABLE products")  # which ends the program
    rig.pipeline().capture(once=True)
    manual = (Path(__file__).parents[2] / "docs/subscribing.md").read_text()
    program = re.search(r"```python\n(.*?)```", manual, re.S)[1].replace("shop.", f"{db.name}.")
    monkeypatch.setattr("lakeflow_cdc.Pipeline", lambda _: rig.pipeline())
    with pytest.raises(SystemExit, match="removed it"):
        exec(program, names := {})
    assert names["cache"] == wanted


@pytest.mark.parametrize("publishes", [False, True])
def test_tail_stops_at_each_gap_until_it_is_told_to_pass_that_one(shop, capsys, publishes):
    name, printed = shop.db.name, []
    shop.send(f"{inserts(1)}; SET binlog_format = STATEMENT; {inserts(2)}; SET binlog_format = ROW; {inserts(3)}")
    shop.send(f"DROP TABLE u; {inserts(4)}")

    def tail(**more):
        shop.pipeline().tail(once=True, **{"to_topic" if publishes else "name": name}, **more)

    def sent():
        printed.extend(map(json.loads, capsys.readouterr().out.splitlines()))
        return [
            event["after"]["id"]
            for event in printed + [value for _, value in contents(shop.broker, f"{name}.{name}.t")]
        ]

    for _ in range(2):
        with pytest.raises(LakeflowError, match="as text") as first:
            tail()
        assert sent() == [1]
    assert str(first.value).endswith(f"--pass-gap {first.value.gap}")
    with pytest.raises(LakeflowError, match="removed it") as second:
        tail(pass_gap=first.value.gap)
    assert sent() == [1, 3]
    tail(pass_gap=[second.value.gap])
    tail()
    assert sent() == [1, 3, 4]


def test_tail_refuses_a_table_that_cascades_change(shop):
    name, pipeline = shop.db.name, shop.pipeline()

    def sent(table):
        return [value["op"] for _, value in contents(shop.broker, f"{name}.{name}.{table}") if value]

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(pipeline.tail, to_topic=name)
        try:
            shop.send(inserts(1))
            wait_for(lambda: running.done() or sent("t"))
            shop.send(f"{inserts(2)}; {child('kid', 't')}; INSERT INTO kid VALUES (5, 1); DELETE FROM t")
            with pytest.raises(ConfigError, match=f"--without-cascades {name}.kid$"):
                running.result(30)
        finally:
            pipeline.stop()
    assert (sent("t"), sent("kid")) == (["c", "c"], [])
    with pytest.raises(ConfigError, match=f"cascade into {name}.kid"):
        pipeline.tail(once=True, start="latest", without_cascades="*.u")
    pipeline.tail(once=True, include="*.t")
    product = Product(shop.db, shop.folder)
    product.file.write_text(json.dumps(shop.settings()))
    shop.send("DROP TABLE u")
    flags = ("--once", "--to-topic", name, "--without-cascades", "*.kid")
    stopped = product.invoke("tail", *flags)
    assert stopped.returncode == 1
    assert (sent("t"), sent("kid")) == (["c", "c", "d", "d"], ["t", "c"])
    assert product.invoke("tail", *flags, *stopped.stderr.split()[-2:]).returncode == 0


def test_tail_gives_tables_topics_that_do_not_collide_and_keeps_them(shop):
    name = shop.db.name
    tables = [f"{name}_eu.orders", f"{name}.eu_orders", f"{name}.order_items"]
    source = shop.db.settings | {"include": [f"{name}.*", f"{name}_eu.*"]}
    shop.db.sql(
        f"CREATE DATABASE {name}_eu; {'; '.join(f'CREATE TABLE {table} (id INT PRIMARY KEY)' for table in tables)}"
    )
    shop.name, shop.usual = f"{name}-both", {"sources": {"main": source}}
    shop.pipeline().capture(once=True)

    def publish(*ids):
        shop.send("; ".join(f"INSERT INTO {tables[row_id % 10]} VALUES ({row_id})" for row_id in ids))
        shop.pipeline().tail(to_topic=name, once=True)

    publish(0)
    publish(1, 2)
    shop.usual["sources"]["other"] = shop.db.settings | {"include": f"{name}.u"}
    shop.rules = [{"match": "other:*", "target": "other.u"}]
    publish(11, 10)
    topics = AdminClient({"bootstrap.servers": shop.broker}).list_topics(timeout=60).topics
    found = {
        re.sub("-[0-9a-f]{8}$", "-digest", topic): [key["id"] for key, _ in contents(shop.broker, topic)]
        for topic in topics
        if topic.startswith(f"{name}.")
    }
    assert found == {f"{name}.{tables[0]}": [0, 10], f"{name}.{tables[1]}-digest": [1, 11], f"{name}.{tables[2]}": [2]}


def test_tail_prints_and_publishes(shop):
    name, product = shop.db.name, Product(shop.db, shop.folder)
    product.file.write_text(json.dumps(shop.settings()))
    shop.send("INSERT INTO u VALUES (7, 123.45); UPDATE u SET id = 8; ALTER TABLE t ADD w INT")
    printed = [json.loads(line) for line in product.call("tail", "--once").stdout.splitlines()]
    old, new = {"id": 7, "price": "MDk="}, {"id": 8, "price": "MDk="}
    assert [(event["op"], event["before"], event["after"]) for event in printed] == [
        ("c", None, old),
        ("d", old, None),
        ("c", None, new),
    ]
    lines = product.invoke("tail", "--once", "--format", "canal").stdout.splitlines()
    assert [(event["type"], event["old"]) for event in map(json.loads, lines)] == [
        ("INSERT", None),
        ("UPDATE", [{"id": "7"}]),
        ("ALTER", None),
    ]

    assert product.invoke("tail", "--once", "--to-topic", name).returncode == 0
    shop.send("DELETE FROM u")
    with product.running("tail", "--to-topic", name) as process:
        sent = wait_for(lambda: len(found := contents(shop.broker, f"{name}.{name}.u")) >= 6 and found)
        process.terminate()
        assert process.wait() == 0
    ops = [(key["id"], value and value["op"]) for key, value in sent]
    assert ops == [(7, "c"), (7, "d"), (7, None), (8, "c"), (8, "d"), (8, None)]
    assert partitions_of(shop.broker, f"{name}.{name}.u")[0][3].headers() == [("__debezium.oldkey", b'{"id":7}')]
    assert [value["ddl"] for _, value in contents(shop.broker, name)] == ["ALTER TABLE t ADD w INT"]


@pytest.mark.parametrize("form", ["debezium", pytest.param("schemas", marks=pytest.mark.slow), "canal"])
def test_what_tail_publishes_lands_equal_as_a_feed(rig, form):
    rig.db.sql(EVERY_TYPE_TABLE)
    rig.pipeline().capture(once=True)
    rig.db.sql(every_type_changes())
    rig.pipeline().capture(once=True)
    kind = "canal" if form == "canal" else "debezium"
    rig.pipeline().tail(format=kind, schemas=form == "schemas", to_topic=rig.db.name, once=True)
    declared = f"SELECT column_name, column_type FROM information_schema.columns WHERE table_schema = '{rig.db.name}'"
    given = {} if kind == "canal" else {"*.every": {"columns": dict(rig.db.sql(declared))}}
    feed = {"type": kind, "topics": f"{rig.db.name}.*", "time_zone": "UTC", "tables": given}
    rig.usual = {"sources": {"feed": feed | {"connector": {"decimal.handling.mode": "precise"}}}}
    rig.pipeline().run(once=True)
    assert rig.differences() == []
