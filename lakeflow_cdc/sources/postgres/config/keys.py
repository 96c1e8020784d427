"""The keys of a PostgreSQL source."""

import hashlib
import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, SecretStr

from lakeflow_cdc.config.kafka import KafkaConfig
from lakeflow_cdc.config.source import SourceConfig
from lakeflow_cdc.config.values import Globs, Hosts, as_text, lowered, split_host

MAX_NAME_BYTES = 63


def default_slot(pipeline: str, source: str) -> str:
    """Return `lakeflow_<pipeline>_<source>`. A name that a slot cannot have is adapted, and ends with a digest."""
    wanted = f"lakeflow_{pipeline}_{source}"
    name = re.sub("[^a-z0-9_]", "_", wanted.lower())
    if name == wanted and len(name) <= MAX_NAME_BYTES:
        return name
    return f"{name[: MAX_NAME_BYTES - 9]}_{hashlib.sha256(wanted.encode()).hexdigest()[:8]}"


class PostgresConfig(SourceConfig):
    """An entry of `sources` whose `type` is `postgres`."""

    type: Annotated[Literal["postgres"], BeforeValidator(lowered)]
    host: Hosts = Field(min_length=1)
    port: int = Field(default=5432, ge=1, le=65535)
    database: str = Field(min_length=1)
    user: str
    password: Annotated[SecretStr, BeforeValidator(as_text)] = SecretStr("")
    include: Globs = Field(min_length=1)
    slot: str = ""  # set by `in_pipeline`, if the file has none
    publication: str | None = None  # the user's. With None, the product keeps its own.
    start: Annotated[Literal["snapshot", "latest"], BeforeValidator(lowered)] = "snapshot"

    @property
    def addresses(self) -> list[tuple[str, int]]:
        return [(name, port or self.port) for name, port in map(split_host, self.host)]

    @property
    def publication_name(self) -> str:
        return self.publication or self.slot

    @property
    def starts_with_snapshot(self) -> bool:
        return self.start == "snapshot"

    def in_pipeline(self, pipeline: str, name: str, kafka: KafkaConfig) -> Self:
        return self if self.slot else self.model_copy(update={"slot": default_slot(pipeline, name)})

    def for_sample(self) -> Self:
        return self.model_copy(update={"start": "snapshot"})
