"""What a connection ignores in its environment, and how its errors are sorted."""

import socket
from contextlib import closing
from dataclasses import replace

import psycopg
import pytest

from lakeflow_cdc.model.errors import DeniedError, OutdatedError, SourceError, TableError, TransientError
from lakeflow_cdc.model.log.position import Epoch
from lakeflow_cdc.sources.postgres.client.connection import connect, of_one_table
from lakeflow_cdc.sources.postgres.client.failures import login_failure
from tests.support.postgres.advice import config_of
from tests.support.proxies import Proxy


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"password": "hunter2"}, 'password authentication failed for user "cdc"'),
        ({"password": ""}, "no password supplied"),
        ({"database": "too many"}, 'database "too many" does not exist'),
    ],
)
def test_refused_login_is_no_outage(postgres, keys, message):
    with pytest.raises(SourceError, match=message) as refusal:
        connect(config_of(postgres, **keys))
    assert "hunter2" not in f"{refusal.value} {refusal.value.__cause__}"


def test_full_or_absent_server_is_an_outage(db):
    db.sql(f"CREATE ROLE {db.name} LOGIN CONNECTION LIMIT 0 PASSWORD 'x'", user="postgres")
    with pytest.raises(TransientError, match="too many connections"):
        connect(config_of(db.server, user=db.name, password="x"))
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(TransientError, match="refused"):
            connect(config_of(db.server, port=held.getsockname()[1]))


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("FATAL:  the database system is starting up", TransientError),
        ("FATAL:  das Datenbanksystem startet", TransientError),
        ("FATAL:  Passwort-Authentifizierung für Benutzer »cdc« fehlgeschlagen", SourceError),
        ("FATAL:  la base de données « app » n'existe pas", SourceError),
        ("SSL error: unexpected eof while reading", TransientError),
    ],
)
def test_failed_login_is_sorted_in_other_languages_too(message, kind):
    error = psycopg.OperationalError(f'connection failed: connection to server at "app", port 1 failed: {message}')
    assert type(login_failure(error, "app:1", ("cdc", "app"))) is kind


def test_errors_of_statements(db):
    db.fill("hidden", 1)
    db.sql(
        "ALTER TABLE hidden OWNER TO postgres; ALTER TABLE hidden ENABLE ROW LEVEL SECURITY; "
        "GRANT SELECT ON hidden TO cdc",
        user="postgres",
    )
    with closing(connect(db.config)) as connection:
        for sql, kind in (
            (f"SELECT * FROM {db.name}.hidden", DeniedError),
            (f"SELECT * FROM {db.name}.absent", OutdatedError),
            ("SELECT convert_from('\\xff', 'UTF8')", TableError),
            ("DO $$ BEGIN RAISE 'invalid page' USING ERRCODE = 'data_corrupted'; END $$", TableError),
            ("DO $$ BEGIN RAISE 'expired' USING ERRCODE = 'invalid_password'; END $$", SourceError),
            ("SELECT pg_terminate_backend(pg_backend_pid())", TransientError),
            ("SELECT 1", TransientError),
        ):
            with pytest.raises(kind) as raised, of_one_table():
                connection.query(sql)
            assert raised.type is kind, sql


def test_environment_has_no_influence(postgres, monkeypatch, tmp_path):
    (tmp_path / ".pgpass").write_text(f"*:*:*:*:{postgres.password}\n")
    (tmp_path / ".pgpass").chmod(0o600)
    (tmp_path / ".pg_service.conf").write_text("[other]\nreplication=true\nsslmode=require\ndbname=postgres\n")
    variables = {option.envvar.decode() for option in psycopg.pq.Conninfo.get_defaults() if option.envvar}
    chosen = {"HOME": str(tmp_path), "PGSERVICE": "other", "PGPASSWORD": postgres.password, "PGTZ": "Asia/Tokyo"}
    chosen |= {"PGPASSFILE": str(tmp_path / ".pgpass"), "PGOPTIONS": "-c work_mem=77MB", "PGREQUIRESSL": "1"}
    chosen |= {"PGHOST": "localhost", "PGHOSTADDR": "no address"}
    for name, value in (dict.fromkeys(variables, "wrong") | chosen).items():
        monkeypatch.setenv(name, value)
    with closing(connect(config_of(postgres))) as connection:
        shown = connection.query("SELECT current_database(), current_setting('work_mem'), current_setting('TimeZone')")
        assert shown == [("app", "4MB", "UTC")]
    with pytest.raises(SourceError, match="no password supplied"):
        connect(config_of(postgres, password=""))


def test_any_password_arrives(db):
    password = "é '\\ sslmode=require"
    db.sql(f"CREATE ROLE {db.name} LOGIN PASSWORD $${password}$$", user="postgres")
    with closing(connect(config_of(db.server, user=db.name, password=password))) as connection:
        assert connection.value("SELECT current_user") == db.name


def test_both_ends_probe_a_silent_peer(postgres):
    with closing(connect(config_of(postgres))) as connection:
        assert connection.value("SHOW tcp_keepalives_idle") == "30"
        with socket.fromfd(connection.pgconn.socket, socket.AF_INET, socket.SOCK_STREAM) as link:
            assert link.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert link.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 10


def test_connection_is_held_to_the_epochs_server_at_any_address(postgres):
    with Proxy(postgres.port) as proxy:
        config = config_of(postgres, host=[f"127.0.0.1:{proxy.port}", "127.0.0.1"])
        with closing(connect(config)) as first:
            epoch = Epoch(0, f"{first.server} token", "", first.address)
        proxy.refuses = True
        with closing(connect(config, epoch)) as moved:
            assert (first.port, moved.port) == (proxy.port, postgres.port)
        with pytest.raises(TransientError, match="another does"):
            connect(config, replace(epoch, server="1/1 token"))
