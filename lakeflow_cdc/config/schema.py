"""The keys of the pipeline file."""

import hashlib
import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from platformdirs import user_state_path
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    PrivateAttr,
    SecretStr,
    model_validator,
)

from lakeflow_cdc.config.start import parse_start
from lakeflow_cdc.model.start import StartPoint
from lakeflow_cdc.model.tables import Selection, SourceTable

S3_SCHEME, SQLITE_PREFIX, REGEX_PREFIX = "s3a://", "jdbc:sqlite:", "re:"
CATALOG_CLASS = "class"  # the catalog property that names its Java class

_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_SECONDS |= {"h": 3600, "hour": 3600, "d": 86400, "day": 86400}
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_LARGEST_SERVER_ID = 2**32 - 1


def _quantity(value: object) -> tuple[float, str | None]:
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", str(value).lower())
    return (float(found[1]), found[2]) if found else (0, None)


def parse_duration(value: object) -> timedelta:
    if isinstance(value, timedelta):
        return value
    number, unit = _quantity(value)
    for spelling, seconds in _SECONDS.items():
        if unit == spelling or (len(spelling) > 2 and unit == f"{spelling}s"):
            return timedelta(seconds=number * seconds)
    raise ValueError(f"{value!r} is not a length of time. Write a number and a unit, such as 500ms, 10s, 5m or 7d")


def _size(value: object) -> int:
    number, unit = _quantity(value)
    if unit not in _BYTES:
        raise ValueError(f"{value!r} is not a size. Write bytes, or a number and a unit, such as 256MB")
    return int(number * _BYTES[unit])


def _server_ids(value: object) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d+)\s*-\s*(\d+)\s*", str(value))
    if not found or not 0 < int(found[1]) < int(found[2]) <= _LARGEST_SERVER_ID:
        raise ValueError(
            f"{value!r} is not a range of server ids. Capture and each snapshot reader need one of their own, "
            "so write a range such as 5400-5500"
        )
    return int(found[1]), int(found[2])


def _name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}", value):
        raise ValueError(f"{value!r} becomes part of a topic's name. Use up to 80 letters, digits, '_', '-' and '.'")
    return value


def _glob(value: str) -> str:
    if "." not in value and "*" not in value:
        raise ValueError(f"{value!r} can match no `database.table`. For a whole database, write {value}.*")
    return value


def _location(value: object) -> object:
    if isinstance(value, str) and re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", value):
        if not re.match(f"{S3_SCHEME}[^/]", value):
            raise ValueError(f"{value} is not supported. Give a folder, or {S3_SCHEME}bucket/prefix")
        return value.rstrip("/")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _match(value: str) -> str:
    if not value.startswith(REGEX_PREFIX):
        return _glob(value)
    try:
        re.compile(value.removeprefix(REGEX_PREFIX))
    except re.error as error:
        raise ValueError(f"this is not a regular expression: {error}") from None
    return value


def _table_properties(properties: dict[str, str]) -> dict[str, str]:
    for key, value in properties.items():
        if key.startswith("lakeflow-cdc.") or (key, value.lower()) in {
            ("delta.appendOnly", "true"),
            ("format-version", "1"),
        }:
            raise ValueError(f"a table cannot follow its source with {key} set to {value}. Remove it")
    return properties


def _never(value: object) -> object:
    return None if _lower(value) == "never" else value


