"""A file in the state for each source whose server keeps its log for the pipeline, as a replication slot makes it do.

It serves a `status` that cannot reach the source, and it remembers a slot that has left the pipeline file.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from pydantic import TypeAdapter, ValidationError

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control.runs import RunLog
from lakeflow_cdc.model.stored import stored
from lakeflow_cdc.storage.folder import Folder

_SUFFIX = ".json"


@stored("source claims bytes seen_at")
@dataclass(frozen=True)
class RetainedLog:
    """How much log a job last found its source to keep."""

    source: str
    claims: tuple[str, ...]  # as `SourceConfig.claims` had them
    bytes: int
    seen_at: datetime

    def why_abandoned(self, config: PipelineConfig) -> str | None:
        """Return a warning if no source in the pipeline file has these claims any more."""
        own = config.sources.get(self.source)
        claims = {claim for source in config.sources.values() for claim in source.claims}
        if claims.intersection(self.claims) or (own and own.login_faults):
            return None
        return (
            f"The source {self.source} had the {' or '.join(self.claims)}, which the pipeline file no longer names. "
            "If that still exists, drop it: it makes the server keep its log, until the disk is full."
        )


_RETAINED = TypeAdapter(RetainedLog)


@dataclass(frozen=True)
class RetainedLogs:
    """They lie among the records of the runs, which are the part of the state that every job tries to reach."""

    folder: Folder

    @classmethod
    def beside(cls, runs: RunLog) -> "RetainedLogs":
        return cls(runs.folder / "retained")

    def read(self, source: str) -> RetainedLog | None:
        with suppress(FileNotFoundError, ValidationError):
            return _RETAINED.validate_json(self.folder.read_file(source + _SUFFIX))
        return None

    def read_all(self) -> list[RetainedLog]:
        names = (name.removesuffix(_SUFFIX) for name in sorted(self.folder.names()) if name.endswith(_SUFFIX))
        return [record for record in map(self.read, names) if record]

    def write(self, record: RetainedLog) -> None:
        self.folder.make()
        self.folder.replace_file(record.source + _SUFFIX, _RETAINED.dump_json(record))
