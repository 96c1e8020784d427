"""Removes the earlier versions of a control table, which nothing reads."""

import re
from dataclasses import dataclass

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.storage.delta.log import DeltaLog
from lakeflow_cdc.storage.folder import Folder


@dataclass(frozen=True)
class EarlierVersions:
    """The files of earlier versions. They are listed and removed in two steps, so that current readers can finish."""

    folder: Folder
    names: list[str]

    @classmethod
    def of(cls, config: PipelineConfig, job: str) -> "EarlierVersions":
        """Checkpoint the table, and list the files that its latest version does not need.

        Its writer must be locked out.
        """
        folder = Folder.of(config, config.state_location) / "control" / job
        if not (snapshot := (log := DeltaLog(folder)).snapshot()):
            return cls(folder, [])
        log.checkpoint(snapshot)
        numbered = (re.match(r"\.?(\d{20})\..*", name) for name in log.entries.names())
        entries = sorted(f"_delta_log/{match[0]}" for match in numbered if match and int(match[1]) < snapshot.version)
        unused = (name for name in folder.names() if ".parquet" in name and name not in snapshot.files)
        return cls(folder, [*unused, *entries])

    def remove(self) -> None:
        self.folder.delete_files(self.names)
