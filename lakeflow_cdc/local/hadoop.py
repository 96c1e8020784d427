"""Reads the S3A settings that a Spark gets from outside the pipeline file."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lakeflow_cdc.storage.s3.settings import (
    HADOOP,
    HONOURED,
    KEY_STORE,
    OLDER_NAMES,
    PROVIDER,
    ROLE,
    ROLE_PROVIDER,
    S3A,
)

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# Hadoop's defaults. Spark's SET statement does not distinguish them from a user's choice.
_DEFAULTS = {
    f"{S3A}{PROVIDER}": (
        "org.apache.hadoop.fs.s3a.TemporaryAWSCredentialsProvider,org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider,"
        "software.amazon.awssdk.auth.credentials.EnvironmentVariableCredentialsProvider,"
        "org.apache.hadoop.fs.s3a.auth.IAMInstanceCredentialsProvider"
    ),
    f"{S3A}connection.ssl.enabled": "true",
}
_SECRET_NAME = re.compile(r"secret|password|token|access.key|credential")
_ALSO_ASKED = ("encryption.context", "acl.default", "delegation.token.binding", "security.credential.provider.path")


def has_outside_settings() -> bool:
    """Return whether a session is running already, or a new one would read S3A settings from this machine."""
    if _is_started():
        return True
    if not (package := find_spec("pyspark")):
        return False
    home = os.environ.get("SPARK_HOME") or Path(str(package.origin)).parent
    folders = [os.environ.get("SPARK_CONF_DIR") or Path(home, "conf")]
    folders += filter(None, map(os.environ.get, ("HADOOP_CONF_DIR", "YARN_CONF_DIR")))
    files = [Path(folder, name) for folder in folders for name in ("spark-defaults.conf", "core-site.xml")]
    texts = [file.read_text(errors="replace") for file in files if os.access(file, os.R_OK)]
    return any(S3A in text for text in (*texts, os.environ.get("PYSPARK_SUBMIT_ARGS", "")))


def s3a_settings(spark: "SparkSession", buckets: Iterable[str]) -> dict[str, str]:
    """Return a session's S3A settings, except Hadoop's defaults, under the names that they have in `spark.conf`."""
    try:
        conf = spark._jsparkSession.sessionState().newHadoopConf()
    except Exception:  # Spark Connect has no JVM here, and a platform may deny access to its JVM.
        settings = _through_sql(spark, buckets)
    else:
        settings = _in_jvm(conf)
    return {HADOOP + name: value for name, value in settings.items()}


def _is_started() -> bool:
    if "pyspark" in sys.modules:
        from pyspark.errors import PySparkRuntimeError
        from pyspark.sql import SparkSession

        with suppress(PySparkRuntimeError):
            return bool(SparkSession.active())
    return False


def _in_jvm(conf: Any) -> dict[str, str]:
    names = [KEY_STORE, *(S3A + name for name in conf.getPropsWithPrefix(S3A))]
    changed = (name for name in names if list(conf.getPropertySources(name) or ()) != ["core-default.xml"])
    return {name: value for name in changed if (value := conf.get(name)) is not None}


def _through_sql(spark: "SparkSession", buckets: Iterable[str]) -> dict[str, str]:
    """Read the settings with SET, which lists only Spark's own settings but shows one of Hadoop's if asked by name."""
    listed = {row[0] for row in spark.sql("SET").collect()}
    levels = [S3A, *(f"{S3A}bucket.{bucket}." for bucket in buckets)]
    names = {level + name for level in levels for name in (*HONOURED, *OLDER_NAMES, *_ALSO_ASKED)}
    names |= {name.removeprefix(HADOOP) for name in listed if name.removeprefix(HADOOP).startswith(S3A)}
    settings = {}
    for name in sorted(names | {KEY_STORE}):
        value = spark.sql(f"SET `{name.replace('`', '``')}`").collect()[0][1]
        if value.endswith("(redacted)"):
            # SET redacts a setting with a secret's name even if that setting is unset.
            unknown = None if _SECRET_NAME.search(name) else value
            value = next((spark.conf.get(key) for key in (name, HADOOP + name) if key in listed), unknown)
        if value is not None and value != "<undefined>" and "".join(value.split()) != _DEFAULTS.get(name):
            settings[name] = value
    for level in levels:
        if f"{level}{ROLE}arn" in settings:  # SET may hide the provider, which must not make the role get lost.
            settings.setdefault(level + PROVIDER, settings.get(S3A + PROVIDER, ROLE_PROVIDER))
    return settings
