"""A real one-node Kafka broker on loopback. The jobs of a pipeline share it, and it ends with the last of them.

The jobs coordinate through three file locks in the broker's folder:

- `users.lock`: each job holds a shared lock. The keeper stops the broker when no job is left.
- `running.lock`: the keeper holds it for as long as the broker runs.
- `start.lock`: a job holds it while it checks `running.lock` or starts the broker.
"""

import base64
import fcntl
import os
import secrets
import socket
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import IO

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic
from filelock import FileLock
from pydantic import SecretStr

from lakeflow_cdc.config.security import KafkaAuth
from lakeflow_cdc.local.children import free_ports, keep
from lakeflow_cdc.local.class_archive import archive_options
from lakeflow_cdc.local.jars import jars
from lakeflow_cdc.local.java import java_home
from lakeflow_cdc.model.errors import ConfigError, LakeflowError
from lakeflow_cdc.storage.private import make_private, write_private
from lakeflow_cdc.topic.auth import for_java, for_librdkafka
from lakeflow_cdc.topic.cluster import client_settings
from lakeflow_cdc.waiting import wait_until

_START_SECONDS, _WATCH_SECONDS = 300, 5
JVM_OPTIONS = ["-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"]
JVM_OPTIONS += ["-Xmn128m", "-XX:MetaspaceSize=128m"]  # With these, no collection interrupts the start.
JVM_OPTIONS += [f"-Dorg.slf4j.simpleLogger.{setting}" for setting in ("defaultLogLevel=warn", "showDateTime=true")]
SETTINGS = """\
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:{controller_port}
controller.listener.names=CONTROLLER
log.dirs=data
auto.create.topics.enable=false
# A restart waits for a heartbeat, and after a crash for the old session to time out.
broker.heartbeat.interval.ms=100
broker.session.timeout.ms=5000
controller.quorum.election.timeout.ms=200
controller.quorum.election.backoff.max.ms=200
group.initial.rebalance.delay.ms=0
offsets.topic.num.partitions=1
offsets.topic.replication.factor=1
transaction.state.log.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
# `erase` waits until the files of the changes that it has dropped are deleted.
log.initial.task.delay.ms=1000
log.retention.check.interval.ms=2000
log.segment.bytes=134217728
log.cleaner.dedupe.buffer.size=8388608
"""
_LISTENERS = """\
listeners=SASL_PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}
listener.security.protocol.map=SASL_PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT
inter.broker.listener.name=SASL_PLAINTEXT
sasl.enabled.mechanisms=PLAIN
sasl.mechanism.inter.broker.protocol=PLAIN
sasl.mechanism.controller.protocol=PLAIN
listener.name.sasl_plaintext.plain.sasl.jaas.config={login}
listener.name.controller.plain.sasl.jaas.config={controller_login}
"""
_USER = "lakeflow"
_TRANSACTION_LOG = "__transaction_state"
# These are the settings with which Kafka makes that topic.
_TRANSACTION_LOG_SETTINGS = {
    "cleanup.policy": "compact",
    "compression.type": "uncompressed",
    "segment.bytes": str(100 << 20),
    "unclean.leader.election.enable": "false",
}


@dataclass(frozen=True)
class Broker:
    """The address and login of an embedded broker."""

    address: str
    auth: KafkaAuth

    @classmethod
    def of(cls, folder: Path) -> "Broker":
        password = SecretStr((folder / "password").read_text())
        return cls(
            (folder / "address").read_text(), KafkaAuth(protocol="SASL_PLAINTEXT", user=_USER, password=password)
        )


@contextmanager
def embedded_broker(folder: Path, log: Path, meanwhile: Callable[[], object] = lambda: None) -> Iterator[Broker]:
    """Yield the broker once it answers. If it dies, as it does on a full disk, start it again on the same port.

    `meanwhile` is called while the broker starts.
    """
    if not make_private(folder):
        raise ConfigError(
            f"Other users can read {folder}, where the embedded broker keeps the changes, and its mode cannot be "
            "changed. Run as its owner, put `state` on a disk that keeps modes, or set `kafka.bootstrap_servers`."
        )
    keepers: list[subprocess.Popen[bytes]] = []
    done = Event()

    def start_if_missing() -> Broker:
        with FileLock(folder / "start.lock"), (folder / "running.lock").open("a") as running:
            if _try_lock(running):
                keepers[:] = [_start(folder, log, running)]
            elif "sasl." not in (folder / "server.properties").read_text():
                raise ConfigError(
                    "A job of an earlier lakeflow-cdc is running this pipeline's embedded broker, with no login. "
                    "Stop all of the pipeline's jobs, and then start them again."
                )
            return Broker.of(folder)

    def watch() -> None:
        while not done.wait(_WATCH_SECONDS):
            with suppress(OSError, LakeflowError):  # The jobs themselves report that the broker is down.
                start_if_missing()

    with (folder / "users.lock").open("a") as users, ThreadPoolExecutor(1) as pool:
        fcntl.flock(users, fcntl.LOCK_SH)
        try:
            broker = start_if_missing()
            meanwhile()
            _wait_for_answer(broker, folder, log)
            pool.submit(watch)
            yield broker
        finally:
            done.set()
            pool.shutdown()
            fcntl.flock(users, fcntl.LOCK_UN)
            if not _has_other_users(users):
                _wait_for_end_if_unused(folder, users)
            for keeper in keepers:
                keeper.poll()


