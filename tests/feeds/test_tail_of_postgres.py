"""`tail` on a PostgreSQL source: beside a real Debezium, and as the feed of another pipeline."""

import json
from datetime import UTC

import pytest

from tests.support import peers
from tests.support.feeds import contents
from tests.support.postgres.every_type import CHANGES, EVERY_TYPE, TABLES, VALUES

pytestmark = pytest.mark.slow


@pytest.fixture
def db(pg):
    return pg


def test_our_messages_equal_debeziums_own(rig):
    db, ours, theirs = rig.db, f"ours-{rig.db.name}", f"feed-{rig.db.name}"
    db.sql(f"{TABLES}; CREATE TABLE marks AS SELECT 0 id; ALTER TABLE marks ADD PRIMARY KEY (id)")
    rig.pipeline().capture(once=True)
    # Debezium would misread the forms in which the server prints for the product's own role.
    settings = peers.debezium(rig.folder, rig.broker, theirs, db.server.port, "postgres", db.server.password, 1) | {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "database.dbname": db.config.database,
        "schema.include.list": db.name,
        "plugin.name": "pgoutput",
        "publication.name": db.slot,
        "slot.name": f"debezium_{db.name}",
    }
    with peers.running("debezium", rig.folder, settings) as until:
        until(lambda: contents(rig.broker, f"{theirs}.{db.name}.marks"))
        db.sql(f"{CHANGES}; INSERT INTO marks VALUES (1)")
        until(lambda: len(contents(rig.broker, f"{theirs}.{db.name}.marks")) == 2)
    rig.pipeline().capture(once=True)
    rig.pipeline().tail(to_topic=ours, once=True, schemas=True)
    tables = ("every", "required", "large", "whole", "keyless")
    sent = {prefix: {t: contents(rig.broker, f"{prefix}.{db.name}.{t}") for t in tables} for prefix in (ours, theirs)}
    for table in ("every", "required"):  # The deliberate difference: Debezium drops a numeric's trailing zeros.
        inserted = (sent[prefix][table][0][1]["payload"]["after"] for prefix in (ours, theirs))
        assert [row.pop("free")["scale"] for row in inserted] == [4, 3]

    def essence(key, value):
        payload = value and {name: value["payload"].get(name) for name in ("op", "before", "after")}
        return key and key["payload"], payload

    def fields(prefix):
        row = sent[prefix]["every"][0][1]["schema"]["fields"][0]["fields"]
        return [[field.get(part) for part in ("field", "type", "name", "parameters", "optional")] for field in row]

    for table in tables:
        assert [essence(*message) for message in sent[ours][table]] == [
            essence(*message) for message in sent[theirs][table]
        ]
    assert fields(ours) == fields(theirs)


def test_a_feed_of_our_messages_lands_equal(rig):
    db, prefix = rig.db, f"ours-{rig.db.name}"
    db.sql(f"{TABLES}; INSERT INTO every VALUES (9, {VALUES})")
    rig.pipeline().run(once=True)
    db.sql(CHANGES)
    rig.pipeline().capture(once=True)
    tables = [f"*.{table}" for table in ("every", "large", "whole", "keyless")]
    rig.pipeline().tail(to_topic=prefix, start="snapshot", once=True, schemas=True, include=tables)
    rig.name, rig.folder = f"{db.name}_fed", rig.folder / "fed"
    rig.rules = [{"match": "*.keyless", "key": []}]
    rig.usual = {"sources": {"main": {"type": "debezium", "topics": f"{prefix}.*"}}}
    rig.pipeline().run(once=True)
    assert rig.differences("whole", "keyless") == []
    rows = {row["id"]: row for row in rig.landed("every").to_pylist()}
    for key, op in ((9, "r"), (1, "c")):
        row = rows[key] | {name: rows[key][name].astimezone(UTC) for name in ("zoned", "coarse")}
        assert {name: str(row[name]) for name in EVERY_TYPE} == {
            name: str(case[2]) for name, case in EVERY_TYPE.items()
        }
        assert row["_cdc_op"] == op
    [(*landed, texts, numbers)] = rig.rows("large", "id", "v", "body", "data", "texts", "numbers")
    assert [(*landed, json.loads(texts), json.loads(numbers))] == db.sql("SELECT * FROM large")
