"""One source's two topics: its changes, and capture's position."""

import logging
import time
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType
from confluent_kafka.cimpl import NewTopic
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_exponential

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.config.security import KafkaAuth
from lakeflow_cdc.model.errors import FencedError, TransientError
from lakeflow_cdc.model.log.position import Cursor
from lakeflow_cdc.model.log.segment import Definitions
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.topic.auth import for_librdkafka
from lakeflow_cdc.topic.messages import (
    Definition,
    Header,
    LogFingerprint,
    Matched,
    Start,
    decode_header,
)
from lakeflow_cdc.topic.names import unified
from lakeflow_cdc.topic.positions import LOG_FINGERPRINT_KEY, Positions, positions_of
from lakeflow_cdc.topic.refusals import is_permanent, refusal

TIMEOUT_SECONDS = 60
_DEFAULT_RETENTION = timedelta(days=7)
# Short segments, since only closed ones are compacted and a job may read such a topic whole when it starts.
COMPACTED = {"cleanup.policy": "compact", "segment.ms": str(4 * 3600 * 1000), "segment.bytes": str(50 << 20)}
REACH_SECONDS = 5
_UNANSWERED = {KafkaError._TIMED_OUT, KafkaError._MSG_TIMED_OUT, KafkaError._TRANSPORT, KafkaError._ALL_BROKERS_DOWN}
_RENAME = "Rename this pipeline or its source, or change `kafka.topic_prefix`."
_OF_AUTH = {KafkaError._AUTHENTICATION, KafkaError._SSL}
_FENCED = {KafkaError._FENCED, KafkaError.PRODUCER_FENCED, KafkaError.INVALID_PRODUCER_EPOCH}

client_log = logging.getLogger("lakeflow_cdc.kafka")
client_log.propagate = False
client_log.addHandler(logging.NullHandler())

# A topic that was just made has no leader for a moment.
_patiently = retry(
    retry=retry_if_exception_type(TransientError),
    stop=stop_after_delay(TIMEOUT_SECONDS),
    wait=wait_exponential(0.02, max=0.2),
    reraise=True,
)


def client_settings(servers: str) -> dict[str, Any]:
    # A new client waits out its first pauses on its way to a leader, and most of ours ask one question. They double.
    pauses = {"reconnect.backoff.ms": 20, "retry.backoff.ms": 20}
    return {"bootstrap.servers": servers, "logger": client_log, "allow.auto.create.topics": False} | pauses


