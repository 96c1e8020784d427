"""The checks that need a server of their own: its settings, its standby, and a pooler before it."""

import getpass
import shutil
import socket
import subprocess
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import pytest

from lakeflow_cdc.local.children import free_ports
from lakeflow_cdc.local.postgres import LOGICAL, local_postgres, server_folder, serving
from lakeflow_cdc.model.errors import SourceError, TransientError
from lakeflow_cdc.model.log.position import Epoch
from lakeflow_cdc.sources.postgres.checks.server import failover_problems, find_problems
from lakeflow_cdc.sources.postgres.client.connection import connect
from tests.support.pipelines import wait_for
from tests.support.postgres.advice import config_of, errors, follow, reload
from tests.support.postgres.clones import clone_of
from tests.support.postgres.servers import TEST_VERSION


@pytest.fixture(scope="module")
def postgres():
    with local_postgres(TEST_VERSION, (*LOGICAL, "--fsync=off")) as server:
        server.sql("CREATE TABLE t (id INT PRIMARY KEY)")
        yield server


def test_capture_is_never_a_synchronous_standby(db, rig):
    db.fill("t", 3)
    db.sql("ALTER SYSTEM SET synchronous_standby_names = '*'", user="postgres")
    reload(db.server)
    try:
        with pytest.raises(SourceError, match="Commits would wait for capture"):
            rig.pipeline().run(once=True)
        assert db.sql("SELECT FROM pg_replication_slots") == []
    finally:
        follow(db.server, *errors(db.config))
    rig.pipeline().run(once=True)
    assert rig.differences() == []


@pytest.mark.slow
def test_running_capture_ends_once_it_could_be_a_synchronous_standby(db, rig):
    db.fill("t", 3)

    def reload_while_running():
        with rig.running() as until:
            position = db.position()
            until(lambda: rig.has_reached(position, "t"))
            db.sql("ALTER SYSTEM SET synchronous_standby_names = '*'", user="postgres")
            reload(db.server)
            db.sql("SET synchronous_commit = local; INSERT INTO t VALUES (4, 0)")
            until(lambda: False)

    try:
        with pytest.raises(SourceError, match="Commits would wait for capture"):
            reload_while_running()
    finally:
        follow(db.server, *errors(db.config))
    rig.pipeline().run(once=True)
    assert rig.differences() == []


def test_managed_service_is_told_its_own_way(postgres):
    postgres.sql("CREATE ROLE rds_replication", user="postgres")
    try:
        limit, role = find_problems("main", config_of(postgres, user="app"))
        assert "in the parameter group" in limit.fix
        assert role.fix == 'GRANT rds_replication TO "app";'
    finally:
        postgres.sql("DROP ROLE rds_replication", user="postgres")


def test_database_without_an_encoding_is_warned_of(postgres):
    postgres.sql("CREATE DATABASE bytes OWNER app ENCODING SQL_ASCII TEMPLATE template0", user="postgres")
    assert any("SQL_ASCII" in problem.cause for problem in find_problems("main", config_of(postgres, database="bytes")))


@pytest.mark.slow
def test_settings_are_mended_by_their_fixes(postgres):
    with clone_of(postgres) as server:
        config = config_of(server)
        with (server.data / "postgresql.conf").open("a") as settings:
            settings.write("max_replication_slots = 1\nmax_wal_senders = 1\n")
        with serving(server, ()):
            server.sql("SELECT pg_create_physical_replication_slot('old')", user="postgres")
            with server.connect(user="postgres", replication="true"):
                level, limit, slots, senders = find_problems("main", config)
            assert "wal_level = replica" in level.cause
            assert "These are idle: old" in slots.fix
            assert "No WAL sender is free" in senders.cause
            follow(server, level)
            follow(server, limit)
            server.sql("SELECT pg_drop_replication_slot('old')", user="postgres")
        with serving(server, ()):
            assert find_problems("main", config) == []
            server.sql("CREATE TABLE keyless (v INT); ALTER TABLE keyless REPLICA IDENTITY FULL")
            warnings = find_problems("main", config)
            assert [problem.cause.count("needs a second") for problem in warnings] == [1, 1]
            for problem in warnings:
                follow(server, problem)
        with serving(server, ()):
            assert find_problems("main", config) == []


@pytest.mark.slow
def test_primary_is_chosen_and_its_standby_is_checked(postgres):
    with clone_of(postgres, "-R", "--create-slot", "--slot=standby") as standby, serving(standby):
        hosts = [f"127.0.0.1:{server.port}" for server in (standby, postgres)]
        config, alone = config_of(postgres, host=hosts), config_of(standby)
        with closing(connect(config)) as connection:
            assert connection.port == postgres.port
            epoch = Epoch.first(connection.server)
        assert "Name the primary" in errors(alone)[0].fix
        with pytest.raises(TransientError, match="is a standby"):
            connect(alone, epoch)

        problems = failover_problems("main", config)
        assert len(problems) == (3 if connection.version >= 17 else 1)
        if connection.version >= 17:
            for problem in problems:
                follow(standby if problem.fix.startswith(f"On {hosts[0]}:") else postgres, problem)
            assert failover_problems("main", config) == []
            postgres.sql("ALTER SYSTEM RESET synchronized_standby_slots", user="postgres")
            reload(postgres)

        standby.sql("SELECT pg_promote()", user="postgres")
        with closing(connect(config_of(postgres, host=hosts[::-1]))) as new, closing(connect(config, epoch)) as old:
            assert (new.port, old.port) == (standby.port, postgres.port)
        assert "is no standby of" in failover_problems("main", config)[0].cause
    postgres.sql("SELECT pg_drop_replication_slot('standby')", user="postgres")


@contextmanager
def pgbouncer(server, mode):
    (port,) = free_ports(1)

    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with server_folder() as folder:
        (folder / "users").write_text(f'"cdc" "{server.password}"\n')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\napp = host=127.0.0.1 port={server.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = users\npool_mode = {mode}\n"
        )
        account = ["-u", "nobody"] if getpass.getuser() == "root" else []
        with subprocess.Popen(["pgbouncer", "-q", *account, "pgbouncer.ini"], cwd=folder) as process:
            try:
                wait_for(lambda: process.poll() is not None or is_listening())
                yield replace(server, port=port)
            finally:
                process.kill()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pgbouncer"), reason="needs pgbouncer")
def test_pooler_is_refused(postgres):
    with pgbouncer(postgres, "transaction") as pooler:
        [problem] = errors(config_of(pooler))
        assert "is a pooler, which shares" in problem.cause
    with pgbouncer(postgres, "session") as pooler:
        causes = [problem.cause for problem in errors(config_of(pooler))]
    version = subprocess.check_output(["pgbouncer", "--version"], text=True).split()[1]
    passes_replication_on = tuple(map(int, version.split(".")[:2])) >= (1, 23)
    assert ["does not pass on" in cause for cause in causes] == ([] if passes_replication_on else [True])
