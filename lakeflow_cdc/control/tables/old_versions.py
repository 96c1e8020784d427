"""The earlier versions of the control tables, which nothing reads."""

import re
from dataclasses import dataclass

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.storage.delta.log import DeltaLog
from lakeflow_cdc.storage.folder import Folder


@dataclass(frozen=True)
class EarlierVersions:
    """Found and removed in two steps, so that a reader which is at work has time to end."""

    folder: Folder
    names: list[str]

    @classmethod
    def of(cls, config: PipelineConfig, job: str) -> "EarlierVersions":
        """The table's writer must be held off."""
        folder = Folder.of(config, config.state_location) / "control" / job
        if not (snapshot := (log := DeltaLog(folder)).snapshot()):
            return cls(folder, [])
        log.checkpoint(snapshot)
        numbered = (re.match(r"\.?(\d{20})\..*", name) for name in log.entries.names())
        entries = sorted(f"_delta_log/{found[0]}" for found in numbered if found and int(found[1]) < snapshot.version)
        unused = (name for name in folder.names() if ".parquet" in name and name not in snapshot.files)
        return cls(folder, [*unused, *entries])

    def remove(self) -> None:
        self.folder.delete_files(self.names)
