"""One source's two topics: its changes, and capture's position."""

from collections.abc import Callable, Collection, Generator, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from datetime import timedelta

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.model.errors import TransientError
from lakeflow_cdc.model.log.position import Cursor
from lakeflow_cdc.model.log.segment import Definitions
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.topic.cluster import (
    REACH_SECONDS,
    TIMEOUT_SECONDS,
    Cluster,
    retried,
    topic_setting,
)
from lakeflow_cdc.topic.messages import (
    Definition,
    Header,
    LogFingerprint,
    LogStart,
    MatchedPattern,
    decode_header,
)
from lakeflow_cdc.topic.names import unified
from lakeflow_cdc.topic.positions import LOG_FINGERPRINT_KEY, Positions, positions_of

_DEFAULT_RETENTION = timedelta(days=7)
# Short segments, since only closed ones are compacted and a job may read such a topic whole when it starts.
COMPACTED = {"cleanup.policy": "compact", "segment.ms": str(4 * 3600 * 1000), "segment.bytes": str(50 << 20)}
_RENAME = "Rename this pipeline or its source, or change `kafka.topic_prefix`."


@dataclass(frozen=True)
class Topic(Cluster):
    """A source's changes topic, which is `name`, together with the compacted topic of capture's positions."""

    retention: timedelta | None = None
    owner: str | None = None  # set if dots in the names let another pipeline and source come to the same `name`

    @classmethod
    def of(cls, config: PipelineConfig, source: str, servers: str) -> "Topic":
        kafka = config.kafka
        kafka.require_login()
        parts = (kafka.topic_prefix, config.first_name, source)
        owner = f"the source {source} of the pipeline {config.first_name}" if "." in "".join(parts) else None
        return cls(servers, ".".join([*parts, "changes"]), auth=kafka.auth, retention=kafka.retention, owner=owner)

    @property
    def positions_name(self) -> str:
        return self.name.removesuffix("changes") + "positions"

    def problems(self) -> list[Problem]:
        """Check the login, the connection, and the settings and names of both topics."""
        if self.auth and (error := self._login_failure()):
            return [Problem("error", f"Kafka at {self.servers} failed: {error.str()}.", "Check `kafka.auth`.")]
        admin = AdminClient(self.settings)
        try:
            existing = admin.list_topics(timeout=REACH_SECONDS).topics
        except KafkaException as failure:
            cause = f"Cannot reach Kafka at {self.servers}: {failure.args[0].str()}."
            return [Problem("error", cause, "Start the broker, or correct `kafka.bootstrap_servers` or `kafka.auth`.")]
        problems = []
        for name, policy in ((self.name, "delete"), (self.positions_name, "compact")):
            if name in existing:
                with self.errors():
                    shape = (len(existing[name].partitions), topic_setting(admin, name, "cleanup.policy"))
                if shape != (1, policy):
                    cause = f"The topic {name} has {shape[0]} partitions and cleanup.policy={shape[1]}."
                    fix = f"Make it with 1 partition and cleanup.policy={policy}, or change `kafka.topic_prefix`."
                    problems.append(Problem("error", cause, fix))
            elif rival := next(
                (existing_name for existing_name in existing if unified(existing_name) == unified(name)), None
            ):
                cause = f"Kafka cannot make the topic {name}, which differs from {rival} only by `.` and `_`."
                problems.append(Problem("error", cause, _RENAME))
        if self.owner and not problems and self.positions_name in existing:
            owners = {start.owner for start in self.positions().starts} - {None, self.owner}
            problems += [Problem("error", f"The topic {self.name} belongs to {owner}.", _RENAME) for owner in owners]
        return problems

    @retried
    def create(self) -> None:
        """Make the topics if they are missing, and set `kafka.retention` if it is given."""
        retention = str((self.retention or _DEFAULT_RETENTION) // timedelta(milliseconds=1))
        settings = {"cleanup.policy": "delete", "retention.ms": retention, "segment.ms": str(24 * 3600 * 1000)}
        if not self.create_missing({self.name: settings, self.positions_name: COMPACTED}) and self.retention:
            admin = AdminClient(self.settings)
            with self.errors():
                if topic_setting(admin, self.name, "retention.ms") != retention:
                    entry = ConfigEntry("retention.ms", retention, incremental_operation=AlterConfigOpType.SET)
                    resource = ConfigResource(ResourceType.TOPIC, self.name, incremental_configs=[entry])
                    admin.incremental_alter_configs([resource])[resource].result()

    @retried
    def positions(self) -> Positions:
        """Read the whole compacted topic."""
        latest = {message.key() or b"": message.value() for message in self.read(self.positions_name)}
        kept = {key: value for key, value in latest.items() if value is not None}
        return positions_of(kept, f"A message in {self.positions_name}")

    @retried
    def first_group(self, offset: int) -> tuple[int, Header] | None:
        """Return the offset and header of the first message at or after `offset` that begins a group."""
        with closing(self.headers(offset)) as headers:
            return next(((found_at, header) for found_at, header in headers if not header.index), None)

    def headers(self, offset: int) -> Generator[tuple[int, Header], None, None]:
        """Yield the offset and header of each message from `offset` on. Little is fetched ahead of the caller."""
        with closing(self.read(self.name, offset, **{"queued.max.messages.kbytes": 1024})) as messages:
            for message in messages:
                message_offset = message.offset() or 0
                yield message_offset, decode_header(message.key(), f"The message at {message_offset} in {self.name}")

    def started(
        self,
        find: Callable[[], tuple[str, Cursor, Definitions]],
        alone: Callable[[], AbstractContextManager[object]] | None = None,
    ) -> Positions:
        """Record where capture is to begin, unless a job has already done so. Call this before reading any watermark.

        Each start has its own key, so that compaction keeps the earliest of several. A source that can have only one
        start gives `alone`, which keeps other jobs out from the check to the record.
        """
        if (positions := self.positions()).has_begun:
            if self.owner and positions.starts and not (first := positions.first_start).owner:
                self._record(
                    {f"start {first.position}".encode(): first.model_copy(update={"owner": self.owner}).encode()}
                )
            return positions
        if alone:
            with alone():
                return self.started(find)
        server, cursor, definitions = find()
        name = f"start {cursor.position}"
        messages = {
            Definition.key(table, f"{name} "): Definition(table=table, text=text).encode()
            for table, text in definitions.items()
        }
        start = LogStart(server=server, position=cursor.position, state=cursor.state, owner=self.owner)
        self._record(messages | {name.encode(): start.encode()})
        return self.positions()

    def record_matched(self, patterns: Collection[str]) -> None:
        if patterns:
            self._record(
                {matched.key: matched.encode() for matched in (MatchedPattern(pattern=pattern) for pattern in patterns)}
            )

    def record_log_fingerprint(self, cursor: Cursor) -> None:
        self._record({LOG_FINGERPRINT_KEY: LogFingerprint(cursor=cursor).encode()})

    @retried
    def wait_until_readable(self, offset: int) -> None:
        """Wait until both topics show the commit whose heartbeat is at `offset`.

        Readers see a transaction a moment after its commit has returned, and not in both topics at once.
        """
        if (
            offset >= self.offsets().stop
            or not (saved := self.positions().checkpoint)
            or saved.heartbeat_offset < offset
        ):
            raise TransientError(f"Kafka at {self.servers} does not show the last commit to {self.name}.")

    def _record(self, messages: Mapping[bytes, bytes]) -> None:
        """Write the messages to the compacted topic in order, outside any transaction."""
        with self.sending(self.producer(**{"acks": "all", "max.in.flight": 1})) as deliveries:
            for key, value in messages.items():
                deliveries.send(self.positions_name, value, key)
            deliveries.flush(TIMEOUT_SECONDS)
