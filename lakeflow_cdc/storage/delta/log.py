"""Reads and extends a Delta table's log with no JVM, at a cost that does not follow the table's age.

The process keeps the last snapshot of each table. Before one is used, the store is asked for the next commit, and then
whether the snapshot's own commit is still the same. A log is only ever cut at its beginning, so the two answers show
any other writer's commit, a cleaned log and a table that was made anew. Only the first look lists anything.
"""

import hashlib
import json
import logging
import re
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import count

import pyarrow as pa
from deltalake import DeltaTable

from lakeflow_cdc.model.errors import LakeflowError, TransientError
from lakeflow_cdc.storage.cache import Cache
from lakeflow_cdc.storage.delta import checkpoint as delta_checkpoint
from lakeflow_cdc.storage.delta.snapshot import Action, Fields, Snapshot
from lakeflow_cdc.storage.file_ids import now_millis
from lakeflow_cdc.storage.folder import Folder

logger = logging.getLogger(__name__)

COMMIT = re.compile(r"(\d{20})\.json")
SNAPSHOTS: Cache[Snapshot] = Cache(256 << 20)  # the last one of each table
_FINGERPRINT_BYTES = 4096  # a commit begins with its time, an id and the random names of its files
_MOST_COMMITS_BEHIND = 50  # after more than this, loading a checkpoint is quicker
_MOST_COMMITS_FOLLOWED = 2000  # a process that only reads lets go of the tombstones this often
_LOAD_ATTEMPTS = 3
_READS_AT_A_TIME = 16


class VersionTakenError(Exception):
    """The table has changed since that snapshot, and the commit did not happen."""


class BrokenLogError(LakeflowError):
    def __init__(self, folder: Folder, cause: str) -> None:
        super().__init__(f"The log at {folder.location} cannot be read: {cause}.")


