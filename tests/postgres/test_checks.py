"""What `check` and `init` say of a PostgreSQL server, and that following each fix works."""

from contextlib import closing
from dataclasses import replace

import pytest

from lakeflow_cdc import Pipeline
from lakeflow_cdc.model.errors import SourceError
from lakeflow_cdc.sources.postgres.checks.server import find_problems
from lakeflow_cdc.sources.postgres.client.connection import connect
from tests.support.pipelines import wait_for
from tests.support.postgres.advice import errors, follow
from tests.support.proxies import Proxy


def made_on_server(db):
    names = "SELECT slot_name::text FROM pg_replication_slots UNION ALL SELECT pubname::text FROM pg_publication"
    return [name for (name,) in db.sql(names) if db.name in name]


def said_of_tables(rig, severity):
    problems = [problem for problem in rig.pipeline().check().problems if problem.severity == severity]
    return [problem for problem in problems if problem.cause.startswith(f"{rig.db.name}.")]


@pytest.fixture
def newcomer(db):
    """The schema, read by a role that may only log in."""
    db.fill("t", 3)
    db.sql(f"CREATE ROLE {db.name} LOGIN PASSWORD 'x'", user="postgres")
    db.keys |= {"user": db.name, "password": "x"}
    return db


def test_following_check_from_a_bare_role_ends_in_an_equal_lake(newcomer, rig):
    newcomer.fill("keyless", 2, "v INT", "n")
    newcomer.sql("CREATE UNLOGGED TABLE fleeting (id INT PRIMARY KEY)")
    with pytest.raises(SourceError, match="may not replicate"):
        rig.pipeline().run(once=True)
    causes = []
    for _ in range(4):
        for problem in rig.pipeline().check().problems:
            if problem.severity != "warning":
                causes.append(problem.cause)
                follow(newcomer.server, problem)
    for wanted in ("not replicate", "not create the pipeline's publication", "not read", "no primary key", "unlogged"):
        assert any(wanted in cause for cause in causes), wanted
    assert rig.pipeline().check().ok
    assert made_on_server(newcomer) == []
    rig.pipeline().run(once=True)
    assert rig.differences() == []
    assert rig.pipeline().check().ok


def test_role_that_only_reads_is_enough_with_the_users_publication(newcomer, rig):
    name = newcomer.name
    newcomer.sql(
        f"ALTER ROLE {name} REPLICATION; GRANT USAGE ON SCHEMA {name} TO {name}; GRANT SELECT ON t TO {name}; "
        f"CREATE PUBLICATION {name} FOR TABLE ONLY t",
        user="postgres",
    )
    newcomer.keys["publication"] = name
    rig.pipeline().run(once=True)
    newcomer.sql("UPDATE t SET v = 1")
    rig.pipeline().run(once=True)
    assert rig.differences() == []


def test_missing_publication_is_made_without_breaking_a_keyless_table(db, rig):
    db.fill("t", 3)
    db.fill("keyless", 2, "v INT", "n")
    db.keys["publication"] = db.name
    with pytest.raises(SourceError, match="has no publication"):
        rig.pipeline().run(once=True)
    assert made_on_server(db) == []
    follow(db.server, *errors(db.config))
    db.sql("UPDATE keyless SET v = 0")
    assert errors(db.config) == []
    assert [problem.cause.partition(":")[0] for problem in said_of_tables(rig, "table")] == [f"{db.name}.keyless"]
    [problem] = errors(db.config.model_copy(update={"publication": db.name.upper()}))
    assert problem.fix.startswith(f"Write {db.name} in")


def test_publication_that_omits_or_filters_is_mended(db, rig):
    db.fill("omitted", 1)
    db.fill("filtered", 1)
    has_filters = db.sql("SELECT current_setting('server_version_num')::int >= 150000") == [(True,)]
    db.sql(f"CREATE PUBLICATION {db.name} FOR TABLE filtered {'WHERE (id > 1)' * has_filters} WITH (publish = insert)")
    db.keys["publication"] = db.name
    assert len(said_of_tables(rig, "table")) == 2
    for _ in range(2):
        for problem in said_of_tables(rig, "table"):
            follow(db.server, problem)
    assert rig.pipeline().check().ok


def test_anothers_publication_with_the_products_name_is_refused(db):
    db.fill("t", 1)
    db.sql(f"CREATE PUBLICATION {db.slot}")
    [problem] = errors(db.config)
    assert "lakeflow-cdc has not made it" in problem.cause


@pytest.mark.parametrize(
    ("made", "database", "cause"),
    [
        ("pg_create_physical_replication_slot('{}')", "app", "is a physical one"),
        ("pg_create_logical_replication_slot('{}', 'pgoutput')", "postgres", "belongs to the database postgres"),
        ("pg_create_logical_replication_slot('{}', 'test_decoding')", "app", "decodes with test_decoding"),
    ],
)
def test_slot_of_another_kind(db, made, database, cause):
    db.fill("t", 1)
    db.sql(f"SELECT {made.format(db.slot)}", user="postgres", dbname=database)
    [problem] = errors(db.config)
    assert cause in problem.cause
    follow(db.server, problem)
    assert errors(db.config) == []


