"""The keys of a PostgreSQL source."""

import hashlib
import re
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, field_validator

from lakeflow_cdc.config.kafka import KafkaConfig
from lakeflow_cdc.config.logins import STAND_IN
from lakeflow_cdc.config.source import SourceConfig
from lakeflow_cdc.config.values import Globs, Hosts, as_text, split_host
from lakeflow_cdc.sources.postgres.config.tls import PostgresTls

MAX_NAME_BYTES = 63
SPELLINGS = ("postgres", "postgresql")
_REFUSED_KEYS = {
    "server_id": "only MySQL's readers have ids. Capture reads from `slot`, so remove this key",
    **dict.fromkeys(("schema", "schemas"), "schemas are chosen in `include`, as in `include: [public.*]`"),
    **dict.fromkeys(("ssl", "sslmode"), "TLS is set in `tls`, as in `tls: {mode: verify-full, ca: ca.pem}`"),
    **dict.fromkeys(("url", "uri", "dsn"), "a source has no URL. `lakeflow-cdc init URL` writes its keys from one"),
    **dict.fromkeys(("plugin", "plugin_name"), "capture always reads with pgoutput. Remove this key"),
    **dict.fromkeys(("db", "dbname"), "this key is called `database`"),
}


def default_slot(pipeline: str, source: str) -> str:
    """Return `lakeflow_<pipeline>_<source>`. A name that a slot cannot have is adapted, and ends with a digest."""
    wanted = f"lakeflow_{pipeline}_{source}"
    name = re.sub("[^a-z0-9_]", "_", wanted.lower())
    if name == wanted and len(name) <= MAX_NAME_BYTES:
        return name
    return f"{name[: MAX_NAME_BYTES - 9]}_{hashlib.sha256(wanted.encode()).hexdigest()[:8]}"


def _type(value: object) -> object:
    return SPELLINGS[0] if str(value).lower() in SPELLINGS else value


def _name(value: str) -> str:
    """Refuse a name that the server would cut short, and so take for another."""
    if not 0 < len(value.encode(errors="replace")) <= MAX_NAME_BYTES or not value.isprintable():
        raise ValueError(f"a name in PostgreSQL has 1 to {MAX_NAME_BYTES} bytes of printable text. Correct it")
    return value


def _slot(value: str) -> str:
    if not re.fullmatch(f"[a-z0-9_]{{1,{MAX_NAME_BYTES}}}", value):
        raise ValueError(f"{value!r} cannot name a slot. Use up to {MAX_NAME_BYTES} lower-case letters, digits and '_'")
    return value


def _hosts(hosts: tuple[str, ...]) -> tuple[str, ...]:
    if any("://" in host or "," in host or not host.isprintable() for host in hosts):
        raise ValueError("a host is a name or an address, with or without a port. For several, write a list: [a, b]")
    return hosts


def _password(value: SecretStr) -> SecretStr:
    if "\0" in value.get_secret_value():
        raise ValueError("a password in PostgreSQL has no NUL character. Correct it")
    return value


def _start(value: object) -> str:
    if (text := str(value).strip().lower()) not in ("snapshot", "latest"):
        raise ValueError(
            f"PostgreSQL has no changes from before the slot is made, so it cannot start at {text!r}. "
            "Write snapshot or latest"
        )
    return text


_Name = Annotated[str, AfterValidator(_name)]


class PostgresConfig(SourceConfig):
    """An entry of `sources` whose `type` is `postgres`."""

    refused_keys: ClassVar[Mapping[str, str]] = _REFUSED_KEYS

    type: Annotated[Literal["postgres", "postgresql"], BeforeValidator(_type)]
    host: Annotated[Hosts, AfterValidator(_hosts)] = Field(min_length=1)
    port: int = Field(default=5432, ge=1, le=65535)
    database: _Name
    user: str = Field(pattern=r"^[^\x00]+$")  # a pooler or a service may take a longer name than a role can have
    password: Annotated[SecretStr, BeforeValidator(as_text), AfterValidator(_password)] = SecretStr("")
    tls: PostgresTls | None = None
    include: Globs = Field(min_length=1)
    slot: Annotated[str, AfterValidator(_slot)] = ""  # set by `in_pipeline`, if the file has none
    publication: _Name | None = None  # the user's. With None, the product keeps its own.
    start: Annotated[Literal["snapshot", "latest"], BeforeValidator(_start)] = "snapshot"

    @field_validator("include", mode="before")
    @classmethod
    def _has_schemas(cls, value: object) -> object:
        for glob in value if isinstance(value, list | tuple) else [value]:
            if isinstance(glob, str) and not set(glob) & set(".*"):
                raise ValueError(
                    f"{glob!r} can match no `schema.table`. For a table, write public.{glob}, and for a schema {glob}.*"
                )
        return value

    @property
    def addresses(self) -> list[tuple[str, int]]:
        return [(name, port or self.port) for name, port in map(split_host, self.host)]

    @property
    def publication_name(self) -> str:
        return self.publication or self.slot

    @property
    def starts_with_snapshot(self) -> bool:
        return self.start == "snapshot"

    @property
    def claims(self) -> set[str]:
        """A slot's name is unique on its server, across all databases."""
        return {f"`slot` {self.slot} on {host.lower()}:{port}" for host, port in self.addresses if host != STAND_IN}

    def in_pipeline(self, pipeline: str, name: str, kafka: KafkaConfig) -> Self:
        return self if self.slot else self.model_copy(update={"slot": default_slot(pipeline, name)})

    def for_sample(self) -> Self:
        return self.model_copy(update={"start": "snapshot"})
