"""The keys of the pipeline file."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal, Self

from platformdirs import user_state_path
from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    PrivateAttr,
    SecretBytes,
    SecretStr,
    ValidationInfo,
    model_validator,
)

from lakeflow_cdc.config.feeds import FEED_TYPES, FeedConfig
from lakeflow_cdc.config.rules import Exclusions, RuleConfig, ViewConfig
from lakeflow_cdc.config.security import KafkaAuth, TlsConfig
from lakeflow_cdc.config.start import parse_start
from lakeflow_cdc.config.values import (
    S3_SCHEME,
    Duration,
    Freshness,
    Globs,
    Hosts,
    Location,
    Name,
    Section,
    Settings,
    as_text,
    is_in_volume,
    joined,
    lowered,
    never,
    parse_server_ids,
    parse_size,
    split_host,
)
from lakeflow_cdc.model.names import Selection, SourceTable, rejects_of
from lakeflow_cdc.model.start import StartPoint

SQLITE_PREFIX = "jdbc:sqlite:"
CATALOG_CLASS = "class"  # the catalog property that names its Java class


class SourceConfig(Section):
    type: Annotated[Literal["mysql"], BeforeValidator(lowered)]
    host: Hosts = Field(min_length=1)
    port: int = Field(default=3306, ge=1, le=65535)
    user: str
    password: Annotated[SecretStr, BeforeValidator(as_text)] = SecretStr("")
    tls: TlsConfig | None = None
    include: Globs = Field(min_length=1)
    exclude: Exclusions = ()
    server_id: Annotated[tuple[int, int] | None, BeforeValidator(parse_server_ids)] = None
    start: Annotated[StartPoint, PlainValidator(parse_start)] = "snapshot"

    def with_password(self, password: str) -> Self:
        return self.model_copy(update={"password": SecretStr(password)})

    @property
    def addresses(self) -> list[tuple[str, int]]:
        return [(name, port or self.port) for name, port in map(split_host, self.host)]

    @property
    def selection(self) -> Selection:
        return Selection(self.include, tuple(one.match for one in self.exclude))


def source_class(keys: object) -> type[SourceConfig] | type[FeedConfig]:
    return FeedConfig if isinstance(keys, Mapping) and lowered(keys.get("type")) in FEED_TYPES else SourceConfig


def _source(keys: object, info: ValidationInfo) -> SourceConfig | FeedConfig:
    return source_class(keys).model_validate(keys, context=info.context)


class SinkConfig(Section):
    format: Annotated[Literal["delta", "iceberg"], BeforeValidator(lowered)] = "delta"
    path: Location | None = None
    catalog: str | None = Field(default=None, pattern=r"^[\w-]+$")
    catalog_properties: Settings = Field(default_factory=dict, repr=False)
    writer: Annotated[Literal["auto", "spark"], BeforeValidator(lowered)] = "auto"

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if bool(self.path) == bool(self.catalog):
            raise ValueError("tables land under `path` or in `catalog`. Give one of the two")
        if self.catalog_properties and not self.catalog:
            raise ValueError("`catalog_properties` defines a catalog. Name it with `catalog`, in place of `path`")
        if self.format == "delta" and self.catalog_properties and CATALOG_CLASS not in self.catalog_properties:
            raise ValueError(f"a catalog for Delta needs its Java class. Add `{CATALOG_CLASS}` to `catalog_properties`")
        if self.format == "iceberg" and str(self.path).startswith(S3_SCHEME):
            raise ValueError("Iceberg cannot commit safely on S3 by itself. Give a `catalog`, with its warehouse there")
        return self

    @property
    def spark_only(self) -> bool:
        return self.writer == "spark"

    @property
    def uses_sqlite(self) -> bool:
        return self.catalog_properties.get("uri", "").startswith(SQLITE_PREFIX)


class KafkaConfig(Section):
    bootstrap_servers: Annotated[str | None, BeforeValidator(joined)] = Field(default=None, min_length=1)
    auth: KafkaAuth | None = None
    topic_prefix: Name = "lakeflow-cdc"
    retention: Duration | None = Field(default=None, ge=timedelta(minutes=1))

    @model_validator(mode="after")
    def _auth_has_a_broker(self) -> Self:
        if self.auth and not self.bootstrap_servers:
            raise ValueError("the embedded broker takes no `auth`. Add `bootstrap_servers`, or remove `auth`")
        return self


class SparkConfig(Section):
    master: str | None = None
    remote: str | None = None
    conf: Settings = Field(default_factory=dict, repr=False)

    @model_validator(mode="after")
    def _one_way_in(self) -> Self:
        if self.master and self.remote:
            raise ValueError("`master` starts a Spark and `remote` connects to one. Keep one of the two")
        return self

    @property
    def is_local(self) -> bool:
        return not self.remote and (self.master or "local").startswith("local")


class SnapshotConfig(Section):
    chunk_rows: int = Field(default=200_000, ge=1)
    parallelism: int | None = Field(default=None, ge=1)
    backfill: bool = True
    max_rows_per_second: int | None = Field(default=None, ge=1)


class ApplyConfig(Section):
    interval: Duration = timedelta(seconds=1)
    freshness: Freshness = "auto"
    max_batch_bytes: Annotated[int, BeforeValidator(parse_size)] = Field(default=256 * 10**6, ge=1)


class MaintainConfig(Section):
    retain: Duration = timedelta(days=7)
    every: Annotated[Annotated[Duration, Field(gt=timedelta())] | None, BeforeValidator(never)] = timedelta(minutes=30)


@dataclass(frozen=True)
class SavedFile:
    """The pipeline file as it was read."""

    file: Path
    content: SecretBytes = field(compare=False)


class PipelineConfig(Section):
    version: Literal[1]
    name: Name
    sources: dict[Name, Annotated[SourceConfig | FeedConfig, PlainValidator(_source)]] = Field(min_length=1)
    sink: SinkConfig
    state: Location | None = None
    state_database: str | None = Field(default=None, pattern=r"^([\w-]+\.)?\w+$")
    kafka: KafkaConfig = KafkaConfig()
    spark: SparkConfig = SparkConfig()
    snapshot: SnapshotConfig = SnapshotConfig()
    apply: ApplyConfig = ApplyConfig()
    maintain: MaintainConfig = MaintainConfig()
    rules: tuple[RuleConfig, ...] = ()
    hash_key: Annotated[SecretStr, BeforeValidator(as_text)] = SecretStr("")
    views: tuple[ViewConfig, ...] = ()
    _in_sql: dict[str, SecretStr] = PrivateAttr(default_factory=dict)  # what references have put into SQL
    _saved: SavedFile | None = PrivateAttr(None)

    @property
    def saved(self) -> SavedFile | None:
        """None for a pipeline that was given as a dict."""
        return self._saved

    def with_keys(self, keys: Mapping[str, object]) -> Self:
        """Another pipeline, which no file describes."""
        other = self.model_copy(update=keys)
        other._saved = None
        return other

    def redacted(self, message: str) -> str:
        """Spark's errors quote the SQL that they are about, in which a reference may have put a secret."""
        for name, value in sorted(self._in_sql.items(), key=lambda item: -len(item[1])):
            if value:
                whole = rf"(?<![\w{{]){re.escape(value.get_secret_value())}(?!\w)"
                message = f"${{{name}}}".join(re.split(whole, message))
        return message

    @model_validator(mode="after")
    def _has_state(self) -> Self:
        if self.sink.catalog and not self.state:
            raise ValueError("with `sink.catalog`, checkpoints need a folder. Add `state`")
        if is_in_volume(self.sink.path or ""):
            raise ValueError("tables cannot live in a Databricks volume. Give `sink.catalog` in place of `path`")
        if is_in_volume(self.state or "") and not self.state_database:
            raise ValueError("control tables cannot live in a Databricks volume. Add `state_database`")
        return self

    @model_validator(mode="after")
    def _has_hash_key(self) -> Self:
        if not self.hash_key and any(one.columns.hash for rule in self.rules for one in (rule, *rule.target)):
            raise ValueError("`columns.hash` needs a secret key. Add `hash_key: ${HASH_KEY}` at the top level")
        return self

    @model_validator(mode="after")
    def _views_differ(self) -> Self:
        if len({view.target.casefold() for view in self.views}) < len(self.views):
            raise ValueError("two views have one `target`. Give each its own")
        return self

    @model_validator(mode="after")
    def _feeds_have_brokers(self) -> Self:
        for name, feed in self.feeds.items():
            if not (feed.bootstrap_servers or self.kafka.bootstrap_servers):
                raise ValueError(f"the source {name} does not say where its Kafka is. Give it `bootstrap_servers`")
            self.sources[name] = feed.within(self.kafka.bootstrap_servers, self.kafka.auth, self.kafka.topic_prefix)
        return self

    @property
    def feeds(self) -> dict[str, FeedConfig]:
        return {name: source for name, source in self.sources.items() if isinstance(source, FeedConfig)}

    def includes(self, table: SourceTable) -> bool:
        source = self.sources.get(table.source)
        is_rejects = isinstance(source, FeedConfig) and table.name == rejects_of(table.source)
        return is_rejects or (source is not None and table.name in source.selection)

    @property
    def state_location(self) -> str:
        """A folder of this pipeline's own, so that several can share a sink."""
        return f"{self.state or f'{self.sink.path}/_cdc'}/{self.name}"

    @property
    def state_is_on_a_disk(self) -> bool:
        """Where a file can be locked and appended to."""
        return not self.state_location.startswith(S3_SCHEME) and not is_in_volume(self.state_location)

    @property
    def local_folder(self) -> Path:
        """For logs, file locks and the embedded broker: the state's folder, if that is on this machine."""
        if self.state_is_on_a_disk:
            return Path(self.state_location)
        digest = hashlib.sha256(self.state_location.encode()).hexdigest()[:8]
        return user_state_path("lakeflow-cdc") / f"{self.name}-{digest}"

    @property
    def control_database(self) -> tuple[str, str] | None:
        """Its catalog and its name. The control tables are Delta, which a catalog for Iceberg cannot hold."""
        if self.state_database is None:
            return None
        catalog, _, database = self.state_database.rpartition(".")
        return catalog or (self.sink.format == "delta" and self.sink.catalog) or "spark_catalog", database

    @property
    def is_delta_on_s3(self) -> bool:
        return self.sink.format == "delta" and self.sink_location.startswith(("s3:", S3_SCHEME))

    @property
    def uses_s3a(self) -> bool:
        return any(place.startswith(S3_SCHEME) for place in (self.sink_location, self.state_location))

    @property
    def sink_location(self) -> str:
        """As far as the file tells."""
        warehouse = self.sink.catalog_properties.get("warehouse") or self.spark.conf.get("spark.sql.warehouse.dir")
        return self.sink.path or warehouse or ""
