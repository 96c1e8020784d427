"""The embedded broker's login, the state's modes, and a state from before there were either."""

import re
import stat
import subprocess
from pathlib import Path

import pytest
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from lakeflow_cdc.apply.read import topic_reader
from lakeflow_cdc.model.errors import ConfigError
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.runtime.services import open_topics
from lakeflow_cdc.topic.cluster import client_settings
from tests.support import brokers
from tests.support.pipelines import Rig


def refusal(address, password=None):
    """Why a client with that password, or with no login, gets no answer. None if it gets one."""
    errors = []
    login = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN", "sasl.username": "lakeflow"}
    login = login | {"sasl.password": password} if password else {}
    admin = AdminClient(client_settings(address) | login | {"error_cb": errors.append})
    while not errors:
        try:
            admin.list_topics(timeout=0.2)
        except KafkaException:
            admin.poll(0)
        else:
            return None
    return " ".join(error.str() for error in errors)


def is_open_to_others(path):
    return bool(path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO))


def test_our_own_spark_keeps_its_ports_and_scratch_files_from_others(spark):
    scratch = Path(spark.conf.get("spark.local.dir"))
    assert list(scratch.glob("blockmgr-*"))
    assert not is_open_to_others(scratch)
    assert spark.sparkContext._jsc.sc().env().securityManager().isAuthenticationEnabled()


def test_open_broker_gets_a_login_and_goes_on_with_its_changes(db, spark, tmp_path, capsys, caplog):
    db.fill("t", 30)
    rig, lake = Rig(db, "", spark, tmp_path, usual={"kafka": {}}), tmp_path / "lake"
    state = lake / "_cdc" / db.name
    folder = state / "kafka"
    with brokers.without_login(folder) as address:
        earlier = rig.pipeline(kafka={"bootstrap_servers": address})
        earlier.snapshot()
        db.sql("UPDATE t SET v = 1 WHERE id < 9; DELETE FROM t WHERE id = 20")
        earlier.capture(once=True)  # from here on, only the broker's data has these changes
        with pytest.raises(ConfigError, match="Stop all of the pipeline's jobs"):
            rig.pipeline().capture(once=True)
        assert refusal(address) is None  # the earlier job keeps its broker
    for path in (state, folder):
        path.chmod(0o755)

    with open_topics(load(rig.settings())) as topics:
        rig.pipeline().apply(once=True)
        assert rig.differences() == []
        db.sql("UPDATE t SET v = 2 WHERE id > 25")
        rig.pipeline().run(once=True)
        assert (rig.differences(), rig.status("t").copies) == ([], 1)

        settings, password = (folder / "server.properties").read_text(), (folder / "password").read_text()
        broker, controller = re.search(r"^listeners=\w+://(.*),\w+://(.*)$", settings, re.MULTILINE).groups()
        assert (broker, refusal(broker, password)) == (address, None)
        assert refusal(broker) is not None
        for listener, wrong in ((broker, "wrong"), (controller, "wrong"), (controller, password)):
            assert "Authentication failed" in refusal(listener, wrong)

        topic_reader.stream(spark, {topics["main"]: 0}).explain(extended=True)
        topic_reader.read(spark, topics["main"], range(1)).explain(extended=True)
        shown = subprocess.run(["ps", "-ww", "-eo", "args"], capture_output=True, text=True).stdout
        assert str(folder) in shown
        shown += capsys.readouterr().out + caplog.text + repr(topics)

    secrets = set(re.findall(r'password="(\w+)"', settings))
    assert (len(secrets), [secret for secret in secrets if secret in shown]) == (2, [])
    files = [file for file in tmp_path.rglob("*") if file.is_file() and file.stat().st_size < 1 << 20]
    holders = [file for file in files if any(secret.encode() in file.read_bytes() for secret in secrets)]
    assert {file.name for file in holders} == {"password", "server.properties", "client.properties"}
    assert not any(map(is_open_to_others, [state, folder, *holders]))
    shared = [lake, lake / db.name, lake / db.name / "t", lake / "_cdc_status", lake / "_cdc_commits"]
    (usual := tmp_path / "usual").mkdir()
    assert {path.stat().st_mode for path in shared} == {usual.stat().st_mode}
