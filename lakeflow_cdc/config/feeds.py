"""The keys of a source that is an existing Kafka feed."""

from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator

from lakeflow_cdc.config.rules import Exclusions
from lakeflow_cdc.config.security import KafkaAuth
from lakeflow_cdc.config.values import Globs, Hosts, Section, Settings, joined, lowered, table_glob
from lakeflow_cdc.model.names import Selection, TableName
from lakeflow_cdc.model.schema.source_types import SqlType

FEED_TYPES = ("debezium", "canal")
_Lowered = BeforeValidator(lowered)
_TimeMode = Literal["adaptive", "adaptive_time_microseconds", "connect", "isostring", "microseconds", "nanoseconds"]


def _column_type(text: str) -> str:
    SqlType.parse(text)
    return text


def _zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone. Write one such as UTC or Asia/Shanghai") from None
    return name


class ConnectorConfig(Section):
    """The connector's own settings, by Debezium's names. A mode that a message does not tell is never assumed."""

    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "."))

    decimal_handling_mode: Annotated[Literal["precise", "string", "double"], _Lowered] | None = None
    time_precision_mode: Annotated[_TimeMode, _Lowered] | None = None
    binary_handling_mode: Annotated[Literal["bytes", "base64", "base64-url-safe", "hex"], _Lowered] | None = None
    unavailable_value_placeholder: str = Field(default="__debezium_unavailable_value", min_length=1)


class FeedTableConfig(Section):
    columns: dict[str, Annotated[str, AfterValidator(_column_type)]] = Field(default_factory=dict)
    defaults: Settings = Field(default_factory=dict)  # what the earlier rows hold in a new column
    renamed: dict[str, str | None] = Field(default_factory=dict)  # None is dropped


class FeedConfig(Section):
    type: Annotated[Literal["debezium", "canal"], _Lowered]
    topics: Hosts = Field(min_length=1)
    bootstrap_servers: Annotated[str | None, BeforeValidator(joined)] = Field(default=None, min_length=1)
    auth: KafkaAuth | None = None
    include: Globs = Field(default=("*.*",), min_length=1)
    exclude: Exclusions = ()
    start: Annotated[Literal["earliest", "latest"], _Lowered] = "earliest"
    on_bad_message: Annotated[Literal["stop", "reject"], _Lowered] = "stop"
    tables: dict[Annotated[str, AfterValidator(table_glob)], FeedTableConfig] = Field(default_factory=dict)
    connector: ConnectorConfig = ConnectorConfig()
    time_zone: Annotated[str, AfterValidator(_zone)] | None = None

    _topic_prefix: str = PrivateAttr("lakeflow-cdc")

    @model_validator(mode="after")
    def _auth_has_a_broker(self) -> Self:
        if self.auth and not self.bootstrap_servers:
            raise ValueError("`auth` is for the feed's own `bootstrap_servers`. Add that, or use `kafka.auth`")
        return self

    def within(self, servers: str | None, auth: KafkaAuth | None, topic_prefix: str) -> Self:
        """With what it takes from the pipeline's `kafka`."""
        settled = self.model_copy(update={} if self.bootstrap_servers else {"bootstrap_servers": servers, "auth": auth})
        settled._topic_prefix = topic_prefix
        return settled

    @property
    def topic_prefix(self) -> str:
        return self._topic_prefix

    @property
    def selection(self) -> Selection:
        return Selection(self.include, tuple(one.match for one in self.exclude))

    def table(self, name: TableName) -> FeedTableConfig:
        """All the entries that match, the later over the earlier."""
        own = [one for glob, one in self.tables.items() if glob == str(name) or name in Selection((glob,))]
        merged = {
            key: {k: v for one in own for k, v in getattr(one, key).items()} for key in FeedTableConfig.model_fields
        }
        return FeedTableConfig(**merged)