@dataclass(frozen=True)
class Topic:
    servers: str
    name: str
    retention: timedelta | None = None
    auth: KafkaAuth | None = None
    owner: str | None = None  # set if dots in the names let another pipeline and source come to the same `name`

    @classmethod
    def of(cls, config: PipelineConfig, source: str, servers: str) -> "Topic":
        kafka = config.kafka
        parts = (kafka.topic_prefix, config.name, source)
        owner = f"the source {source} of the pipeline {config.name}" if "." in "".join(parts) else None
        return cls(servers, ".".join([*parts, "changes"]), kafka.retention, kafka.auth, owner)

    @property
    def settings(self) -> dict[str, Any]:
        """For any client."""
        return client_settings(self.servers) | for_librdkafka(self.auth)

    @property
    def positions_name(self) -> str:
        return self.name.removesuffix("changes") + "positions"

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Turn the client's errors into ours."""
        try:
            yield
        except KafkaException as failure:
            error = failure.args[0]
            if error.code() in _FENCED:
                raise self.fenced() from failure
            if self.auth and error.code() in _UNANSWERED:  # which is all that a request says of a refused login
                error = self._login_failure() or error
            if is_permanent(error):
                raise refusal(error, self.name) from failure
            raise TransientError(f"Kafka at {self.servers} failed on {self.name}: {error.str()}.") from failure

    def producer(self, **more: Any) -> Producer:
        # The limit on a message is the broker's to set. A transaction is handed over whole, and may be one huge row.
        unlimited = {
            "message.max.bytes": 1_000_000_000,
            "queue.buffering.max.kbytes": 2**31 - 1,
            "queue.buffering.max.messages": 0,
        }
        # One that connects only on demand often finds no broker to ask for its coordinator, and waits half a second.
        connecting = {"enable.sparse.connections": "transactional.id" not in more}
        return Producer(self.settings | unlimited | connecting | more)

    @contextmanager
    def sending(self, producer: Producer) -> Iterator["Deliveries"]:
        """Like `errors`. After one message has been refused, the producer's own errors tell only what came of that."""
        deliveries = Deliveries(producer)
        with self.errors(), _fatal_unwrapped(producer):
            try:
                yield deliveries
            except KafkaException as failure:
                producer.flush(0)
                for error, name in deliveries.failures:
                    if is_permanent(error):
                        raise refusal(error, name) from failure
                raise

    def fenced(self) -> FencedError:
        return FencedError(f"Another capture has taken over {self.name}. Run only one, or give each `--standby`.")

    def problems(self) -> list[Problem]:
        if self.auth and (error := self._login_failure()):
            return [Problem("error", f"Kafka at {self.servers} failed: {error.str()}.", "Check `kafka.auth`.")]
        admin = AdminClient(self.settings)
        try:
            existing = admin.list_topics(timeout=REACH_SECONDS).topics
        except KafkaException as failure:
            cause = f"Cannot reach Kafka at {self.servers}: {failure.args[0].str()}."
            return [Problem("error", cause, "Start the broker, or correct `kafka.bootstrap_servers` or `kafka.auth`.")]
        found = []
        for name, policy in ((self.name, "delete"), (self.positions_name, "compact")):
            if name in existing:
                with self.errors():
                    shape = (len(existing[name].partitions), _setting(admin, name, "cleanup.policy"))
                if shape != (1, policy):
                    cause = f"The topic {name} has {shape[0]} partitions and cleanup.policy={shape[1]}."
                    fix = f"Make it with 1 partition and cleanup.policy={policy}, or change `kafka.topic_prefix`."
                    found.append(Problem("error", cause, fix))
            elif other := next((one for one in existing if unified(one) == unified(name)), None):
                cause = f"Kafka cannot make the topic {name}, which differs from {other} only by `.` and `_`."
                found.append(Problem("error", cause, _RENAME))
        if self.owner and not found and self.positions_name in existing:
            owners = {start.owner for start in self.positions().starts} - {None, self.owner}
            found += [Problem("error", f"The topic {self.name} belongs to {owner}.", _RENAME) for owner in owners]
        return found

    @_patiently
    def create(self) -> None:
        """Make the topics if they are missing, and set `kafka.retention` if it is given."""
        retention = str((self.retention or _DEFAULT_RETENTION) // timedelta(milliseconds=1))
        own = {"cleanup.policy": "delete", "retention.ms": retention, "segment.ms": str(24 * 3600 * 1000)}
        if not self.create_missing({self.name: own, self.positions_name: COMPACTED}) and self.retention:
            admin = AdminClient(self.settings)
            with self.errors():
                if _setting(admin, self.name, "retention.ms") != retention:
                    entry = ConfigEntry("retention.ms", retention, incremental_operation=AlterConfigOpType.SET)
                    resource = ConfigResource(ResourceType.TOPIC, self.name, incremental_configs=[entry])
                    admin.incremental_alter_configs([resource])[resource].result()

    @_patiently
    def create_missing(self, wanted: Mapping[str, dict[str, str]], partitions: int = 1) -> bool:
        """Any topics of this cluster, with their settings. Whether one was missing. -1 is the broker's default."""
        admin = AdminClient(self.settings)
        with self.errors():
            existing = admin.list_topics(timeout=TIMEOUT_SECONDS).topics
            if missing := [NewTopic(name, partitions, config=wanted[name]) for name in wanted if name not in existing]:
                for creation in admin.create_topics(missing, request_timeout=TIMEOUT_SECONDS).values():
                    creation.result()
        return bool(missing)

    @_patiently
    def largest_message(self) -> int:
        with self.errors():
            return int(_setting(AdminClient(self.settings), self.name, "max.message.bytes"))

    @_patiently
    def retention_seconds(self) -> int | None:
        with self.errors():
            milliseconds = int(_setting(AdminClient(self.settings), self.name, "retention.ms"))
        return milliseconds // 1000 if milliseconds >= 0 else None

    @_patiently
    def offsets(self) -> range:
        """From the oldest message kept to the last stable offset."""
        with self.consumer() as consumer:
            return range(*consumer.get_watermark_offsets(TopicPartition(self.name, 0), timeout=TIMEOUT_SECONDS))

    @_patiently
    def positions(self) -> Positions:
        latest = {message.key() or b"": message.value() for message in self.read(self.positions_name)}
        kept = {key: value for key, value in latest.items() if value is not None}
        return positions_of(kept, f"A message in {self.positions_name}")

    @_patiently
    def first_group(self, offset: int) -> tuple[int, Header] | None:
        """The first message at or after that offset that begins a group."""
        with closing(self.read(self.name, offset, **{"queued.max.messages.kbytes": 1024})) as messages:
            for message in messages:
                found = message.offset() or 0
                if not (header := decode_header(message.key(), f"The message at {found} in {self.name}")).index:
                    return found, header
        return None

    def read(self, name: str, offset: int = 0, **more: Any) -> Generator[Message, None, None]:
        """What is committed in a topic of one partition, from that offset or else from the oldest that is kept."""
        # A new client that is given OFFSET_BEGINNING knows no leader to ask, and asks again only after half a second.
        with self.consumer(**{"auto.offset.reset": "earliest"} | more) as consumer:
            consumer.assign([TopicPartition(name, 0, offset)])
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while time.monotonic() < deadline:
                if (message := consumer.poll(0.1)) is None:
                    continue
                if (error := message.error()) is None:
                    yield message
                    deadline = time.monotonic() + TIMEOUT_SECONDS
                elif error.code() == KafkaError._PARTITION_EOF:
                    return
                else:
                    raise KafkaException(error)
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT))

    def started(self, find: Callable[[], tuple[str, Cursor, Definitions]]) -> Positions:
        """Record where capture is to begin, unless a job has done so before. Call it before reading any watermark.

        Each start has a key of its own, so that compaction keeps the earliest of several.
        """
        if (positions := self.positions()).has_begun:
            if self.owner and positions.starts and not (first := positions.first_start).owner:
                self._record(
                    {f"start {first.position}".encode(): first.model_copy(update={"owner": self.owner}).encode()}
                )
            return positions
        server, cursor, definitions = find()
        name = f"start {cursor.position}"
        messages = {
            Definition.key(table, f"{name} "): Definition(table=table, text=text).encode()
            for table, text in definitions.items()
        }
        start = Start(server=server, position=cursor.position, state=cursor.state, owner=self.owner)
        self._record(messages | {name.encode(): start.encode()})
        return self.positions()

    def record_matched(self, patterns: Collection[str]) -> None:
        if patterns:
            self._record({one.key: one.encode() for one in (Matched(pattern=pattern) for pattern in patterns)})

    def record_log_fingerprint(self, cursor: Cursor) -> None:
        self._record({LOG_FINGERPRINT_KEY: LogFingerprint(cursor=cursor).encode()})

    @_patiently
    def wait_until_readable(self, offset: int) -> None:
        """Readers see a transaction a moment after its commit has returned, and not in both topics at once."""
        if (
            offset >= self.offsets().stop
            or not (saved := self.positions().checkpoint)
            or saved.heartbeat_offset < offset
        ):
            raise TransientError(f"Kafka at {self.servers} does not show the last commit to {self.name}.")

    def _record(self, messages: Mapping[bytes, bytes]) -> None:
        with self.sending(self.producer(**{"acks": "all", "max.in.flight": 1})) as deliveries:  # which keeps the order
            for key, value in messages.items():
                deliveries.send(self.positions_name, value, key)
            deliveries.flush(TIMEOUT_SECONDS)

    def _login_failure(self) -> KafkaError | None:
        """Why every broker that was tried has failed, if SASL or TLS is the cause."""
        errors: list[KafkaError] = []
        settings: dict[str, Any] = self.settings | {"error_cb": errors.append}
        admin, deadline = AdminClient(settings), time.monotonic() + REACH_SECONDS
        while time.monotonic() < deadline and not any(one.code() == KafkaError._ALL_BROKERS_DOWN for one in errors):
            try:
                admin.list_topics(timeout=0.5)
            except KafkaException:
                admin.poll(0)
            else:
                return None
        return next((error for error in errors if error.code() in _OF_AUTH), None)

    @contextmanager
    def consumer(self, **more: Any) -> Iterator[Consumer]:
        settings = {
            "group.id": self.name,  # the client demands one, but the group is never joined
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "isolation.level": "read_committed",
            "fetch.wait.max.ms": 10,
            "fetch.error.backoff.ms": 50,  # as after a fetch from a topic that has just been made
        }
        with self.errors(), closing(Consumer(self.settings | settings | more)) as consumer:
            yield consumer


