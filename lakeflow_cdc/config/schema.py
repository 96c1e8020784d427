"""The keys of the pipeline file."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, model_validator

from lakeflow_cdc.model.tables import Selection, SourceTable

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


def _local_path(value: object) -> object:
    if isinstance(value, str) and re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", value):
        raise ValueError(f"{value} is a URL, and object storage is not supported yet. Give a folder")
    return value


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
Folder = Annotated[Path, BeforeValidator(_local_path)]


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
    start: Literal["snapshot"] = "snapshot"

    @property
    def selection(self) -> Selection:
        return Selection(self.include, self.exclude)


class SinkConfig(Section):
    format: Annotated[Literal["delta"], BeforeValidator(_lower)] = "delta"
    path: Folder


class KafkaConfig(Section):
    bootstrap_servers: Annotated[str | None, BeforeValidator(_joined)] = Field(default=None, min_length=1)
    topic_prefix: Name = "lakeflow-cdc"
    retention: Duration | None = Field(default=None, ge=timedelta(minutes=1))


class SparkConfig(Section):
    master: str | None = None
    remote: str | None = None
    conf: dict[str, Annotated[str, BeforeValidator(_text)]] = Field(default_factory=dict)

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


class PipelineConfig(Section):
    version: Literal[1]
    name: Name
    sources: dict[Name, SourceConfig] = Field(min_length=1)
    sink: SinkConfig
    state: Folder | None = None
    kafka: KafkaConfig = KafkaConfig()
    spark: SparkConfig = SparkConfig()
    snapshot: SnapshotConfig = SnapshotConfig()
    apply: ApplyConfig = ApplyConfig()

    def includes(self, table: SourceTable) -> bool:
        return table.source in self.sources and table.name in self.sources[table.source].selection

    @property
    def state_path(self) -> Path:
        """A folder of this pipeline's own, so that several can share a sink."""
        return (self.state or self.sink.path / "_cdc") / self.name
