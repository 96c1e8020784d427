"""The keys of `tls` and `kafka.auth`."""

import re
import ssl
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from cryptography.hazmat.primitives import serialization
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationInfo, model_validator

from lakeflow_cdc.config.references import read_text
from lakeflow_cdc.config.values import Section, as_text

TlsMode = Literal["DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY"]
_MAX_PATH_LENGTH = 200  # Anything longer may be a mangled key, which no error must show.


def _pem(value: object, info: ValidationInfo) -> object:
    """Return PEM text, given the text or a path. A file is read at once, since other machines may lack it."""
    if isinstance(value, Path) or (isinstance(value, str) and "-----BEGIN" not in value):
        if len(str(value)) > _MAX_PATH_LENGTH and not Path(value).parent.is_dir():
            raise ValueError("this is neither a path nor PEM text. Give one of the two")
        return read_text(str(value), (info.context or {}).get("base", Path.cwd()))
    return value


def _certificates(text: str) -> str:
    """Return only the certificates, without the comments of a bundle or a key that shares the file."""
    blocks = [block.partition("-----END CERTIFICATE-----")[0] for block in text.split("-----BEGIN CERTIFICATE-----")]
    certificates = "".join(f"-----BEGIN CERTIFICATE-----{block}-----END CERTIFICATE-----\n" for block in blocks[1:])
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificates)
    except (ssl.SSLError, ValueError, TypeError):
        raise ValueError("this holds no certificate in PEM form. Convert it with `openssl x509`") from None
    return certificates


def _private_key(text: SecretStr) -> SecretStr:
    """Return the key as PKCS #8, the only form that Kafka's Java client reads."""
    try:
        key = serialization.load_pem_private_key(text.get_secret_value().encode(), None)
    except (ValueError, TypeError):
        raise ValueError("this holds no unencrypted key in PEM form. Convert it with `openssl pkey`") from None
    forms = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return SecretStr(key.private_bytes(*forms).decode())


def _fingerprints(value: object) -> tuple[str, ...]:
    """Return the fingerprints in the form that OpenSSL prints."""
    digests = [
        str(fingerprint).replace(":", "") for fingerprint in (value if isinstance(value, list | tuple) else [value])
    ]
    if not all(re.fullmatch("[0-9a-fA-F]{64}", digest) for digest in digests):
        raise ValueError("a fingerprint is a SHA-256 digest, in 64 hexadecimal digits. Copy the one that `check` shows")
    return tuple(bytes.fromhex(digest).hex(":").upper() for digest in digests)


def _upper(value: object) -> object:
    return value.upper() if isinstance(value, str) else value


Certificates = Annotated[str, BeforeValidator(_pem), AfterValidator(_certificates)]


class Credentials(Section):
    """The certificates and the key that both `tls` and `kafka.auth` can have."""

    ca: Certificates | None = Field(default=None, repr=False)
    cert: Certificates | None = Field(default=None, repr=False)
    key: Annotated[SecretStr, BeforeValidator(_pem), AfterValidator(_private_key)] | None = None

    @model_validator(mode="after")
    def _pair_is_whole(self) -> Self:
        if bool(self.cert) != bool(self.key):
            raise ValueError("a client's certificate needs both `cert` and `key`. Add the other")
        return self


class TlsConfig(Credentials):
    mode: Annotated[TlsMode, BeforeValidator(_upper)] = "VERIFY_IDENTITY"
    fingerprint: Annotated[tuple[str, ...], BeforeValidator(_fingerprints)] = ()

    @model_validator(mode="before")
    @classmethod
    def _mode_alone(cls, value: Any) -> Any:
        return {"mode": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.fingerprint and (self.ca or self.mode != "VERIFY_IDENTITY"):
            raise ValueError("`fingerprint` alone decides which certificate is trusted. Remove `ca` and `mode`")
        if self.ca and not self.mode.startswith("VERIFY"):
            raise ValueError(f"{self.mode} checks no certificate. Remove `ca`, or set `mode: VERIFY_IDENTITY`")
        if self.cert and self.mode in ("DISABLED", "PREFERRED"):
            raise ValueError(f"a client's certificate needs TLS, which {self.mode} does not ensure. Change `mode`")
        if self.mode == "VERIFY_CA" and not self.ca:
            raise ValueError("VERIFY_CA would trust any public certificate. Add `ca`, or set `mode: VERIFY_IDENTITY`")
        return self


class KafkaAuth(Credentials):
    protocol: Annotated[Literal["SASL_SSL", "SASL_PLAINTEXT", "SSL"], BeforeValidator(_upper)] = "SASL_SSL"
    mechanism: Annotated[Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"], BeforeValidator(_upper)] = "PLAIN"
    user: str | None = None
    password: Annotated[SecretStr, BeforeValidator(as_text)] = SecretStr("")

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.uses_sasl and not (self.user and self.password):
            raise ValueError(f"{self.protocol} needs `user` and `password`. Add them, or set `protocol: SSL`")
        if not self.uses_sasl and self.model_fields_set & {"mechanism", "user", "password"}:
            raise ValueError("SSL takes no `mechanism`, `user` or `password`. Remove them, or set `protocol: SASL_SSL`")
        if self.protocol == "SASL_PLAINTEXT" and (self.ca or self.cert):
            raise ValueError("SASL_PLAINTEXT uses no certificate. Set `protocol: SASL_SSL`")
        return self

    @property
    def uses_sasl(self) -> bool:
        return self.protocol != "SSL"
