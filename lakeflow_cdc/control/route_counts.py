"""Carries the counts behind the tables' metrics from a batch, which may run in another process, to apply's job."""

import uuid
from contextlib import suppress
from dataclasses import dataclass

from pydantic import TypeAdapter

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.logs import log_and_continue
from lakeflow_cdc.telemetry.meters import Counts, Meters, RouteCounts

_COUNTS = TypeAdapter(list[tuple[Route, RouteCounts]])


@dataclass(frozen=True)
class CountsFile:
    """A file in the state with the counts of one streaming query. It is safe to lose."""

    folder: Folder
    name: str

    @classmethod
    def begin(cls, config: PipelineConfig, meters: Meters) -> "CountsFile | None":
        """Return the file of a new query, and have the meters read it. Return None if no metrics are served."""
        if not meters.are_served:
            return None
        file = cls(Folder.of(config, config.state_location) / "counts", uuid.uuid4().hex)
        meters.apply.follow(file.read)
        with log_and_continue("Deleting the counts of earlier queries"):
            file.folder.delete_files(file.folder.names(), in_order=False)
        return file

    def read(self) -> Counts | None:
        with suppress(Exception):  # The meters keep the counts that they last read.
            return dict(_COUNTS.validate_json(self.folder.read_file(self.name)))
        return None

    def write(self, counts: Counts) -> None:
        self.folder.make()
        self.folder.replace_file(self.name, _COUNTS.dump_json(list(counts.items()), exclude_defaults=True))
