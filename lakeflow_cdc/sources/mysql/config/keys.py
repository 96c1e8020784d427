"""The keys of a MySQL source."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, SecretStr

from lakeflow_cdc.config.security import TlsConfig
from lakeflow_cdc.config.source import SourceConfig
from lakeflow_cdc.config.values import Globs, Hosts, as_text, lowered, split_host
from lakeflow_cdc.sources.mysql.config.start import StartPoint, parse_start

# The tables that gh-ost and pt-online-schema-change work in.
SCRATCH_TABLES = "_.+_(gho|ghc|ghk|del|new|old)"
_MAX_SERVER_ID = 2**32 - 1


def parse_server_ids(value: object) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*-\s*(\d+)\s*", str(value))
    if not match or not 0 < int(match[1]) < int(match[2]) <= _MAX_SERVER_ID:
        raise ValueError(
            f"{value!r} is not a range of server ids. Capture and each snapshot reader need one of their own, "
            "so write a range such as 5400-5500"
        )
    return int(match[1]), int(match[2])


class MySqlConfig(SourceConfig):
    """An entry of `sources` whose `type` is `mysql`."""

    scratch_tables: ClassVar[str | None] = SCRATCH_TABLES

    type: Annotated[Literal["mysql"], BeforeValidator(lowered)]
    host: Hosts = Field(min_length=1)
    port: int = Field(default=3306, ge=1, le=65535)
    user: str
    password: Annotated[SecretStr, BeforeValidator(as_text)] = SecretStr("")
    tls: TlsConfig | None = None
    include: Globs = Field(min_length=1)
    server_id: Annotated[tuple[int, int] | None, BeforeValidator(parse_server_ids)] = None
    start: Annotated[StartPoint, PlainValidator(parse_start)] = "snapshot"

    @property
    def addresses(self) -> list[tuple[str, int]]:
        return [(name, port or self.port) for name, port in map(split_host, self.host)]

    @property
    def starts_with_snapshot(self) -> bool:
        return self.start == "snapshot"

    @property
    def max_readers(self) -> int | None:
        """The number of server ids in the range, less the first, which capture takes."""
        return self.server_id[1] - self.server_id[0] if self.server_id else None

    def for_sample(self) -> Self:
        return self.model_copy(update={"server_id": None, "start": "snapshot"})
