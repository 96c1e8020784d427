"""A file in the state for each view, so that its table is still known once it has left the pipeline file."""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from pydantic import TypeAdapter, ValidationError

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.stored import stored
from lakeflow_cdc.storage.folder import Folder

_SUFFIX = ".json"


@stored("target complete_through")
@dataclass(frozen=True)
class ViewRecord:
    """A view whose table exists, or is about to be created."""

    target: TableName
    complete_through: datetime | None = None


_RECORD = TypeAdapter(ViewRecord)


@dataclass(frozen=True)
class ViewRecords:
    """The folder of the records. Each view has its own file, so no two writers share one."""

    folder: Folder

    @classmethod
    def of(cls, config: PipelineConfig) -> "ViewRecords":
        return cls(Folder.of(config, config.state_location) / "views")

    def read(self, without: Collection[TableName] = ()) -> list[ViewRecord]:
        """Return the records in the order of their names. The views in `without` cost no request."""
        records = []
        for file in set(self.folder.names()) - set(map(_file_of, without)):
            if file.endswith(_SUFFIX):
                with suppress(FileNotFoundError, ValidationError):
                    records.append(_RECORD.validate_json(self.folder.read_file(file)))
        return sorted(records, key=lambda record: record.target)

    def write(self, record: ViewRecord) -> None:
        self.folder.make()
        self.folder.replace_file(_file_of(record.target), _RECORD.dump_json(record))

    def forget(self, view: TableName) -> None:
        """Delete the view's record. Drop its table first, or a crash would leave a table that nothing lists."""
        self.folder.delete_files([_file_of(view)])


def _file_of(view: TableName) -> str:
    return hashlib.sha256(view.quoted.encode()).hexdigest()[:32] + _SUFFIX
