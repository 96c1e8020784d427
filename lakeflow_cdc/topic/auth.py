"""Translates `kafka.auth` into the settings of each Kafka client."""

import os

from lakeflow_cdc.config.security import KafkaAuth

SECRETS = r"LoginModule required.*|-----BEGIN PRIVATE KEY-----[^-]*"  # matches the secrets of `for_java`
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})


def for_librdkafka(auth: KafkaAuth | None) -> dict[str, str]:
    if auth is None:
        return {}
    settings = {
        "security.protocol": auth.protocol,
        "sasl.mechanism": auth.mechanism if auth.uses_sasl else None,
        "sasl.username": auth.user,
        "sasl.password": auth.password.get_secret_value(),
        "ssl.ca.pem": auth.ca,
        "ssl.certificate.pem": auth.cert,
        "ssl.key.pem": auth.key.get_secret_value() if auth.key else None,
    }
    return {name: value for name, value in settings.items() if value}


def for_java(auth: KafkaAuth | None) -> dict[str, str]:
    if auth is None:
        return {}
    settings: dict[str, str] = {"security.protocol": auth.protocol}
    if auth.uses_sasl:
        settings |= {"sasl.mechanism": auth.mechanism, "sasl.jaas.config": _login(auth)}
    if auth.ca:
        settings |= {"ssl.truststore.type": "PEM", "ssl.truststore.certificates": auth.ca}
    if auth.cert and auth.key:
        # Text before a PEM block is ignored, and Spark shows no option whose value has the word "secret".
        key = f"secret\n{auth.key.get_secret_value()}"
        settings |= {"ssl.keystore.type": "PEM", "ssl.keystore.certificate.chain": auth.cert, "ssl.keystore.key": key}
    return settings


def _login(auth: KafkaAuth) -> str:
    shade = "kafkashaded." if "DATABRICKS_RUNTIME_VERSION" in os.environ else ""
    module = "plain.PlainLoginModule" if auth.mechanism == "PLAIN" else "scram.ScramLoginModule"
    user, password = (text.translate(_ESCAPES) for text in (str(auth.user), auth.password.get_secret_value()))
    return f'{shade}org.apache.kafka.common.security.{module} required username="{user}" password="{password}";'
