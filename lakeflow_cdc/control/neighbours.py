"""Finds which pipeline a table of the lake belongs to, from the states that lie beside this pipeline's."""

from contextlib import suppress

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control.control import open_control
from lakeflow_cdc.model.text.spark_sql import SparkSource
from lakeflow_cdc.storage.folder import Folder


def neighbour_owning(config: PipelineConfig, spark: SparkSource, owner: str) -> str | None:
    """Return the first name of the other pipeline that has a copy with this owner.

    Return None if there is none, or if its state is elsewhere or closed to this user.
    """
    folders = dict.fromkeys(filter(None, [config.state, config.sink.path and f"{config.sink.path}/_cdc"]))
    for folder in folders:
        for name in sorted(Folder.of(config, folder).names()):
            neighbour = config.with_keys({"name": name, "renamed_from": (), "state": folder})
            if neighbour.state_location != config.state_location and _owns(neighbour, spark, owner):
                return name
    return None


def _owns(config: PipelineConfig, spark: SparkSource, owner: str) -> bool:
    with suppress(Exception):  # Another pipeline's state may be private, damaged, or of a later release.
        if "control" in Folder.of(config, config.state_location).names():
            config = config.with_keys({"state_database": None})
        copies = open_control(config, spark, lambda *_: None).copies.read()
        return any(copied.copy and owner in copied.copy.owners for copied in copies.values())
    return False
