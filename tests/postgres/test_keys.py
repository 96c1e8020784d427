"""The keys of a PostgreSQL source, and the URLs that `init` makes them from. Nothing here connects."""

import sys

import pytest

from lakeflow_cdc.model.errors import ConfigError
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.sources.postgres.checks.server import find_problems
from lakeflow_cdc.sources.postgres.checks.synchronous import matches_capture, without_capture
from lakeflow_cdc.sources.postgres.client.login import tls_for
from lakeflow_cdc.sources.registry import url_form_of

SOURCE = {"type": "postgres", "host": "127.0.0.1", "database": "app", "user": "cdc", "include": "public.*"}


def loaded(needs_logins=True, **sources):
    return load({"version": 1, "name": "shop", "sources": sources, "sink": {"path": "lake"}}, needs_logins).sources


def source(**keys):
    return loaded(main=SOURCE | keys)["main"]


def test_defaults_and_spellings():
    config = source(type="PostgreSQL", start="Latest", tls="REQUIRED")
    assert (config.type, config.port, config.start, config.tls.mode) == ("postgres", 5432, "latest", "require")
    assert (config.slot, config.publication_name) == ("lakeflow_shop_main",) * 2


def test_only_a_server_on_this_machine_goes_without_verified_tls():
    hosts = ("localhost", "::1", "/run/postgresql", "db.example.com")
    assert [tls_for(source(), host).mode for host in hosts] == ["disable"] * 3 + ["verify-full"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"database": ""}, "database: a name in PostgreSQL has 1 to 63 bytes"),
        ({"publication": "é" * 32}, "publication: a name in PostgreSQL has 1 to 63 bytes"),
        ({"slot": "My-Slot"}, "slot: 'My-Slot' cannot name a slot"),
        ({"server_id": "1-9"}, "server_id: only MySQL's readers have ids"),
        ({"start": "earliest"}, "start: PostgreSQL has no changes from before the slot"),
        ({"schema": "public"}, "schema: schemas are chosen in `include`"),
        ({"sslmode": "require"}, "sslmode: TLS is set in `tls`"),
        ({"slot_name": "a"}, "nearest known key is `slot`"),
        ({"include": "orders"}, r"For a table, write public\.orders"),
        ({"host": "a,b"}, "write a list"),
        ({"host": "postgres://cdc:hunter2@db/app"}, "a host is a name or an address"),
        ({"password": "hunter2\0"}, "no NUL"),
        ({"tls": "verify-ca"}, "would trust any public certificate"),
        ({"tls": "strict"}, "Use 'disable', 'allow'"),
        ({"tls": {"fingerprint": "00"}}, "cannot pin a `fingerprint`"),
        ({"tls": {"mode": "prefer", "channel_binding": "require"}}, "needs TLS"),
    ],
)
def test_wrong_key_is_refused_with_its_reason(keys, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        source(**keys)
    assert "hunter2" not in str(refusal.value)


def test_database_is_required():
    with pytest.raises(ConfigError, match="database: this key is required"):
        loaded(main={key: value for key, value in SOURCE.items() if key != "database"})


def test_two_sources_cannot_share_a_slot_on_one_server():
    first = SOURCE | {"slot": "cdc"}
    with pytest.raises(ConfigError, match=r"the sources a and b share the `slot` cdc on 127\.0\.0\.1:5432"):
        loaded(a=first, b=first | {"host": ["localhost", "127.0.0.1:5432"], "database": "other"})
    assert len(loaded(a=first, b=first | {"port": 5433}, c=SOURCE)) == 3
    assert len(loaded(False, a=first | {"host": "${UNSET_A}"}, b=first | {"host": "${UNSET_B}"})) == 2


def test_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    [problem] = find_problems("main", source())
    assert "`postgres` extra" in problem.fix


@pytest.mark.parametrize(
    ("url", "keys"),
    [
        ("postgres://cdc@db/app", {"host": "db", "port": 5432, "password": "from the variable", "include": ["*"]}),
        (
            "PostgreSQL://cdc:p%40s+[s@[::1]:6000/a%20b",
            {"host": "::1", "port": 6000, "password": "p@s+[s", "database": "a b"},
        ),
        ("postgresql+psycopg://cdc:a@b@db", {"password": "a@b", "host": "db", "database": "cdc"}),
        ("postgres://cdc@a:1,b/app?target_session_attrs=read-write", {"host": ["a:1", "b"], "port": 5432}),
        ("postgres://cdc@/app?host=/run/postgresql&port=6000", {"host": "/run/postgresql", "port": 6000}),
        ("postgresql://postgres.ref:x@db.ref.example.com:5432/postgres", {"user": "postgres.ref"}),
        (
            "postgresql://owner:x@ep-1.example.com/neondb?sslmode=require&channel_binding=require",
            {"tls": {"mode": "require", "channel_binding": "require"}},
        ),
        (
            "jdbc:postgresql://db:5433/app?user=cdc&password=x&ssl=true&currentSchema=shop",
            {"user": "cdc", "password": "x", "tls": {"mode": "verify-full"}, "include": ["shop.*"]},
        ),
        ("postgres://cdc@db/app?sslmode=require&sslrootcert=/ca.pem", {"tls": {"mode": "verify-ca", "ca": "/ca.pem"}}),
        ("postgres://cdc@db/app?sslrootcert=system", {"tls": {"mode": "verify-full"}}),
    ],
)
def test_url_gives_keys(url, keys, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "from the variable")
    parsed = url_form_of(url).parse(url)
    assert {key: parsed[key] for key in keys} == keys


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgres://db/app?password=hunter2", "needs a user and a host"),
        ("postgres://cdc:hunter2/x@db/app", "%2F"),
        ("postgres://cdc:1#hunter2@db/app", "%23"),
        ("postgres://cdc:1?hunter2@db/app", "unknown option"),
        ("postgres://cdc:hunter2@db:port/app", "host or port cannot be read"),
        ("postgres://cdc:hunter2@db:6543/app?pgbouncer=true", "direct connection"),
        ("jdbc:sqlserver://db;password=hunter2", "SQL Server is read only through Debezium"),
        ("jdbc:oracle:thin:cdc/hunter2@db", "Oracle is read only through Debezium"),
    ],
)
def test_wrong_url_is_refused_and_not_shown(url, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        url_form_of(url).parse(url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("setting", "mended"),
    [
        ("", None),
        ('first, "lakeflow-cdc 2", any', None),
        ("ANY 1 (a, b)", None),
        ("*", '"walreceiver"'),
        ('FIRST 1 (a, "Lakeflow-CDC")', "FIRST 1 (a)"),
        ('any 2(walreceiver,"b,c","*")', 'any 2 (walreceiver, "b,c")'),
        ('1 ("lakeflow-cdc")', ""),
    ],
)
def test_standby_names_that_match_capture(setting, mended):
    assert matches_capture(setting) == (mended is not None)
    assert mended is None or without_capture(setting, ["walreceiver"]) == mended
