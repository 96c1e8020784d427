"""TLS to a server with a certificate from the test's own authority."""

import os
import pickle
import shutil
import tempfile
from contextlib import closing
from types import SimpleNamespace

import pytest

from lakeflow_cdc import Pipeline
from lakeflow_cdc.model.errors import SourceError
from lakeflow_cdc.sources.postgres.client import login
from lakeflow_cdc.sources.postgres.client.connection import connect
from lakeflow_cdc.sources.protocol import UntrustedError
from tests.support.certificates import authority, issue
from tests.support.postgres.advice import config_of, errors, reload
from tests.support.postgres.servers import start

RULES = """
host all postgres 127.0.0.1/32 scram-sha-256
hostssl all cdc 127.0.0.1/32 scram-sha-256
hostssl all app 127.0.0.1/32 cert
"""


def serve_with(server, pair, ca):
    for name, file in (("server.crt", pair.cert), ("server.key", pair.key), ("root.crt", ca.cert)):
        shutil.copy(file, server.data / name)
        os.chown(server.data / name, server.data.stat().st_uid, -1)
        (server.data / name).chmod(0o600)
    reload(server)


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    ca = authority(folder, "ca")
    own = issue(folder, "server", ca)
    with start() as server:
        server.sql("CREATE TABLE t (id INT PRIMARY KEY)")
        (server.data / "pg_hba.conf").write_text(RULES)
        for setting in ("ssl = on", "ssl_ca_file = 'root.crt'"):
            server.sql(f"ALTER SYSTEM SET {setting}", user="postgres")
        serve_with(server, own, ca)
        yield SimpleNamespace(server=server, ca=ca, own=own, folder=folder, other=authority(folder, "other"))


def is_encrypted(config):
    with closing(connect(config)) as connection:
        return connection.value("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")


def test_each_mode_that_the_server_accepts(secured):
    ca = str(secured.ca.cert)
    for tls in ("allow", "prefer", {"mode": "require", "channel_binding": "require"}, {"ca": ca}):
        assert is_encrypted(config_of(secured.server, tls=tls))
    assert errors(config_of(secured.server, host="localhost", tls={"mode": "verify-ca", "ca": ca})) == []
    [problem] = errors(config_of(secured.server))
    assert "no pg_hba.conf entry" in problem.cause
    assert "`tls`" in problem.fix


def test_unknown_authority_and_other_name_are_refused_with_advice(secured, monkeypatch):
    [problem] = errors(config_of(secured.server, tls={"ca": str(secured.other.cert)}))
    assert "shows a certificate for CN=server, with the fingerprint" in problem.cause
    assert "Get the certificate of CN=ca" in problem.fix
    [problem] = errors(config_of(secured.server, host="localhost", tls={"ca": str(secured.ca.cert)}))
    assert "mode: verify-ca" in problem.fix
    monkeypatch.setattr(login, "LOOPBACK", set())
    monkeypatch.setenv("PGSSLROOTCERT", str(secured.ca.cert))
    with pytest.raises(UntrustedError, match="certificate verify failed"):
        connect(config_of(secured.server))


def test_without_ca_the_systems_authorities_are_trusted(secured, monkeypatch, request):
    request.addfinalizer(login.system_authorities.cache_clear)
    login.system_authorities.cache_clear()
    monkeypatch.setenv("SSL_CERT_FILE", str(secured.ca.cert))
    assert is_encrypted(config_of(secured.server, tls="verify-full"))


def test_server_without_tls_is_refused(postgres):
    [problem] = errors(config_of(postgres, tls="require"))
    assert problem.fix.endswith("tls: disable")


def test_client_certificate_travels_as_text_and_leaves_no_file(secured, tmp_path, monkeypatch):
    pair = issue(tmp_path, "app", secured.ca)
    tls = {"ca": str(secured.ca.cert), "cert": str(pair.cert), "key": str(pair.key)}
    config = pickle.loads(pickle.dumps(config_of(secured.server, user="app", password="", tls=tls)))
    home = tmp_path / ".postgresql"
    home.mkdir()
    pair.cert.rename(home / "postgresql.crt")
    pair.key.rename(home / "postgresql.key").chmod(0o600)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with closing(connect(config)) as connection:
        assert connection.value("SELECT current_user") == "app"
        assert list(tmp_path.iterdir()) == [home]
    with pytest.raises(SourceError, match="requires a valid client certificate"):
        connect(config_of(secured.server, user="app", tls="require"))


def test_init_says_how_to_trust_a_self_signed_certificate(secured, monkeypatch, tmp_path):
    monkeypatch.setenv("PGPASSWORD", secured.server.password)
    monkeypatch.chdir(tmp_path)
    url = f"postgres://cdc@localhost:{secured.server.port}/app"
    serve_with(secured.server, secured.other, secured.ca)
    try:
        with pytest.raises(SourceError, match="It is self-signed") as refusal:
            Pipeline.init(f"{url}?sslmode=verify-full")
        shutil.copy(secured.server.data / "server.crt", tmp_path)
        text = Pipeline.init(url + str(refusal.value).rpartition(" ")[2])
    finally:
        serve_with(secured.server, secured.own, secured.ca)
    assert f"mode: verify-ca\n      ca: {tmp_path}/server.crt" in text