def test_slot_in_use_is_a_problem_unless_capture_uses_it(db):
    db.fill("t", 1)
    db.sql(f"SELECT pg_create_logical_replication_slot('{db.slot}', 'pgoutput')", user="postgres")
    start = f"START_REPLICATION SLOT {db.slot} LOGICAL 0/0 (proto_version '1', publication_names 'any')".encode()
    with db.connect(user="postgres", replication="database", application_name="debezium") as other:
        other.pgconn.exec_(start)
        wait_for(lambda: db.sql(f"SELECT active FROM pg_replication_slots WHERE slot_name = '{db.slot}'")[0][0])
        [problem] = errors(db.config)
        assert "in use by debezium" in problem.cause
        other.close()
    wait_for(lambda: errors(db.config) == [])
    with closing(connect(db.config, replication=True)) as capture:
        capture.pgconn.exec_(start)
        wait_for(lambda: db.sql(f"SELECT active FROM pg_replication_slots WHERE slot_name = '{db.slot}'")[0][0])
        assert errors(db.config) == []


def test_proxy_that_passes_everything_on_is_no_pooler(db):
    db.fill("t", 1)
    with Proxy(db.server.port) as proxy:
        assert errors(replace(db, keys={"port": proxy.port}).config) == []


def test_entry_of_include_that_matches_nothing_is_explained(db):
    db.sql(
        "CREATE TABLE orders (id INT PRIMARY KEY) PARTITION BY RANGE (id); "
        "CREATE TABLE part PARTITION OF orders DEFAULT; "
        'CREATE MATERIALIZED VIEW report AS SELECT 1; CREATE TABLE "Lines" (id INT PRIMARY KEY)'
    )
    for glob, advice in (
        ("{}.part", "write {}.orders in its place"),
        ("{}.report", "is a view, and the WAL has no changes"),
        ("app.{}.orders", "Write {}.orders in place"),
        ('{}."Lines"', "Write {}.Lines in place"),
        ("{}.ORDERS", "The nearest table is {}.orders"),
        ("app.Lines", 'Write "*.Lines" in place'),
    ):
        [problem] = errors(replace(db, keys={"include": glob.format(db.name)}).config)
        assert advice.format(db.name) in str(problem)


def test_warnings_of_tables(db, rig):
    db.sql(
        "CREATE TABLE plain (id INT PRIMARY KEY, price NUMERIC(9, 2)); "
        "CREATE TABLE keyless (v INT); ALTER TABLE keyless REPLICA IDENTITY FULL; "
        "CREATE TABLE ruled (v INT NOT NULL); ALTER TABLE ruled REPLICA IDENTITY FULL; "
        "CREATE TABLE wide (id INT PRIMARY KEY, amount NUMERIC, amounts NUMERIC[]); "
        "CREATE TABLE computed (id INT PRIMARY KEY, twice INT GENERATED ALWAYS AS (id * 2) STORED)"
    )
    rig.rules = [{"match": "*.ruled", "key": "v"}]
    said = {problem.cause.split()[0].partition(".")[2]: problem for problem in said_of_tables(rig, "warning")}
    lacks_generated = db.sql("SELECT current_setting('server_version_num')::int < 180000") == [(True,)]
    assert said.keys() == {"keyless", "ruled", "wide"} | ({"computed"} if lacks_generated else set())
    assert "multiset" in said["keyless"].cause
    assert said["wide"].cause.endswith("land as text: amount, amounts.")
    [unindexed] = [problem for problem in said_of_tables(rig, "warning") if "no B-tree index" in problem.cause]
    follow(db.server, unindexed)
    [remaining] = [problem for problem in said_of_tables(rig, "warning") if ".ruled " in problem.cause]
    assert "a duplicate stops" in remaining.cause
    assert any("no limit on the WAL" in problem.cause for problem in find_problems("main", db.config))


def test_init_writes_a_file_that_passes_check(db, tmp_path, monkeypatch):
    db.fill("t", 30)
    db.sql("CREATE TABLE keyless (v INT)")
    address = f"127.0.0.1:{db.server.port}"
    text = Pipeline.init(
        f"postgresql://cdc:{db.server.password}@{address},localhost:{db.server.port}/app?schema={db.name}"
    )
    assert db.server.password not in text
    for wanted in ("name: app", "database: app", "password: ${PGPASSWORD}", "REPLICA IDENTITY", f"- {db.name}.keyless"):
        assert wanted in text
    monkeypatch.setenv("PGPASSWORD", db.server.password)
    (tmp_path / "pipeline.yaml").write_text(text)
    found = Pipeline(tmp_path / "pipeline.yaml").check()
    assert found.ok, found.problems
    assert [route.table for route in found.routes] == [f"{db.name}.t"]
    assert f"- {db.name}.*" in Pipeline.init(f"postgres://cdc@{address}/app")
    assert db.sql("SELECT FROM pg_replication_slots WHERE slot_name LIKE '%init%'") == []
    with pytest.raises(SourceError, match=r"password authentication failed.* PGPASSWORD"):
        Pipeline.init(f"postgres://cdc:wrong@{address}/app")
