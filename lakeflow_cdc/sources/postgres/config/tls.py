"""The keys of a PostgreSQL source's `tls`. Its modes have libpq's names."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from lakeflow_cdc.config.security import Credentials
from lakeflow_cdc.config.values import lowered

SslMode = Literal["disable", "allow", "prefer", "require", "verify-ca", "verify-full"]
_MYSQL_MODES = {"disabled": "disable", "preferred": "prefer", "required": "require", "verify-identity": "verify-full"}


def _libpq_name(value: object) -> object:
    """Accept MySQL's names too, since one file may have both kinds of source."""
    name = str(value).lower().replace("_", "-")
    return _MYSQL_MODES.get(name, name)


class PostgresTls(Credentials):
    mode: Annotated[SslMode, BeforeValidator(_libpq_name)] = "verify-full"
    channel_binding: Annotated[Literal["disable", "prefer", "require"], BeforeValidator(lowered)] = "prefer"

    @property
    def is_ensured(self) -> bool:
        return self.mode not in ("disable", "allow", "prefer")

    @property
    def verifies(self) -> bool:
        return self.mode.startswith("verify")

    @model_validator(mode="before")
    @classmethod
    def _mode_alone(cls, value: Any) -> Any:
        if isinstance(value, dict) and "fingerprint" in value:
            raise ValueError(
                "PostgreSQL's client cannot pin a `fingerprint`. "
                "Give a self-signed certificate itself as `ca`, with `mode: verify-ca`"
            )
        return {"mode": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.ca and not self.verifies:
            raise ValueError(f"{self.mode} checks no certificate. Remove `ca`, or set `mode: verify-full`")
        if (self.cert or self.channel_binding == "require") and not self.is_ensured:
            needing = "a client's certificate" if self.cert else "`channel_binding`"
            raise ValueError(f"{needing} needs TLS, which {self.mode} does not ensure. Change `mode`")
        if self.mode == "verify-ca" and not self.ca:
            raise ValueError("verify-ca would trust any public certificate. Add `ca`, or set `mode: verify-full`")
        return self