def _one_or_many(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _joined(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list) else value


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _text(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else str(value) if isinstance(value, int | float) else value


Duration = Annotated[timedelta, BeforeValidator(parse_duration)]
Name = Annotated[str, AfterValidator(_name)]
Globs = Annotated[tuple[Annotated[str, AfterValidator(_glob)], ...], BeforeValidator(_one_or_many)]
Location = Annotated[str, BeforeValidator(_location), Field(min_length=1)]
Settings = dict[str, Annotated[str, BeforeValidator(_text)]]
Columns = Annotated[tuple[str, ...], BeforeValidator(_one_or_many)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_default(cls, value: Any) -> Any:
        return {} if value is None else value


class SourceConfig(Section):
    type: Annotated[Literal["mysql"], BeforeValidator(_lower)]
    host: str = Field(min_length=1)
    port: int = Field(default=3306, ge=1, le=65535)
    user: str
    password: Annotated[SecretStr, BeforeValidator(_text)] = SecretStr("")
    include: Globs = Field(min_length=1)
    exclude: Globs = ()
    server_id: Annotated[tuple[int, int] | None, BeforeValidator(_server_ids)] = None
    start: Annotated[StartPoint, PlainValidator(parse_start)] = "snapshot"

    @property
    def selection(self) -> Selection:
        return Selection(self.include, self.exclude)


class SinkConfig(Section):
    format: Annotated[Literal["delta", "iceberg"], BeforeValidator(_lower)] = "delta"
    path: Location | None = None
    catalog: str | None = Field(default=None, pattern=r"^[\w-]+$")
    catalog_properties: Settings = Field(default_factory=dict, repr=False)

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
    def uses_sqlite(self) -> bool:
        return self.catalog_properties.get("uri", "").startswith(SQLITE_PREFIX)


class KafkaConfig(Section):
    bootstrap_servers: Annotated[str | None, BeforeValidator(_joined)] = Field(default=None, min_length=1)
    topic_prefix: Name = "lakeflow-cdc"
    retention: Duration | None = Field(default=None, ge=timedelta(minutes=1))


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


class ApplyConfig(Section):
    interval: Duration = timedelta(seconds=1)
    max_batch_bytes: Annotated[int, BeforeValidator(_size)] = Field(default=256 * 10**6, ge=1)


class MaintainConfig(Section):
    retain: Duration = timedelta(days=7)
    every: Annotated[Annotated[Duration, Field(gt=timedelta())] | None, BeforeValidator(_never)] = timedelta(minutes=30)


class RuleConfig(Section):
    match: Annotated[str, AfterValidator(_match)]
    key: Columns | None = None
    cascades: Annotated[Literal["apply", "ignore"] | None, BeforeValidator(_lower)] = None
    on_recopy: Annotated[Literal["copy", "stop"] | None, BeforeValidator(_lower)] = None
    on_drop: Annotated[Literal["keep", "drop"] | None, BeforeValidator(_lower)] = None
    table_properties: Annotated[Settings, AfterValidator(_table_properties)] = Field(default_factory=dict)
    partition_by: Columns | None = None
    cluster_by: Columns | None = None
    _origin: str = PrivateAttr("a rule")

    @property
    def origin(self) -> str:
        """Its file and line."""
        return self._origin


class PipelineConfig(Section):
    version: Literal[1]
    name: Name
    sources: dict[Name, SourceConfig] = Field(min_length=1)
    sink: SinkConfig
    state: Location | None = None
    state_database: str | None = Field(default=None, pattern=r"^([\w-]+\.)?\w+$")
    kafka: KafkaConfig = KafkaConfig()
    spark: SparkConfig = SparkConfig()
    snapshot: SnapshotConfig = SnapshotConfig()
    apply: ApplyConfig = ApplyConfig()
    maintain: MaintainConfig = MaintainConfig()
    rules: tuple[RuleConfig, ...] = ()

    @model_validator(mode="after")
    def _has_state(self) -> Self:
        if self.sink.catalog and not self.state:
            raise ValueError("with `sink.catalog`, checkpoints need a folder. Add `state`")
        return self

    def includes(self, table: SourceTable) -> bool:
        return table.source in self.sources and table.name in self.sources[table.source].selection

    @property
    def state_location(self) -> str:
        """A folder of this pipeline's own, so that several can share a sink."""
        return f"{self.state or f'{self.sink.path}/_cdc'}/{self.name}"

    @property
    def local_folder(self) -> Path:
        """For logs, file locks and the embedded broker: the state's folder, if that is on this machine."""
        if not self.state_location.startswith(S3_SCHEME):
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
        return self.sink.format == "delta" and self._sink_location.startswith(("s3:", S3_SCHEME))

    @property
    def uses_s3a(self) -> bool:
        return any(place.startswith(S3_SCHEME) for place in (self._sink_location, self.state_location))

    @property
    def _sink_location(self) -> str:
        """As far as the file tells."""
        warehouse = self.sink.catalog_properties.get("warehouse") or self.spark.conf.get("spark.sql.warehouse.dir")
        return self.sink.path or warehouse or ""
