"""Keeps lakehouse tables equal to live MySQL or PostgreSQL tables, without locks.

`Pipeline`, in api.py, is the public interface. The modules of this package are internal.
"""

from typing import TYPE_CHECKING, Any

from lakeflow_cdc.model.errors import ConfigError, FellBehindError, LakeflowError, SourceError

if TYPE_CHECKING:
    from lakeflow_cdc.api import Pipeline
    from lakeflow_cdc.subscribe.stops import GapError

__all__ = ["ConfigError", "FellBehindError", "GapError", "LakeflowError", "Pipeline", "SourceError"]


def __getattr__(name: str) -> Any:
    # These are imported on first use, so that `--help` and each Spark task import only what they need.
    if name == "Pipeline":
        from lakeflow_cdc.api import Pipeline

        return Pipeline
    if name == "GapError":
        from lakeflow_cdc.subscribe.stops import GapError

        return GapError
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
