import stat
from pathlib import Path

import pytest

from lakeflow_cdc.local.broker import embedded_broker
from lakeflow_cdc.model.errors import ConfigError
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.runtime.services import LazySpark, open_topics
from lakeflow_cdc.topic.client import Topic


def config_of(folder, **more):
    source = {"type": "mysql", "host": "127.0.0.1", "user": "cdc", "include": "shop.*"}
    usual = {"version": 1, "name": "shop", "sources": {"main": source}, "sink": {"path": folder / "lake"}}
    return load(usual | {"kafka": {"bootstrap_servers": "127.0.0.1:1"}} | more)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("more", [{}, {"state": "s3a://bucket/state"}])
def test_job_makes_a_private_folder_and_leaves_its_parents_as_usual(tmp_path, monkeypatch, more):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(Topic, "create", lambda _: None)
    config = config_of(tmp_path, **more)
    (usual := tmp_path / "usual").mkdir()
    with open_topics(config):
        assert mode(config.local_folder) == 0o700
    assert {mode(parent) for parent in config.local_folder.parents[:2]} == {mode(usual)}


def test_command_with_no_kafka_closes_a_state_that_is_open(tmp_path):
    config = config_of(tmp_path)
    config.local_folder.mkdir(parents=True)
    config.local_folder.chmod(0o755)
    LazySpark(config, object())()
    assert mode(config.local_folder) == 0o700


def test_broker_does_not_start_in_a_folder_that_stays_open(tmp_path, monkeypatch):
    tmp_path.chmod(0o755)
    monkeypatch.setattr(Path, "chmod", lambda *_: None)  # as on a mount that keeps no modes
    with pytest.raises(ConfigError, match="Other users can read"), embedded_broker(tmp_path, tmp_path / "log"):
        pass
    assert list(tmp_path.iterdir()) == []