@dataclass(frozen=True)
class DeltaLog:
    """The log of one table. Threads may share an instance, and making one does no I/O."""

    folder: Folder  # the table's

    @property
    def entries(self) -> Folder:
        return self.folder / "_delta_log"

    def snapshot(self) -> Snapshot | None:
        """Returns the newest snapshot, which is the same object until the table changes. None if there is no commit."""
        cached = SNAPSHOTS.get(self.folder)
        snapshot = (cached and self._updated(cached)) or self._load()
        if snapshot is not cached:
            self._remember(snapshot)
        return snapshot

    def reload(self) -> Snapshot | None:
        """Loads the newest snapshot as a new reader would, to show any damage. Meanwhile the cached one serves."""
        snapshot = None
        try:
            return (snapshot := self._load())
        finally:
            self._remember(snapshot)

    def forget(self) -> None:
        """Drops the cached snapshot."""
        SNAPSHOTS.pop(self.folder)

    def commit(
        self, base: Snapshot | None, actions: Sequence[Action], operation: str = "WRITE", info: Fields | None = None
    ) -> Snapshot:
        """Commits on top of `base`, or raises VersionTakenError. After any other error the outcome is unknown.

        With no base, the commit creates the table. `info` goes into the commit's `commitInfo`.
        """
        if base and not base.is_writable:
            raise LakeflowError(f"The table at {self.folder.location} has a feature that only Spark can write.")
        stamp = {"timestamp": now_millis(), "txnId": str(uuid.uuid4()), "operation": operation}
        usual = {"operationParameters": {}, "isBlindAppend": False, "engineInfo": "lakeflow-cdc"}
        actions = [{"commitInfo": {**stamp, **usual, **(info or {})}}, *actions]
        content = "".join(json.dumps(action, separators=(",", ":")) + "\n" for action in actions).encode()
        version = base.version + 1 if base else 0
        if not base:
            self.entries.make()
        # That the next name is free proves nothing in a log that has been cleaned, or made anew.
        if not ((self._still_has(base) if base else not self.snapshot()) and self._create(version, content)):
            raise VersionTakenError(f"Another writer has changed the table at {self.folder.location}.")
        if base and not self._still_has(base):
            self.forget()
            raise TransientError(f"The log at {self.folder.location} was cleaned or replaced during a commit.")
        snapshot = (base or Snapshot()).after(version, _fingerprint(content), actions)
        self._remember(snapshot)
        if delta_checkpoint.is_due(snapshot):
            try:
                return self.checkpoint(snapshot)
            except (OSError, ValueError, pa.ArrowException) as error:  # the commit stands, and the next tries again
                logger.warning("No checkpoint was written for %s: %s", self.folder.location, error)
                self.forget()
        return snapshot

    def checkpoint(self, snapshot: Snapshot) -> Snapshot:
        """Writes a checkpoint of the snapshot, unless it has one. The table must be writable."""
        if not (snapshot.checkpoint and snapshot.checkpoint.version == snapshot.version):
            try:
                written = delta_checkpoint.write_checkpoint(self.entries, snapshot)
            except FileNotFoundError:  # its checkpoint has been cleaned away, since another writer made a later one
                if not (loaded := self._load()) or loaded.identity != snapshot.identity:
                    return snapshot
                written = delta_checkpoint.write_checkpoint(self.entries, loaded)
            snapshot = replace(snapshot, checkpoint=written, tombstones={})
            self._remember(snapshot)
        return snapshot

    def history(self, through: int, after: int = -1) -> Iterator[tuple[int, Fields]]:
        """Yields each version with its `commitInfo`, newest first, as far as the log still has them."""
        for version, content in self._commits(range(through, after, -1)):
            lines = (json.loads(line) for line in content.splitlines() if b'"commitInfo"' in line)
            yield version, next((action["commitInfo"] for action in lines if "commitInfo" in action), {})

    def _remember(self, snapshot: Snapshot | None) -> None:
        """A snapshot that is too large for the cache takes all of it, or each step would load that table again."""
        if snapshot:
            SNAPSHOTS.put(self.folder, snapshot, min(snapshot.memory, SNAPSHOTS.most_bytes))
        else:
            self.forget()

    def _create(self, version: int, content: bytes) -> bool:
        """Whether the version is now this commit. A request may land though its answer is lost, so it is read back."""
        try:
            return self.entries.create_if_absent(_name(version), content) or self._holds(version, content)
        except OSError:
            if (found := self._read(version)) is None:
                raise
            return found == content

    def _holds(self, version: int, content: bytes) -> bool:
        if (found := self._read(version)) is None:
            raise TransientError(f"The log at {self.folder.location} was cleaned or replaced during a commit.")
        return found == content

    def _updated(self, cached: Snapshot) -> Snapshot | None:
        """Applies the newer commits to a cached snapshot. Returns None if the table must be loaded again."""
        snapshot = cached
        for version, content in self._commits_after(cached.version):
            snapshot = self._after(snapshot, version, content)
            # On S3 a paused Spark can write over an earlier commit. The new copy that mends this sets a property.
            is_redefined = snapshot.metadata is not cached.metadata
            if is_redefined or version - cached.version > _MOST_COMMITS_BEHIND or version % _MOST_COMMITS_FOLLOWED == 0:
                return None
        return snapshot if self._still_has(cached) else None

    def _still_has(self, snapshot: Snapshot) -> bool:
        start = self._read(snapshot.version, range(_FINGERPRINT_BYTES))
        return start is not None and _fingerprint(start) == snapshot.fingerprint

    def _load(self) -> Snapshot | None:
        for _ in range(_LOAD_ATTEMPTS - 1):
            try:
                return self._load_once()
            except BrokenLogError:  # a log also looks broken while it is being cleaned
                continue
        return self._load_once()

    def _load_once(self) -> Snapshot | None:
        """The listing begins at the last checkpoint. Without it, a lost commit would look like the end of the log."""
        hint = delta_checkpoint.hinted_version(self.entries)
        names = list(self.entries.names_after(f"{hint:020}" if hint else ""))
        if not (checkpoint := delta_checkpoint.newest_checkpoint(names)) and hint:
            checkpoint = delta_checkpoint.newest_checkpoint(names := self.entries.names())
        versions = [int(found[1]) for found in map(COMMIT.fullmatch, names) if found]
        if not versions and not checkpoint:
            return None
        snapshot, first = Snapshot(), checkpoint.version if checkpoint else 0
        if checkpoint:
            try:
                actions, size = delta_checkpoint.read_checkpoint(self.entries, checkpoint)
            except (FileNotFoundError, ValueError) as error:
                raise BrokenLogError(self.folder, f"The checkpoint of version {first} is damaged") from error
            snapshot = replace(snapshot.after(first - 1, b"", actions), checkpoint=replace(checkpoint, actions=size))
        listed = range(first, max([first, *versions]) + 1)  # the checkpoint's own commit changes nothing more
        for version, content in self._commits(listed):
            snapshot = self._after(snapshot, version, content)
        if snapshot.version == listed[-1]:  # in some stores a listing lags behind the files
            for version, content in self._commits_after(snapshot.version):
                snapshot = self._after(snapshot, version, content)
        if not (snapshot.metadata and snapshot.protocol):
            raise BrokenLogError(self.folder, "No table metadata is in it")
        if snapshot.version < listed[-1]:
            raise BrokenLogError(self.folder, f"Table version {snapshot.version + 1} is missing")
        return snapshot

    def _commits(self, versions: range) -> Iterator[tuple[int, bytes]]:
        """Yields commits until one is missing. An object store is asked for several at a time."""
        with ThreadPoolExecutor(_READS_AT_A_TIME) as pool:
            for start in range(0, len(versions), _READS_AT_A_TIME):
                some = versions[start : start + _READS_AT_A_TIME]
                contents = map(self._read, some) if self.folder.is_local else pool.map(self._read, some)
                for version, content in zip(some, contents, strict=True):
                    if content is None:
                        return
                    yield version, content

    def _commits_after(self, known: int) -> Iterator[tuple[int, bytes]]:
        for version in count(known + 1):
            if (content := self._read(version)) is None:
                return
            yield version, content

    def _after(self, snapshot: Snapshot, version: int, content: bytes) -> Snapshot:
        try:
            if actions := [json.loads(line) for line in content.splitlines() if line.strip()]:
                return snapshot.after(version, _fingerprint(content), actions)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BrokenLogError(self.folder, f"The commit of version {version} is damaged") from error
        raise BrokenLogError(self.folder, f"The commit of version {version} is empty")

    def _read(self, version: int, span: range | None = None) -> bytes | None:
        try:
            return self.entries.read_file(_name(version), span)
        except (FileNotFoundError, NotADirectoryError):
            return None


def _name(version: int) -> str:
    return f"{version:020}.json"


def _fingerprint(content: bytes) -> bytes:
    return hashlib.blake2b(content[:_FINGERPRINT_BYTES], digest_size=16).digest()


def has_commits(folder: Folder) -> bool:
    """This only lists names, so it works where only Spark may read the files."""
    return any(map(COMMIT.fullmatch, (folder / "_delta_log").names_after("")))


def open_delta(folder: Folder) -> DeltaTable:
    return DeltaTable(folder.location, storage_options=folder.delta_options)
