"""Defaults of references, one file for both brokers, and logins that a command can do without."""

import pytest

from lakeflow_cdc import ConfigError
from lakeflow_cdc.config.load import embedded_broker_state
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.topic.client import Topic

FILE = """\
version: 1
name: shop
sources:
  main:
    type: mysql
    host: ${T_HOST:-127.0.0.1}
    user: cdc
    password: ${T_PASSWORD:-dev}
    include: [shop.*]
sink:
  path: lake
kafka:
  bootstrap_servers: ${T_KAFKA:-}
  auth:
    user: ${T_KAFKA_USER}
    password: ${T_KAFKA_PASSWORD}
"""


@pytest.fixture
def write(tmp_path):
    def written(text=FILE):
        (file := tmp_path / "pipeline.yaml").write_text(text)
        return file

    return written


@pytest.mark.parametrize(("value", "host"), [(None, "127.0.0.1"), ("", "127.0.0.1"), ("db", "db")])
def test_default_stands_for_a_variable_that_is_empty_or_not_set(value, host, write, monkeypatch):
    if value is not None:
        monkeypatch.setenv("T_HOST", value)
    assert load(write()).sources["main"].host == (host,)


def test_default_cannot_hold_a_reference(write):
    with pytest.raises(ConfigError, match=r"line 8: .* holds a reference"):
        load(write(FILE.replace(":-dev}", ":-${T_OTHER}}")), needs_logins=False)


def test_one_file_serves_both_brokers(write, monkeypatch):
    config = load(file := write())
    assert (config.kafka.bootstrap_servers, config.kafka.auth) == (None, None)
    assert embedded_broker_state(file) == config.local_folder
    monkeypatch.setenv("T_KAFKA", "broker:9092")
    assert embedded_broker_state(file) is None
    with pytest.raises(ConfigError, match="T_KAFKA_USER is not set"):
        load(file)
    monkeypatch.setenv("T_KAFKA_USER", "cdc")
    monkeypatch.setenv("T_KAFKA_PASSWORD", "secret")
    kafka = load(file).kafka
    assert (kafka.bootstrap_servers, kafka.auth.user) == ("broker:9092", "cdc")


def test_empty_variable_without_a_default_does_not_choose_the_embedded_broker(write, monkeypatch):
    monkeypatch.setenv("T_KAFKA", "")
    with pytest.raises(ConfigError, match="bootstrap_servers"):
        load(write(FILE.partition("  auth")[0].replace("T_KAFKA:-", "T_KAFKA")), needs_logins=False)


@pytest.mark.parametrize(
    "text",
    [
        FILE.replace("    include:", "    exclude: ${T_UNSET:-}\n    include:"),
        FILE + "rules: ${T_UNSET:-}\n",
        FILE + "rules:\n- match: shop.a\n  where: ${T_UNSET:-}\n",
        FILE + "rules:\n- match: shop.a\n  columns: ${T_UNSET:-}\n",
        FILE + "rules:\n- match: shop.a\n  columns: {hash: email}\nhash_key: ${T_UNSET:-}\n",
        FILE + "rules:\n- match: shop.a\n  columns: {hash: email}\nhash_key: ${T_UNSET}\n",
    ],
)
def test_key_that_hides_is_never_left_out(text, write):
    with pytest.raises(ConfigError):
        load(write(text), needs_logins=False)


def test_default_in_sql_stays_one_value_and_out_of_messages(write):
    config = load(write(FILE + "rules:\n- match: shop.a\n  where: region = '${T_REGION:-north}'\n"))
    assert config.rules[0].where == "region = 'north'"
    assert config.redacted("near 'north'") == "near '${T_REGION}'"
    with pytest.raises(ConfigError, match=r"outside quotes, \$\{T_REGION\} must"):
        load(write(FILE + "rules:\n- match: shop.a\n  where: region = ${T_REGION:-north}\n"))


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("T_PASSWORD:-dev", "T_UNSET", "line 8: sources.main.password: the environment variable T_UNSET is not set"),
        ("T_HOST:-127.0.0.1", "T_UNSET", "sources.main.host: the environment variable T_UNSET"),
        ("T_PASSWORD:-dev", "file:absent", "sources.main.password: cannot read"),
        ("user: cdc", "user: cdc\n    tls: {cert: absent.pem, key: absent.key}", "sources.main.tls.key: cannot read"),
    ],
)
def test_login_that_is_out_of_reach_fails_only_who_connects(old, new, fault, write):
    config = load(file := write(FILE.replace(old, new)), needs_logins=False)
    for connecting in (config.require_logins, config.sources["main"].require_login, lambda: load(file)):
        with pytest.raises(ConfigError, match=fault):
            connecting()


def test_topic_is_not_opened_without_its_login(write, monkeypatch):
    monkeypatch.setenv("T_KAFKA", "broker:9092")
    config = load(write(), needs_logins=False)
    with pytest.raises(ConfigError, match="T_KAFKA_PASSWORD is not set"):
        Topic.of(config, "main", "broker:9092")
