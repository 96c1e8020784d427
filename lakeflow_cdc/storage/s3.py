"""One set of S3 settings, taken from Spark's, for every client."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_PREFIX = "spark.hadoop.fs.s3a."


@dataclass(frozen=True)
class S3Access:
    """What is None, each client finds in AWS's usual places."""

    endpoint: str | None = None
    region: str | None = None
    access_key: str | None = None
    secret_key: str | None = field(default=None, repr=False)
    session_token: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, spark_conf: Mapping[str, str]) -> "S3Access":
        names = ("endpoint", "endpoint.region", "access.key", "secret.key", "session.token")
        endpoint, region, *keys = (spark_conf.get(_PREFIX + name) for name in names)
        if endpoint and "://" not in endpoint:
            plain = spark_conf.get(f"{_PREFIX}connection.ssl.enabled") == "false"
            endpoint = f"{'http' if plain else 'https'}://{endpoint}"
        return cls(endpoint, region or (endpoint and "us-east-1"), *keys)

    def for_pyarrow(self) -> dict[str, Any]:
        return self._named("endpoint_override", "region", "access_key", "secret_key", "session_token")

    def for_deltalake(self) -> dict[str, str]:
        names = ("aws_endpoint_url", "aws_region", "aws_access_key_id", "aws_secret_access_key", "aws_session_token")
        return self._named(*names) | {"aws_allow_http": str((self.endpoint or "").startswith("http:")).lower()}

    def for_pyiceberg(self) -> dict[str, str]:
        return self._named("s3.endpoint", "s3.region", "s3.access-key-id", "s3.secret-access-key", "s3.session-token")

    def _named(self, *names: str) -> dict[str, str]:
        values = (self.endpoint, self.region, self.access_key, self.secret_key, self.session_token)
        return {name: value for name, value in zip(names, values, strict=True) if value}
