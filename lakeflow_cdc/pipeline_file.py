"""Loads a pipeline file, with the source types and the table formats that are registered."""

import os
from collections.abc import Mapping
from typing import Any

from lakeflow_cdc.config.load import load_with
from lakeflow_cdc.config.schema import PipelineConfig, Registry
from lakeflow_cdc.lake.formats import FORMATS
from lakeflow_cdc.sources.registry import REFUSED_TYPES, SOURCE_TYPES

REGISTRY = Registry(
    {name: source_type.config for name, source_type in SOURCE_TYPES.items()},
    {name: table_format.check_sink for name, table_format in FORMATS.items()},
    REFUSED_TYPES,
)


def load(pipeline: str | os.PathLike[str] | Mapping[str, Any], needs_logins: bool = True) -> PipelineConfig:
    """Read a file, or a dict with the same keys. Raise ConfigError with every fault and its line.

    Without `needs_logins`, a value of a login that cannot be read is a fault only when a connection is to be made.
    """
    return load_with(pipeline, REGISTRY, needs_logins)
