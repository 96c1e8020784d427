"""A database whose encoding is not UTF-8."""

import pytest

from tests.support.postgres import servers
from tests.support.postgres.schema import PostgresSchema


@pytest.fixture
def db():
    with servers.start() as server:
        server.sql("DROP DATABASE app", user="postgres", dbname="postgres")
        create = "CREATE DATABASE app OWNER app ENCODING WIN1252 TEMPLATE template0"
        server.sql(create, user="postgres", dbname="postgres")
        yield PostgresSchema.create(server, "own")


@pytest.mark.slow
def test_a_character_with_no_unicode_form_stops_only_its_table(rig):
    rig.db.keys["publication"] = "é"
    rig.db.play("""
        CREATE TABLE "café" (id int PRIMARY KEY, "naïve" text, words text[]) PARTITION BY RANGE (id);
        CREATE TABLE part PARTITION OF "café" DEFAULT; CREATE TABLE bad (id int PRIMARY KEY, a text);
        CREATE PUBLICATION "é" FOR TABLE "café", bad""")
    rig.pipeline().run(once=True)
    rig.db.play(r"""
        INSERT INTO "café" VALUES (1, '5 €', '{œ,a}'), (2, NULL, NULL), (3, 'plain', '{}'), (4, 'Ã©', NULL);
        INSERT INTO bad VALUES (1, E'\x81'); ALTER TABLE "café" ADD added text DEFAULT 'ß';
        UPDATE "café" SET "naïve" = 'ü' WHERE id = 2""")
    rig.pipeline().run(once=True)
    assert rig.differences("café") == []
    assert (rig.status("café").state, rig.status("café").copies) == ("live", 1)
    assert (rig.status("bad").state, "UTF-8" in rig.status("bad").reason) == ("stopped", True)
