"""Runs a release, and keeps what it leaves behind in the middle of its work.

    python tests/stored/write.py <the release's tree> <name>

`<name>.tar.xz` then has a folder and a pipeline file for Delta, for Iceberg and for the embedded broker; the other
pipelines' topics; and the source, as its binlog and the SQL that makes its tables again.
"""

import json
import os
import shutil
import sys
import tarfile
from base64 import b64encode
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

# Iceberg's files name each other by whole paths, so an archive is made and unpacked in the same place.
HOME = Path("/tmp/lakeflow-cdc-stored")
UNNEEDED = ("checkpoints", "locks", "logs")

COPIED = """
CREATE TABLE parent (id INT PRIMARY KEY, v INT, mail TEXT);
CREATE TABLE child (id INT PRIMARY KEY, v INT, j JSON, FOREIGN KEY (v) REFERENCES parent (id) ON DELETE CASCADE);
CREATE TABLE keyless (v INT);
CREATE TABLE shard_a (id INT PRIMARY KEY, v INT);
CREATE TABLE shard_b (id INT PRIMARY KEY, v INT);
CREATE TABLE converted (id INT PRIMARY KEY, v INT);
INSERT INTO parent VALUES (1, 0, 'a'), (2, 0, 'b'), (3, 0, 'c');
INSERT INTO child VALUES (1, 1, '[1]'), (2, 2, '[2]'), (3, 3, '[3]');
INSERT INTO keyless VALUES (0), (1), (1);
INSERT INTO shard_a VALUES (1, 10), (2, 20);
INSERT INTO shard_b VALUES (1, 30), (2, 40);
INSERT INTO converted VALUES (1, 0)
"""
MERGED_BUT_NOT_RECORDED = """
UPDATE parent SET v = 1 WHERE id = 1;
INSERT INTO keyless VALUES (1);
UPDATE shard_a SET v = 11 WHERE id = 1
"""
COPIED_BUT_NOT_LIVE = """
CREATE TABLE late (id INT PRIMARY KEY, size ENUM('s', 'm'));
INSERT INTO late VALUES (1, 's'), (2, 's'), (3, 'm'), (4, 'm'), (5, 's')
"""
CAPTURED = """
DELETE FROM parent WHERE id = 2;
UPDATE child SET j = '{"a": 1.5}' WHERE id = 3;
DELETE FROM late WHERE id > 3;
ALTER TABLE keyless ADD w INT DEFAULT 4;
DELETE FROM keyless WHERE v = 0;
DELETE FROM shard_a WHERE id = 2;
ALTER TABLE converted MODIFY v TEXT
"""
# The binlog has no names, so only a stored definition can tell what this row's columns were.
IN_THE_BINLOG = """
UPDATE late SET size = 'm' WHERE id = 1;
ALTER TABLE late RENAME COLUMN size TO fit;
INSERT INTO shard_a VALUES (3, 50)
"""


def pipeline_files(name):
    """Without the addresses and the password."""
    prefix = name.replace(".", "-")
    mysql = {"type": "mysql", "host": "127.0.0.1", "user": "cdc", "include": ["sample.*"]}
    feed = {"type": "debezium", "topics": f"feed-{prefix}", "tables": {"*": {"columns": {"id": "int", "v": "int"}}}}
    files = {
        format: {
            "sources": {"main": mysql, "fed": feed},
            "sink": {"format": format, "path": str(HOME / name / format)},
            "kafka": {"topic_prefix": prefix},
            "snapshot": {"chunk_rows": 3},
            "hash_key": "key",
            "rules": [
                {"match": "sample.parent", "mode": "history", "columns": {"hash": "mail"}},
                {"match": "sample.shard_*", "target": "sample.shards"},
            ],
            "views": [{"target": "sample.total", "sql": "SELECT SUM(v) AS v FROM sample.shards"}],
        }
        for format in ("delta", "iceberg")
    }
    files["embedded"] = {
        "sources": {"main": mysql | {"include": ["sample.shard_a"]}},
        "sink": {"format": "delta", "path": str(HOME / name / "embedded")},
        "kafka": {"retention": "36500d"},
    }
    return {key: {"version": 1, "name": key} | keys for key, keys in files.items()}


def connected(keys, mysql, broker):
    main = keys["sources"]["main"] | {"port": mysql.port, "password": mysql.password}
    kafka = keys["kafka"] | ({} if keys["name"] == "embedded" else {"bootstrap_servers": broker})
    return keys | {"sources": keys["sources"] | {"main": main}, "kafka": kafka}


