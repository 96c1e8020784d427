"""The keys of `kafka`."""

from datetime import timedelta
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from lakeflow_cdc.config.logins import WithLogin
from lakeflow_cdc.config.security import KafkaAuth
from lakeflow_cdc.config.values import Duration, Name, joined


class KafkaConfig(WithLogin):
    bootstrap_servers: Annotated[str | None, BeforeValidator(joined)] = Field(default=None, min_length=1)
    auth: KafkaAuth | None = None
    topic_prefix: Name = "lakeflow-cdc"
    retention: Duration | None = Field(default=None, ge=timedelta(minutes=1))

    @model_validator(mode="after")
    def _auth_has_a_broker(self) -> Self:
        if self.auth and not self.bootstrap_servers:
            raise ValueError("the embedded broker takes no `auth`. Add `bootstrap_servers`, or remove `auth`")
        return self
