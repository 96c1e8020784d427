"""The control tables: what has been copied, and what has been applied."""

import hashlib
import re
from dataclasses import dataclass

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control import applied, copies
from lakeflow_cdc.control.applied import AppliedLog
from lakeflow_cdc.control.copies import CopyLog
from lakeflow_cdc.control.locks import Locks
from lakeflow_cdc.control.store import CatalogStore, Fields, FolderStore, Store
from lakeflow_cdc.model.spark_sql import SparkSource, quote
from lakeflow_cdc.storage.folder import Folder


@dataclass(frozen=True)
class Control:
    copies: CopyLog
    applied: AppliedLog
    locks: Locks
    checkpoints: Folder
    cascades: Folder


def open_control(config: PipelineConfig, spark: SparkSource) -> Control:
    state = Folder.of(config, config.state_location)

    def store(job: str, fields: Fields) -> Store:
        if config.control_database is None:
            return FolderStore(state / "control" / job, fields)
        database = ".".join(map(quote, config.control_database))
        return CatalogStore(database, f"_cdc_{_catalog_name(config.name)}_{job}", fields, spark)

    logs = CopyLog(store("snapshot", copies.FIELDS)), AppliedLog(store("apply", applied.FIELDS))
    return Control(*logs, Locks(config.local_folder / "locks", state), state / "checkpoints", state / "cascades")


def _catalog_name(pipeline: str) -> str:
    """A catalog ignores case and allows few characters, yet two pipelines must not get one name."""
    plain = re.sub(r"\W", "_", pipeline.lower())
    return plain if plain == pipeline else f"{plain}_{hashlib.sha256(pipeline.encode()).hexdigest()[:8]}"
