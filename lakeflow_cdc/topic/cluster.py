"""`Cluster`: the clients of a Kafka cluster, and the translation of their errors into ours."""

import logging
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, ResourceType
from confluent_kafka.cimpl import NewTopic
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_exponential

from lakeflow_cdc.config.security import KafkaAuth
from lakeflow_cdc.model.errors import FencedError, TransientError
from lakeflow_cdc.topic.auth import for_librdkafka
from lakeflow_cdc.topic.refusals import is_permanent, refusal

TIMEOUT_SECONDS = 60
REACH_SECONDS = 5
_UNANSWERED = {KafkaError._TIMED_OUT, KafkaError._MSG_TIMED_OUT, KafkaError._TRANSPORT, KafkaError._ALL_BROKERS_DOWN}
_AUTH_ERRORS = {KafkaError._AUTHENTICATION, KafkaError._SSL}
_FENCED = {KafkaError._FENCED, KafkaError.PRODUCER_FENCED, KafkaError.INVALID_PRODUCER_EPOCH}

client_log = logging.getLogger("lakeflow_cdc.kafka")
client_log.propagate = False
client_log.addHandler(logging.NullHandler())

# A topic that was just made has no leader for a moment.
retried = retry(
    retry=retry_if_exception_type(TransientError),
    stop=stop_after_delay(TIMEOUT_SECONDS),
    wait=wait_exponential(0.02, max=0.2),
    reraise=True,
)


def client_settings(servers: str) -> dict[str, Any]:
    """Return the settings that every client needs, without a login."""
    # A new client backs off while it looks for a leader, and most of ours make one request. The pauses double.
    pauses = {"reconnect.backoff.ms": 20, "retry.backoff.ms": 20}
    return {"bootstrap.servers": servers, "logger": client_log, "allow.auto.create.topics": False} | pauses


@dataclass(frozen=True)
class Cluster:
    """A Kafka cluster, as seen from one of its topics."""

    servers: str
    name: str  # the topic that a request is about, unless it names another. Error messages show this name.
    auth: KafkaAuth | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that every client of this cluster needs."""
        return client_settings(self.servers) | for_librdkafka(self.auth)

    @contextmanager
    def consumer(self, **more: Any) -> Iterator[Consumer]:
        """Yield a consumer of committed messages, and translate its errors."""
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

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Translate the errors that Kafka's clients raise in the block into ours."""
        try:
            yield
        except KafkaException as failure:
            error = failure.args[0]
            if error.code() in _FENCED:
                raise self.fenced() from failure
            if self.auth and error.code() in _UNANSWERED:  # a request shows a refused login only as no answer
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
        # A producer that connects on demand often has no broker to ask for its coordinator, and waits half a second.
        connecting = {"enable.sparse.connections": "transactional.id" not in more}
        return Producer(self.settings | unlimited | connecting | more)

    @contextmanager
    def sending(self, producer: Producer) -> Iterator["Deliveries"]:
        """Like `errors`, for a block that sends messages.

        If a message was refused, that refusal is raised, since the producer's own error shows only its consequence.
        """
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

    def _login_failure(self) -> KafkaError | None:
        """Return the SASL or TLS error for which every broker that was tried has failed, if there is one."""
        errors: list[KafkaError] = []
        settings: dict[str, Any] = self.settings | {"error_cb": errors.append}
        admin, deadline = AdminClient(settings), time.monotonic() + REACH_SECONDS
        while time.monotonic() < deadline and not any(error.code() == KafkaError._ALL_BROKERS_DOWN for error in errors):
            try:
                admin.list_topics(timeout=0.5)
            except KafkaException:
                admin.poll(0)
            else:
                return None
        return next((error for error in errors if error.code() in _AUTH_ERRORS), None)

    def topic_names(self) -> set[str]:
        """Return the names of all the cluster's topics."""
        with self.errors():
            return set(AdminClient(self.settings).list_topics(timeout=TIMEOUT_SECONDS).topics)

    @retried
    def create_missing(self, wanted: Mapping[str, dict[str, str]], partitions: int = 1) -> bool:
        """Create the missing topics among `wanted`, each with its settings. Return whether any was missing.

        With `partitions=-1`, the broker's default applies.
        """
        admin = AdminClient(self.settings)
        with self.errors():
            existing = admin.list_topics(timeout=TIMEOUT_SECONDS).topics
            if missing := [NewTopic(name, partitions, config=wanted[name]) for name in wanted if name not in existing]:
                for creation in admin.create_topics(missing, request_timeout=TIMEOUT_SECONDS).values():
                    creation.result()
        return bool(missing)

    @retried
    def delete_topic(self, name: str) -> None:
        """Delete the topic if it exists, and wait until the cluster no longer lists it."""
        admin = AdminClient(self.settings)
        with replace(self, name=name).errors():
            try:
                admin.delete_topics([name], request_timeout=TIMEOUT_SECONDS)[name].result()
            except KafkaException as failure:
                if failure.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                    raise
        if name in self.topic_names():
            raise TransientError(f"Kafka at {self.servers} still lists {name}, which was deleted.")

    @retried
    def largest_message(self) -> int:
        with self.errors():
            return int(topic_setting(AdminClient(self.settings), self.name, "max.message.bytes"))

    @retried
    def retention_seconds(self) -> int | None:
        with self.errors():
            milliseconds = int(topic_setting(AdminClient(self.settings), self.name, "retention.ms"))
        return milliseconds // 1000 if milliseconds >= 0 else None

    @retried
    def offsets(self) -> range:
        """Return the offsets from the oldest retained message to the last stable offset."""
        with self.consumer() as consumer:
            return range(*consumer.get_watermark_offsets(TopicPartition(self.name, 0), timeout=TIMEOUT_SECONDS))

    def read(self, name: str, offset: int = 0, **more: Any) -> Generator[Message, None, None]:
        """Yield the committed messages of a one-partition topic, up to its end.

        Reading begins at `offset`, or at the oldest retained message if that offset has expired.
        """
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

    def last_value(self, name: str, offset: int = 0) -> bytes | None:
        """Return the value of a topic's last message, or None if there is no message at or after `offset`."""
        last = deque(self.read(name, offset), maxlen=1)
        return last[0].value() if last else None


class Deliveries:
    """Sends messages, and records the outcome of each."""

    def __init__(self, producer: Producer) -> None:
        self._producer = producer
        self.failures: list[tuple[KafkaError, str]] = []  # each error with the name of its topic
        self.last_offset: int | None = None

    def send(self, topic: str, value: bytes | None, key: bytes | None, **more: Any) -> None:
        self._producer.produce(topic, value, key, on_delivery=self._on_delivery, **more)

    def flush(self, seconds: float) -> None:
        """Wait until every message is delivered, and raise if one has failed or the time runs out."""
        if self._producer.flush(seconds):
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
        if self.failures:
            raise KafkaException(self.failures[0][0])

    def _on_delivery(self, error: KafkaError | None, message: Message) -> None:
        if error:
            self.failures.append((error, message.topic() or ""))
        self.last_offset = message.offset()


@contextmanager
def _fatal_unwrapped(producer: Producer) -> Iterator[None]:
    """Raise the producer's fatal error in place of the SystemError that hides it.

    The client may keep calling back after it has raised a fatal error. Python then raises a SystemError, which may or
    may not contain that error. Aborting the transaction makes the producer raise the error again.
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


def topic_setting(admin: AdminClient, topic: str, name: str) -> str:
    resource = ConfigResource(ResourceType.TOPIC, topic)
    return str(admin.describe_configs([resource], request_timeout=TIMEOUT_SECONDS)[resource].result()[name].value)
