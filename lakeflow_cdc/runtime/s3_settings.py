"""Brings the S3 settings of the pipeline file and of Spark together, so that no writer drops one."""

from collections.abc import Callable, Collection, Mapping

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.config.values import S3_SCHEME
from lakeflow_cdc.model.errors import ConfigError
from lakeflow_cdc.storage.s3.catalogs import has_own_client, with_shared_encryption
from lakeflow_cdc.storage.s3.settings import ALGORITHM, HADOOP, KEY, PROVIDER, ROLE, S3A, S3Settings, bucket_of


def with_settings_of(session: Callable[[Collection[str]], Mapping[str, str]], config: PipelineConfig) -> PipelineConfig:
    """Return the config with Spark's S3A settings merged in. Raise ConfigError if Spark lacks one that matters.

    `session` returns the S3A settings that Spark has for some buckets. It is called only if S3A is used.
    """
    locations = [
        config.state_location,
        *([] if has_own_client(config.sink.catalog_properties) else [config.sink_location]),
    ]
    if not (buckets := {bucket_of(location) for location in locations if location.startswith(S3_SCHEME)}):
        return with_shared_encryption(config)
    in_force = session(buckets)
    spark = config.spark.model_copy(update={"conf": {**config.spark.conf, **in_force}})
    merged = with_shared_encryption(config.model_copy(update={"spark": spark}))
    for bucket in sorted(buckets):
        for wanted in (config.spark.conf, merged.spark.conf):
            _require_in_force(S3Settings.of(wanted, bucket), S3Settings.of(in_force, bucket), bucket)
    return merged


def _require_in_force(wanted: S3Settings, in_force: S3Settings, bucket: str) -> None:
    names = [ALGORITHM, KEY, *(name.removeprefix(S3A) for name in wanted.unmet)]
    if wanted.login and wanted.login.role:
        names += [PROVIDER, f"{ROLE}arn", f"{ROLE}policy"]
    for name in names:
        if wanted.get(name) not in (None, in_force.get(name)):
            raise ConfigError(
                f"The pipeline file asks for `{S3A}{name}` on the bucket {bucket}, but this Spark was started with "
                f"another value or with none, and would write without it. Start Spark with `{HADOOP}{S3A}{name}`."
            )