class Deliveries:
    """Sends messages, and keeps what became of them."""

    def __init__(self, producer: Producer) -> None:
        self._producer = producer
        self.failures: list[tuple[KafkaError, str]] = []  # each with its topic
        self.last_offset: int | None = None

    def send(self, topic: str, value: bytes | None, key: bytes | None, **more: Any) -> None:
        self._producer.produce(topic, value, key, on_delivery=self._note, **more)

    def flush(self, seconds: float) -> None:
        if self._producer.flush(seconds):
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
        if self.failures:
            raise KafkaException(self.failures[0][0])

    def _note(self, error: KafkaError | None, message: Message) -> None:
        if error:
            self.failures.append((error, message.topic() or ""))
        self.last_offset = message.offset()


@contextmanager
def _fatal_unwrapped(producer: Producer) -> Iterator[None]:
    """The client may go on calling back with its fatal error already raised.

    Python then raises a SystemError, which may or may not hold that error. The producer gives it again when asked.
    """
    try:
        yield
    except SystemError:
        try:
            producer.abort_transaction(TIMEOUT_SECONDS)
        except KafkaException as failure:
            if failure.args[0].fatal():
                raise
        raise


def _setting(admin: AdminClient, topic: str, name: str) -> str:
    resource = ConfigResource(ResourceType.TOPIC, topic)
    return str(admin.describe_configs([resource], request_timeout=TIMEOUT_SECONDS)[resource].result()[name].value)
