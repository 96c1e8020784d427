"""Reads and commits the metadata files of an Iceberg table in a folder, in the layout of Iceberg's Hadoop catalog."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lakeflow_cdc.lake.files.edits import NeedsSparkError
from lakeflow_cdc.lake.iceberg import handles
from lakeflow_cdc.lake.iceberg.metadata import PREFIX_BYTES, Draft, Json, Metadata, fingerprint_of, parse, with_snapshot
from lakeflow_cdc.lake.iceberg.operations import NewTable
from lakeflow_cdc.lake.locations import normalized_location
from lakeflow_cdc.lake.protocol import LostRaceError
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.failpoints import failpoint

KEPT_VERSIONS = 20
VERSION_HINT = "version-hint.text"
_MAX_TRIES = 5


@dataclass(frozen=True)
class FolderOperations:
    """The `TableOperations` of a table in a folder on a disk."""

    table: Folder
    needs_spark = False

    @property
    def key(self) -> str:
        return self.table.location

    def current(self) -> Metadata | None:
        return handles.refreshed(self.key, self._newest)

    def document(self) -> Json:
        return self.read_document(metadata) if (metadata := self.current()) else {}

    def read_document(self, metadata: Metadata) -> dict[str, Any]:
        """Read and parse the whole metadata file. Raise LostRaceError if it is gone."""
        return parse(self._read_content(metadata))

    def folder_at(self, metadata: Metadata, location: str) -> Folder:
        if not (path := normalized_location(location)).startswith("/"):
            raise NeedsSparkError(f"It has files at {location}, which is not on a disk.")
        return Folder(path)

    def require_fast_path(self) -> None:
        """Do nothing. A test of the file system would make the table's parent folder."""

    def require_writable(self, metadata: Metadata) -> None:
        self._require_links()
        if metadata.is_compressed:
            raise NeedsSparkError("Its metadata is compressed.")
        named = [normalized_location(location) for location in (metadata.location, metadata.metadata_location)]
        if named != [self.table.location, self._folder.location]:
            raise NeedsSparkError("Its metadata names another location.")
        self.folder_at(metadata, metadata.data_location)

    def prepare_writes(self, metadata: Metadata) -> None:
        self.folder_at(metadata, metadata.data_location).make()

    def create(self, table_at: NewTable) -> None:
        self._require_links()
        self._folder.make()
        self.commit(None, Draft(table_at(self.table.location)))

    def add_snapshot(self, base: Metadata, snapshot: Json) -> None:
        self.commit(base, with_snapshot(base, self._read_content(base), snapshot))

    def unregister_if_lost(self) -> bool:
        return False

    def commit(self, base: Metadata | None, draft: Draft) -> None:
        """Write the version after `base`. Raise LostRaceError unless `base` is the newest version."""
        folder, table, number = self._folder, self.table.location, base.number + 1 if base else 1
        name = f"v{number}.metadata.json"
        content, metadata = draft.encode((folder / name).location)
        failpoint("iceberg.commit", table=table)
        # A free name alone proves nothing, since it is free again once that version has been removed as old.
        is_next = _is_newest(folder, base) if base else not _last_listed_number(folder)
        if not (is_next and (folder.create_if_absent(name, content) or _has_content(folder, name, content))):
            raise LostRaceError(f"Another writer made version {number} of {table}.")
        failpoint("iceberg.committed", table=table)
        hinted = _hinted_number(folder)
        # After a long pause since the check above, other writers may have used this name and removed it again.
        if base and hinted > number and _read_prefix(folder, base.name) is None:
            raise TimeoutError(f"Other writers have overtaken version {number} of {table}, so it may be lost.")
        folder.delete_files([checksum_of(VERSION_HINT)])
        folder.replace_file(VERSION_HINT, str(max(number, hinted)).encode())
        failpoint("iceberg.hinted", table=table)
        old_versions = [path.rpartition("/")[2] for path in draft.old_versions]
        folder.delete_files([*old_versions, *map(checksum_of, old_versions)])
        handles.remember(self.key, metadata)

    @property
    def _folder(self) -> Folder:
        return self.table / "metadata"

    def _require_links(self) -> None:
        if not self.table.has_links:
            raise NeedsSparkError("Its file system has no hard links, which a commit needs.")

    def _newest(self, cached: Metadata | None) -> Metadata | None:
        """Return the newest metadata, which may be `cached`. The folder is listed only if the hint is of no use."""
        folder = self._folder
        if cached and _is_newest(folder, cached):
            return cached
        number = _hinted_number(folder)
        while _name_of(folder, number + 1):  # The hint is written after a commit, so a crash leaves it stale.
            number += 1
        for _ in range(_MAX_TRIES):
            if name := _name_of(folder, number):
                with suppress(FileNotFoundError):  # Later commits have just removed the file.
                    content = folder.read_file(name)
                    return Metadata.of((folder / name).location, parse(content), fingerprint_of(content))
            if not (number := _last_listed_number(folder)):
                return None
        raise OSError(f"Version {number} of {self.table.location} is listed, but cannot be opened.")

    def _read_content(self, metadata: Metadata) -> bytes:
        with suppress(FileNotFoundError):
            content = self._folder.read_file(metadata.name)
            if fingerprint_of(content) == metadata.fingerprint:
                return content
        raise LostRaceError(f"Version {metadata.number} of {self.table.location} is gone.")


def checksum_of(name: str) -> str:
    """Return the name of the checksum that Hadoop keeps beside a file. Hadoop refuses a file that differs from it."""
    parent, slash, last = name.rpartition("/")
    return f"{parent}{slash}.{last}.crc"


def _has_content(folder: Folder, name: str, content: bytes) -> bool:
    # NFS repeats a request whose answer was lost, and then reports that our own file exists.
    with suppress(FileNotFoundError):
        return folder.read_file(name) == content
    return False


def _is_newest(folder: Folder, cached: Metadata) -> bool:
    # A crash may leave this version behind while the next is removed as old. The hint is then past both.
    if _name_of(folder, cached.number + 1) or _hinted_number(folder) > cached.number:
        return False
    prefix = _read_prefix(folder, cached.name)
    return prefix is not None and fingerprint_of(prefix) == cached.fingerprint


def _read_prefix(folder: Folder, name: str) -> bytes | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return folder.read_file(name, range(PREFIX_BYTES))
    return None


def _hinted_number(folder: Folder) -> int:
    with suppress(OSError, ValueError):
        return int(folder.read_file(VERSION_HINT))
    return 0


def _name_of(folder: Folder, number: int) -> str | None:
    names = f"v{number}.metadata.json", f"v{number}.gz.metadata.json"
    return next((name for name in names if _read_prefix(folder, name) is not None), None)


def _last_listed_number(folder: Folder) -> int:
    matches = (re.fullmatch(r"v(\d+)(\.gz)?\.metadata\.json", name) for name in folder.names())
    return max((int(match[1]) for match in matches if match), default=0)