def _has_other_users(users: IO[str]) -> bool:
    """Return whether a job holds a shared lock. The keeper's lock is exclusive, so it refuses both attempts."""
    try:
        return not _try_lock(users) and _try_lock(users, fcntl.LOCK_SH)
    finally:
        fcntl.flock(users, fcntl.LOCK_UN)


def _try_lock(file: IO[str], kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_running(folder: Path) -> bool:
    with FileLock(folder / "start.lock"), (folder / "running.lock").open("a") as running:
        return not _try_lock(running)


def _start(folder: Path, log: Path, running: IO[str]) -> subprocess.Popen[bytes]:
    port, controller_port = free_ports(2)
    with suppress(OSError, ValueError):  # Other jobs may still use the last port, so keep it if it is free.
        last = int((folder / "address").read_text().rpartition(":")[2])
        socket.create_server(("127.0.0.1", last)).close()
        port = port if last == controller_port else last
    settings = _configure(folder, port, controller_port)
    _format(folder / "data")
    home, class_path = java_home(), jars("broker")
    java = [str(home / "bin" / "java"), *JVM_OPTIONS, *archive_options("broker", home, class_path)]
    command = [*java, "-cp", os.pathsep.join(map(str, class_path)), "kafka.Kafka", str(settings)]
    return keep(command, log, folder / "users.lock", running.fileno())


def _format(data: Path) -> None:
    """Give a new broker its identity. Kafka's own tool for that would cost a start of Java.

    That tool also writes the first versions of Kafka's features. Without them, the broker takes its defaults.
    """
    if not (identity := data / "meta.properties").exists():
        data.mkdir(exist_ok=True)
        cluster, directory = (base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=") for _ in range(2))
        write_private(identity, f"version=1\nnode.id=1\ncluster.id={cluster}\ndirectory.id={directory}\n")


def _configure(folder: Path, port: int, controller_port: int) -> Path:
    """Write the settings of the broker and of its clients, and return the path of the broker's settings."""
    if not (folder / "password").exists():  # The password survives a restart, because running clients use it.
        write_private(folder / "password", secrets.token_hex(32))
    (folder / "address").write_text(f"127.0.0.1:{port}")
    broker = Broker.of(folder)
    for_clients = {"bootstrap.servers": broker.address} | for_java(broker.auth)
    write_private(folder / "client.properties", "".join(f"{key}={value}\n" for key, value in for_clients.items()))
    logins = {
        "login": _login(broker.auth.password.get_secret_value()),
        "controller_login": _login(secrets.token_hex(32)),
    }
    settings = folder / "server.properties"
    write_private(settings, (SETTINGS + _LISTENERS).format(port=port, controller_port=controller_port, **logins))
    return settings


def _login(password: str) -> str:
    """Return the JAAS login that a listener accepts, and that the broker uses when it connects to that listener."""
    module = "org.apache.kafka.common.security.plain.PlainLoginModule"
    return f'{module} required username="{_USER}" password="{password}" user_{_USER}="{password}";'


def _wait_for_answer(broker: Broker, folder: Path, log: Path) -> None:
    settings = client_settings(broker.address) | for_librdkafka(broker.auth)
    admin = AdminClient(settings | {"reconnect.backoff.max.ms": 20})
    failure = LakeflowError(f"The embedded broker did not start. See {log}.")

    def answers() -> bool:
        if not is_running(folder):
            raise failure
        try:
            return bool(admin.list_topics(timeout=1).brokers)
        except KafkaException:
            return False

    if not wait_until(answers, every=0.01, timeout=_START_SECONDS):
        raise failure
    with suppress(KafkaException):  # The broker makes a missing log by itself, but capture then waits for a second.
        if _TRANSACTION_LOG not in admin.list_topics(timeout=_WATCH_SECONDS).topics:
            new = NewTopic(_TRANSACTION_LOG, 1, 1, config=_TRANSACTION_LOG_SETTINGS)
            admin.create_topics([new], request_timeout=_WATCH_SECONDS)[_TRANSACTION_LOG].result()


def _wait_for_end_if_unused(folder: Path, users: IO[str]) -> None:
    """Wait for the broker to end, unless another job still uses it.

    The keeper takes the exclusive lock as soon as it can, and holds it until the broker has ended. Each attempt gives
    the keeper a moment to take that lock, and then queues behind it.
    """
    for _ in range(5):
        time.sleep(0.02)
        fcntl.flock(users, fcntl.LOCK_SH)
        fcntl.flock(users, fcntl.LOCK_UN)
        if not is_running(folder):
            return