@contextmanager
def empty_folder(name):
    from filelock import FileLock

    with FileLock(f"{HOME}.lock"):
        shutil.rmtree(HOME, ignore_errors=True)
        (HOME / name).mkdir(parents=True)
        try:
            yield HOME / name
        finally:
            shutil.rmtree(HOME)


def record(folder, scratch):
    """All that this imports is the release's."""
    from lakeflow_cdc import Pipeline
    from lakeflow_cdc.config.schema import SparkConfig
    from lakeflow_cdc.local import spark as local_spark
    from lakeflow_cdc.local.broker import embedded_broker
    from lakeflow_cdc.local.mysql import local_mysql
    from tests.support.crashes import crash_after_work
    from tests.support.feeds import Feed, event
    from tests.support.pipelines import FAST_JVM

    files, scripts = pipeline_files(folder.name), []
    config = SparkConfig(master="local[2]", conf=FAST_JVM | {"spark.sql.warehouse.dir": str(scratch / "warehouse")})
    spark = local_spark.start(local_spark.settings(config, {"iceberg"}), scratch / "spark.log")
    with ExitStack() as stack:
        mysql = stack.enter_context(local_mysql(scratch / "mysql", settings=()))
        kafka = folder / "embedded" / "_cdc" / "embedded" / "kafka"  # its broker serves the other two as well
        broker = stack.enter_context(embedded_broker(kafka, scratch / "kafka.log"))
        feed = Feed(broker, files["delta"]["sources"]["fed"]["topics"])
        *lakes, embedded = (Pipeline(connected(keys, mysql, broker), spark) for keys in files.values())

        def change(script, *events):
            scripts.append(script)
            mysql.sql(script, "sample")
            for position, op, *images in events:
                before, after = (row and {"id": row[0], "v": row[1]} for row in images)
                feed.send(event(op, before, after, position, table="items", db="sample"))

        mysql.sql("CREATE DATABASE sample")
        change(COPIED, (10, "c", None, (1, 0)), (20, "c", None, (2, 0)))
        for pipeline in (*lakes, embedded):
            assert {table.state for table in pipeline.run(once=True).tables} == {"live"}
        change(MERGED_BUT_NOT_RECORDED, (30, "u", (1, 0), (1, 1)))
        for pipeline in lakes:
            pipeline.capture(once=True)
            with crash_after_work():
                pipeline.apply(once=True)
        change(COPIED_BUT_NOT_LIVE)
        for pipeline in lakes:
            pipeline.snapshot()
        with lakes[0].changes("reader", include="sample.shard_a") as consumer:
            consumer.ack(consumer.get(timeout=60).id)
        change(CAPTURED, (40, "d", (2, 0), None), (50, "u", (1, 1), (1, 2)))
        for pipeline in (*lakes, embedded):
            pipeline.capture(once=True)
        change(IN_THE_BINLOG, (30, "u", (1, 0), (1, 1)), (60, "c", None, (3, 0)))  # only the state tells that repeat
        topics = topics_of(broker, (feed.topic, files["delta"]["kafka"]["topic_prefix"]))
    (folder / "mysql").mkdir()
    for file in (*(data := scratch / "mysql" / "data").glob("binlog.*"), data / "auto.cnf"):
        shutil.copy(file, folder / "mysql")
    (folder / "source.sql").write_text(";".join(scripts))
    (folder / "pipelines.json").write_text(json.dumps(files, indent=1))
    (folder / "topics.json").write_text(json.dumps(topics, default=lambda data: b64encode(data).decode()))


def topics_of(broker, prefixes):
    """Each committed message's offset, key and value."""
    from confluent_kafka.admin import AdminClient

    from tests.support.feeds import partitions_of

    admin = AdminClient({"bootstrap.servers": broker})
    names = sorted(name for name in admin.list_topics(timeout=60).topics if name.startswith(prefixes))
    return {
        name: [(message.offset(), message.key(), message.value()) for message in partitions_of(broker, name)[0]]
        for name in names
    }


def packed(member):
    name = Path(member.name).name
    if name in UNNEEDED or name.endswith(".lock") or (name.startswith(".") and name.endswith(".crc")):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(tree, name):
    sys.path[0] = os.environ["PYTHONPATH"] = str(Path(tree).resolve())
    sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"
    with empty_folder(name) as folder, TemporaryDirectory() as scratch:
        record(folder, Path(scratch))
        with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz"), "w:xz") as archive:
            archive.add(folder, ".", filter=packed)


if __name__ == "__main__":
    main(*sys.argv[1:])
