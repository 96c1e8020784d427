"""Each problem is found before Spark starts, and the fix that is printed works."""

import re
import socket

import pytest
from ruamel.yaml import YAML

from lakeflow_cdc import ConfigError, Pipeline, SourceError
from lakeflow_cdc.local.children import free_ports
from lakeflow_cdc.sources.mysql.client import connection
from lakeflow_cdc.topic import client
from tests.support import servers
from tests.support.product import Product


@pytest.fixture
def pipeline(db, tmp_path):
    db.sql("CREATE TABLE t (id INT PRIMARY KEY, secret INT)")

    def make(more=None, **source):
        settings = {"sources": {"main": db.settings | source}, "sink": {"path": tmp_path / "lake"}}
        return Pipeline({"version": 1, "name": "checked"} | settings | (more or {}))

    return make


def only_problem(pipeline):
    found = pipeline.check()
    assert not found.ok
    (problem,) = found.problems
    return problem


def test_sound_pipeline_lists_its_tables_and_changes_nothing(db, pipeline, tmp_path):
    position, found = db.position(), pipeline().check()
    assert (found.ok, found.problems) == (True, ())
    assert [(route.table, route.location) for route in found.routes] == [
        (f"{db.name}.t", str(tmp_path / "lake" / db.name / "t"))
    ]
    assert (list(tmp_path.iterdir()), db.position()) == ([], position)


def test_wrong_password_is_refused_before_anything_starts(pipeline, tmp_path):
    with pytest.raises(SourceError, match=r"(?s)Access denied.*`password`") as refusal:
        pipeline(password="not-this").run(once=True)
    assert "not-this" not in str(refusal.value)
    assert list(tmp_path.iterdir()) == []


def test_closed_port(pipeline):
    assert "`host` and `port`" in only_problem(pipeline(port=free_ports(1)[0])).fix


def test_port_that_never_greets(pipeline, monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "`host` and `port`" in only_problem(pipeline(port=silent.getsockname()[1])).fix


@pytest.mark.parametrize(
    ("granted", "wanted"),
    [
        ("SELECT, REPLICATION CLIENT ON *.*", "REPLICATION SLAVE"),
        ("SELECT, REPLICATION SLAVE ON *.*", "REPLICATION CLIENT"),
        ("REPLICATION SLAVE, REPLICATION CLIENT ON *.*", "SELECT"),
        ("REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {user}; GRANT SELECT (id) ON t", "SELECT"),
    ],
)
def test_missing_grant(db, pipeline, granted, wanted):
    db.sql(f"CREATE USER {db.name} IDENTIFIED BY 'pässword'; GRANT {granted.format(user=db.name)} TO {db.name}")
    checked = pipeline(user=db.name, password="pässword")
    db.sql(re.search(f"GRANT {wanted} .*;", only_problem(checked).fix)[0])
    assert checked.check().ok


@pytest.mark.parametrize(
    ("setting", "value"),
    [("binlog_format", "MIXED"), ("binlog_row_image", "MINIMAL")],
)
def test_wrong_setting(db, pipeline, setting, value):
    db.sql(f"SET GLOBAL {setting} = {value}")
    problem = only_problem(pipeline())
    db.sql(problem.fix.partition(";")[0])
    assert f"{setting}={value}" in problem.cause
    assert pipeline().check().ok


def test_server_without_a_binlog(pipeline, tmp_path):
    with servers.start(tmp_path / "server", more=["--skip-log-bin"]) as server:
        server.sql("CREATE DATABASE d; CREATE TABLE d.t (id INT PRIMARY KEY)")
        assert "log_bin=OFF" in only_problem(pipeline(**server.source("d.*"))).cause


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("bad (id INT PRIMARY KEY) ENGINE = MERGE", "engine"),
        ("bad (id INT PRIMARY KEY, _CDC_op INT)", "starts with _cdc"),
    ],
)
def test_table_that_cannot_be_replicated(db, pipeline, table, cause):
    db.sql(f"CREATE TABLE {table}")
    problem = only_problem(pipeline())
    assert problem.cause.startswith(f"{db.name}.bad: ")
    assert cause in problem.cause
    assert pipeline(exclude=["*.bad"]).check().ok


@pytest.mark.parametrize(
    ("table", "rule", "cost"),
    [
        ("u (id INT UNIQUE)", {}, "multiset"),
        ("u (id INT PRIMARY KEY)", {"key": []}, "multiset"),
        ("u (id INT, KEY (id))", {"key": "id"}, "no unique index"),
        ("u (id INT PRIMARY KEY, v INT)", {"key": ["v", "id"]}, "no index that leads"),
        ("u (id INT PRIMARY KEY) ENGINE = MyISAM", {}, "holds up writers"),
        ("u (id INT PRIMARY KEY, up INT, FOREIGN KEY (up) REFERENCES u (id) ON DELETE CASCADE)", {}, "within it"),
    ],
)
def test_what_a_table_costs_is_a_warning(db, pipeline, table, rule, cost):
    db.sql(f"CREATE TABLE {table}")
    found = pipeline({"rules": [{"match": "*.u", **rule}]}).check()
    assert (found.ok, len(found.routes)) == (True, 2)
    assert [cost in problem.cause for problem in found.problems] == [True]


def test_key_that_names_no_column(pipeline):
    assert "no such column" in only_problem(pipeline({"rules": [{"match": "*.t", "key": "di"}]})).cause


