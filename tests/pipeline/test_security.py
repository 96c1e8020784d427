"""TLS and SASL against real servers, and where passwords must not turn up."""

import json
import subprocess
import uuid

import pytest

from lakeflow_cdc import ConfigError, Pipeline
from lakeflow_cdc.apply.read import topic_reader
from lakeflow_cdc.config.security import KafkaAuth, TlsConfig
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.topic import cluster
from lakeflow_cdc.topic.client import Topic
from tests.support import secured, servers
from tests.support.database import Database
from tests.support.pipelines import FAST_JVM, Rig, wait_for
from tests.support.product import Product
from tests.support.secured import MARK, PASSWORD
from tests.support.sinks import read_with_deltalake

PROTOCOLS = ["SSL", "SASL_SSL", "SASL_PLAINTEXT"]


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return secured.Keys.make(tmp_path_factory.mktemp("keys"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, keys):
    with secured.mysql(tmp_path_factory.mktemp("guarded") / "mysql", keys) as started:
        yield started


@pytest.fixture(scope="module")
def kafkas(tmp_path_factory, keys):
    with secured.broker(tmp_path_factory.mktemp("guarded"), keys) as started:
        yield started


@pytest.fixture
def db(server):
    made = Database.create(server, f"db_{uuid.uuid4().hex[:8]}")
    made.fill("t", 30)
    return made


def source(db, user="secure", **more):
    return db.settings | {"user": user, "password": PASSWORD} | more


def line_of_key(keys):
    return TlsConfig(**keys.of_client).key.get_secret_value().splitlines()[-3]


def errors(folder, main, **more):
    settings = {"version": 1, "name": "a", "sources": {"main": main}, "sink": {"path": folder}} | more
    found = "\n".join(str(problem) for problem in Pipeline(settings).check().problems if problem.is_fatal)
    assert MARK not in found
    return found


def test_each_tls_mode_checks_what_it_says(db, keys, tmp_path):
    def tried(user="secure", host="127.0.0.1", **tls):
        return errors(tmp_path, source(db, user, host=host, tls=tls))

    ca, stranger = keys.ca.cert, keys.stranger.cert
    assert "Access denied" in tried(mode="DISABLED")
    assert tried(mode="PREFERRED") == tried(mode="REQUIRED") == ""
    assert tried(mode="VERIFY_CA", ca=ca, host="localhost") == tried(ca=ca) == tried(ca=ca.read_text()) == ""
    for refused in (tried(mode="VERIFY_CA", ca=stranger), tried(ca=stranger), tried(), tried(ca=ca, host="localhost")):
        assert "certificate verify failed" in refused
        assert "Check `tls`" in refused
    assert "Access denied" in tried("certified", ca=ca)
    assert tried("certified", **keys.of_client) == ""


@pytest.mark.slow
def test_required_tls_refuses_a_server_without_it(tmp_path):
    with servers.start(tmp_path / "mysql", more=["--tls-version="]) as plain:
        plain.sql("CREATE DATABASE a; CREATE TABLE a.t (id INT PRIMARY KEY)")
        assert "Check `tls`" in errors(tmp_path, plain.source("a.*") | {"tls": "REQUIRED"})
        assert errors(tmp_path, plain.source("a.*") | {"tls": "PREFERRED"}) == ""


def test_check_names_what_kafka_refuses(db, keys, kafkas, tmp_path):
    def tried(host="127.0.0.1", **auth):
        usual = kafkas["SASL_SSL"]
        address = usual["bootstrap_servers"].replace("127.0.0.1", host)
        return errors(tmp_path, db.settings, kafka={"bootstrap_servers": address, "auth": usual["auth"] | auth})

    assert tried() == ""
    assert "Authentication failed" in tried(password=f"{MARK}!")
    assert "certificate verify failed" in tried(ca=keys.stranger.cert)
    assert "certificate verify failed" in tried(host="localhost")


def test_login_that_is_refused_while_a_job_runs_is_not_retried(kafkas, monkeypatch):
    monkeypatch.setattr(cluster, "TIMEOUT_SECONDS", 0.5)
    usual = kafkas["SASL_PLAINTEXT"]
    topic = Topic(usual["bootstrap_servers"], "any", auth=KafkaAuth(**usual["auth"] | {"password": f"{MARK}!"}))
    with pytest.raises(ConfigError, match=r"Authentication failed.*Check `kafka.auth`") as refused:
        topic.offsets()
    assert MARK not in str(refused.value)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_pipeline_runs_over_it_and_no_plan_shows_a_secret(db, keys, kafkas, spark, tmp_path, protocol, capsys):
    usual = {"sources": {"main": source(db, "certified", tls=keys.of_client)}, "kafka": kafkas[protocol]}
    rig = Rig(db, "", spark, tmp_path, usual=usual)
    rig.pipeline().snapshot()
    db.sql("UPDATE t SET v = 1 WHERE id < 9; DELETE FROM t WHERE id = 20")
    rig.pipeline().run(once=True)
    assert rig.differences() == []
    assert rig.status("t").copies == 1

    config = load(rig.settings())
    topic = Topic.of(config, "main", config.kafka.bootstrap_servers)
    topic_reader.stream(spark, {topic: 0}).explain(extended=True)
    topic_reader.read(spark, topic, range(1)).explain(extended=True)
    shown = capsys.readouterr().out + repr(config) + repr(topic)
    assert "kafka" in shown
    assert MARK not in shown
    assert line_of_key(keys) not in shown


@pytest.mark.slow
def test_no_password_is_left_anywhere(db, keys, kafkas, tmp_path, monkeypatch):
    for name, value in (("OF_MYSQL", PASSWORD), ("OF_KAFKA", MARK), ("OF_S3", "Zq7s3key")):
        monkeypatch.setenv(name, value)
    (events := tmp_path / "events").mkdir()  # they hold Spark's conf and every plan
    conf = {"spark.eventLog.enabled": True, "spark.eventLog.dir": str(events), "spark.eventLog.compress": False}
    conf |= FAST_JVM | {"spark.log.level": "INFO", "spark.hadoop.fs.s3a.secret.key": "${OF_S3}"}
    product, usual = Product(db, tmp_path), kafkas["SASL_SSL"]
    product.write(
        sources={"main": source(db, "certified", password="${OF_MYSQL}", tls=keys.of_client)},
        kafka=usual | {"auth": usual["auth"] | keys.of_client | {"password": "${OF_KAFKA}"}},
        spark={"conf": conf},
    )
    with (tmp_path / "stderr").open("w") as stderr, product.running("run", "--verbose", stderr=stderr) as process:
        wait_for(product.is_equal)
        db.sql("UPDATE t SET v = 2")
        wait_for(product.is_equal)
        seen = subprocess.run(["ps", "-ww", "-o", "args", *product.processes()], capture_output=True, text=True).stdout
        process.terminate()
        assert process.wait() == 0
    assert "java" in seen
    for name in ("OF_KAFKA", "OF_MYSQL"):
        monkeypatch.setenv(name, f"{MARK} is wrong")
        failed = product.call("run", "--once", "--verbose")
        assert failed.returncode == 2
        seen += failed.stdout + failed.stderr

    places = {"the commands": seen.encode()} | {
        file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()
    }
    assert any(b"SparkListenerSQLExecutionStart" in content for content in places.values())
    for log in tmp_path.glob("lake/_cdc/cli/control/*"):
        places[log] = json.dumps(read_with_deltalake(str(log)).to_pylist(), default=str).encode()
    secrets = (MARK.encode(), b"Zq7s3key", line_of_key(keys).encode())
    assert [str(place) for place, content in places.items() if any(secret in content for secret in secrets)] == []
