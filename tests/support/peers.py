"""Real Debezium and Canal, built from tests/peers with Maven, and a real PostgreSQL."""

import asyncio
import hashlib
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lakeflow_cdc.local import conda
from lakeflow_cdc.local.cache import cache_folder
from lakeflow_cdc.local.children import free_ports
from lakeflow_cdc.local.java import java_home
from tests.support.pipelines import wait_for

SOURCES = Path(__file__).parent.parent / "peers"


def _built(peer):
    source = SOURCES / peer
    folder = cache_folder("peers") / f"{peer}-{hashlib.sha256((source / 'pom.xml').read_bytes()).hexdigest()[:8]}"
    if not (folder / "complete").exists():
        shutil.copytree(source, folder, dirs_exist_ok=True)
        fetch = ["dependency:copy-dependencies", "-DoutputDirectory=lib", "-DincludeScope=runtime"]
        subprocess.run(["mvn", "-q", "-B", "-f", folder, *fetch], check=True)
        (folder / "complete").touch()
    return folder


@contextmanager
def running(peer, folder, settings):
    """Gives a `wait_for` that fails as soon as the peer ends. At the end it is killed, as by a crash."""
    (file := folder / f"{peer}.properties").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    java = [java_home() / "bin" / "java", "-XX:TieredStopAtLevel=1", "-Duser.timezone=UTC", "-Dfile.encoding=UTF-8"]
    command = [*java, "-cp", f"{_built(peer)}/lib/*", SOURCES / peer / "Peer.java", file]
    with (folder / f"{peer}.log").open("a") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:

        def until(condition):
            wait_for(lambda: process.poll() is not None or condition())
            assert process.poll() is None, (folder / f"{peer}.log").read_text()[-3000:]

        try:
            yield until
        finally:
            process.kill()


def debezium(folder, broker, prefix, port, user, password, partitions):
    """What every connector needs. It saves its offsets rarely, so a restart repeats much."""
    settings = {"name": prefix, "topic.prefix": prefix, "peer.broker": broker, "peer.partitions": partitions}
    settings |= {"database.hostname": "127.0.0.1", "database.port": port}
    settings |= {"database.user": user, "database.password": password, "skipped.operations": "none"}
    settings |= {"offset.storage.file.filename": folder / "offsets", "offset.flush.interval.ms": 600_000}
    return settings | {"poll.interval.ms": 20, "converter.replace.null.with.default": "false"}


def debezium_on_mysql(db, folder, broker, partitions=1):
    db.sql("CREATE USER IF NOT EXISTS peer IDENTIFIED BY 'peer'; GRANT ALL ON *.* TO peer")
    return debezium(folder, broker, f"feed-{db.name}", db.server.port, "peer", "peer", partitions) | {
        "connector.class": "io.debezium.connector.mysql.MySqlConnector",
        "database.server.id": 7001,
        "database.include.list": db.name,
        "schema.history.internal": "io.debezium.storage.file.history.FileSchemaHistory",
        "schema.history.internal.file.filename": folder / "history",
        "schema.history.internal.store.only.captured.databases.ddl": "true",
    }


@dataclass(frozen=True)
class Postgres:
    programs: Path
    port: int

    def sql(self, script):
        command = [self.programs / "psql", "-XAtq", "-v", "ON_ERROR_STOP=1", "-h", "127.0.0.1", "-p", str(self.port)]
        done = subprocess.run([*command, "-U", "postgres"], input=script, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()


@contextmanager
def postgres():
    """It refuses to run as root, whose cache no other user can read. So it is installed beside its data."""
    (port,), user = free_ports(1), "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(conda._install("postgresql=17", Path(folder, "prefix")))
        programs = Path(folder, "prefix", "bin")
        if user:
            shutil.chown(folder, user)
        data, options = f"{folder}/data", {"user": user, "cwd": folder}
        subprocess.run(
            [programs / "initdb", "-NA", "trust", "-U", "postgres", "-E", "UTF8", data], check=True, **options
        )
        settings = ["wal_level=logical", "listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=off"]
        command = [programs / "postgres", "-D", data, "-p", str(port), *(f"--{setting}" for setting in settings)]
        with subprocess.Popen(command, **options) as server:
            try:
                ready = [programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
                wait_for(lambda: server.poll() is not None or not subprocess.run(ready).returncode)
                yield Postgres(programs, port)
            finally:
                server.send_signal(3)