@pytest.mark.parametrize(
    "shorten",
    [
        "SET GLOBAL binlog_expire_logs_seconds = 7200",
        # As RDS has it at first.
        "SET sql_log_bin = 0; CREATE TABLE mysql.rds_configuration (name TEXT, value TEXT); "
        "INSERT INTO mysql.rds_configuration VALUES ('binlog retention hours', NULL); "
        "CREATE PROCEDURE mysql.rds_set_configuration (n TEXT, v TEXT) UPDATE mysql.rds_configuration SET value = v",
    ],
    ids=["own server", "rds"],
)
def test_binlog_that_is_kept_less_than_a_day(db, pipeline, shorten):
    db.sql(shorten)
    (warning,) = pipeline().check().problems
    db.sql(f"SET sql_log_bin = 0; {warning.fix.partition(';')[0]}")
    assert (warning.severity, "less than a day" in warning.cause) == ("warning", True)
    assert pipeline().check().problems == ()


@pytest.mark.slow
def test_parent_that_the_binlog_leaves_out_stops_its_child(pipeline, tmp_path):
    with servers.start(tmp_path / "server", more=["--binlog-ignore-db=unlogged"]) as server:
        server.sql(
            "CREATE DATABASE unlogged; CREATE TABLE unlogged.p (id INT PRIMARY KEY); CREATE DATABASE d; "
            "CREATE TABLE d.t (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES unlogged.p (id) ON DELETE CASCADE)"
        )
        problem = only_problem(pipeline(**server.source("d.*")))
        assert (problem.severity, "unlogged.p, which cascade" in problem.cause) == ("table", True)


def test_tables_that_differ_only_by_case(db, pipeline):
    db.sql("CREATE TABLE T (id INT PRIMARY KEY)")
    assert ["one name" in problem.cause for problem in pipeline().check().problems] == [True, True]


def test_glob_that_matches_nothing_is_a_warning_beside_one_that_does(db, pipeline):
    found = pipeline(include=[f"{db.name}.*", "absent.*"]).check()
    assert found.ok
    assert ["absent.*" in problem.cause for problem in found.problems] == [True]


def test_view_is_said_to_be_a_view(db, pipeline):
    db.sql("CREATE VIEW v AS SELECT id FROM t")
    problem = only_problem(pipeline(include=[f"{db.name}.v"]))
    assert f"{db.name}.v is a view" in problem.cause
    assert "GRANT" not in problem.fix
    assert pipeline().check().problems == ()


@pytest.mark.parametrize("misspelt", ["custmers", "Customers", "customer", "cusotmers", "customes*"])
def test_misspelt_table_gets_the_nearest_name(db, pipeline, misspelt):
    db.sql("CREATE TABLE customers (id INT PRIMARY KEY); CREATE TABLE costumes (id INT PRIMARY KEY)")
    [problem] = pipeline(include=[f"{db.name}.t", f"{db.name}.{misspelt}"]).check().problems
    assert (problem.severity, problem.cause.endswith(f"The nearest table is {db.name}.customers.")) == ("warning", True)
    assert "GRANT" not in problem.fix


@pytest.mark.parametrize(
    ("expression", "tables"),
    [
        (r"DB\..*", "orders_1 orders_22 t"),
        (r"DB\\.orders_\\d+", "orders_1 orders_22"),
        (r"^DB\.(t|orders_[0-9]{2})$", "orders_22 t"),
        (r"DB.t, DB.orders_1", "orders_1 t"),
        (r"DB\.t|DB\.orders_2.+", "orders_22 t"),
        (r"re:DB.orders_.*", "orders_1 orders_22"),
    ],
)
def test_regular_expression_gets_globs_that_work(db, pipeline, expression, tables):
    db.sql("CREATE TABLE orders_1 (id INT PRIMARY KEY); CREATE TABLE orders_22 (id INT PRIMARY KEY)")
    problem = only_problem(pipeline(include=[expression.replace("DB", db.name)]))
    assert "regular expression" in problem.cause
    globs = YAML().load(f"[{problem.fix.removeprefix('Write ').removesuffix(' in its place.')}]")
    assert {route.table for route in pipeline(include=list(globs)).check().routes} == {
        f"{db.name}.{table}" for table in tables.split()
    }


def test_only_a_name_that_is_like_no_other_gets_a_grant(db, pipeline):
    assert "GRANT SELECT" in only_problem(pipeline(include=["unseen.invoices"])).fix
    assert "is excluded" in only_problem(pipeline(exclude=[f"{db.name}.t"])).cause


def test_target_that_holds_other_data(db, pipeline, tmp_path):
    (tmp_path / "lake" / db.name / "t").mkdir(parents=True)
    (tmp_path / "lake" / db.name / "t" / "theirs.csv").touch()
    assert "not this pipeline's" in only_problem(pipeline()).cause


def test_sink_that_is_a_file(pipeline, tmp_path):
    (tmp_path / "lake").touch()
    with pytest.raises(ConfigError, match=r"sink\.path"):
        pipeline().snapshot()


def test_unreachable_kafka(pipeline, monkeypatch):
    monkeypatch.setattr(client, "REACH_SECONDS", 0.2)
    problem = only_problem(pipeline({"kafka": {"bootstrap_servers": f"127.0.0.1:{free_ports(1)[0]}"}}))
    assert "Cannot reach Kafka" in problem.cause


def test_embedded_broker_is_refused_for_a_cluster_even_one_that_cannot_be_had(db, tmp_path):
    db.fill("t", 1)
    product = Product(db, tmp_path)  # in a process of its own, where no Spark is active
    product.write(spark={"master": "no such master"})
    done = product.call("check")
    assert re.findall(r"kafka.bootstrap_servers|Spark did not start", done.stdout) == [
        "kafka.bootstrap_servers",
        "Spark did not start",
    ], done.stderr
    assert done.returncode
