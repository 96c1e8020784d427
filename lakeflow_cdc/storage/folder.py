"""A folder, wherever it is. No other code may take the location of a lake or of its state for a local path."""

import os
import stat
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any
from zlib import crc32

import pyarrow as pa
from pyarrow import fs

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.config.values import S3_SCHEME
from lakeflow_cdc.model.errors import ConfigError
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.storage.private import make_private
from lakeflow_cdc.storage.s3.access import S3Access
from lakeflow_cdc.storage.s3.bucket import Bucket
from lakeflow_cdc.storage.s3.settings import bucket_of

DRAFT_PREFIX = "_cdc_draft_"  # of a file that is not yet in its place


@dataclass(frozen=True)
class Folder:
    location: str  # as Spark takes it
    s3: S3Access = field(default_factory=S3Access)

    @classmethod
    def of(cls, config: PipelineConfig, location: str) -> "Folder":
        if not location.startswith(S3_SCHEME):
            return cls(location)
        return cls(location, S3Access.of(config.spark.conf, bucket_of(location)))

    def __truediv__(self, name: str) -> "Folder":
        return replace(self, location=f"{self.location}/{name}")

    @property
    def is_local(self) -> bool:
        return not self.location.startswith(S3_SCHEME)

    @property
    def delta_options(self) -> dict[str, str] | None:
        return None if self.is_local else self.s3.for_deltalake()

    @property
    def needs_spark(self) -> bool:
        """Whether only Spark may read and write the files here."""
        return bool(self.s3.unmet)

    def names(self) -> list[str]:
        """The names of the files and folders directly inside. A missing folder is empty."""
        try:
            return os.listdir(self.location) if self.is_local else self._bucket.names(self._key())
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            # A file in the folder's place is in the way, so the folder must not count as empty.
            return [Path(self.location).name] if os.path.isfile(self.location) else []
        except PermissionError as error:
            raise self._forbidden() from error

    def names_after(self, name: str) -> Iterator[str]:
        """Yields the names that sort after `name`. An object store is asked only for as many as are taken."""
        if self.is_local:
            yield from (found for found in self.names() if found > name)
        else:
            with suppress(FileNotFoundError):
                yield from (found for found, _ in self._bucket.entries(self._key(), name))

    def dated_files(self, within: Callable[[str], bool] = lambda _: False) -> Iterator[tuple[str, float]]:
        """Yields the files in order, with the time of each. It descends into the folders that `within` accepts."""
        for name, modified in self._local_entries() if self.is_local else self._bucket.entries(self._key()):
            if modified is not None:
                yield name, modified
            elif within(name):
                yield from ((f"{name}/{inner}", time) for inner, time in (self / name).dated_files(within))

    def _local_entries(self) -> Iterator[tuple[str, float | None]]:
        for name in sorted(self.names()):
            with suppress(FileNotFoundError):
                status = os.lstat(f"{self.location}/{name}")
                yield name, None if stat.S_ISDIR(status.st_mode) else status.st_mtime

    def missing(self, files: Collection[str]) -> set[str]:
        """Returns the files that are not here. A name may have folders in it. Other files add little to the cost."""
        if not self.is_local:
            return self._bucket.missing(self._key(), files)
        return {name for name in files if not self._has_local(name)}

    def _has_local(self, name: str) -> bool:
        try:
            os.lstat(f"{self.location}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            return False
        except PermissionError as error:
            raise self._forbidden() from error
        return True

    def _forbidden(self) -> ConfigError:
        return ConfigError(
            f"This user may not read {self.location}. Run the command as the user that runs the pipeline's jobs, "
            "since its state is private. Others can query the table `_cdc_status`."
        )

    def write_error(self) -> str | None:
        """Returns why files cannot be added to this folder or to one within it, or None if they can."""
        if not self.is_local:
            try:
                with self._bucket.create(probe := self._probe()):
                    pass
                self._bucket.delete([probe])
            except ConnectionError:
                raise
            except OSError as error:
                return f"Cannot write to {self.location}: {error}."
            return None
        within = (f"{parent}/{name}" for parent, names, _ in os.walk(self.location) for name in names)
        for folder in (self.location, *within):
            if not os.access(folder, os.R_OK | os.W_OK | os.X_OK) and os.path.exists(folder):
                return f"This user may not write in {folder}."
        return None

    def make(self) -> None:
        if self.is_local:
            os.makedirs(self.location, exist_ok=True)

    def make_private(self) -> None:
        """Shuts other users out of a local folder. In an object store, that is left to the bucket's policy."""
        if self.is_local:
            make_private(Path(self.location))

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            fs.LocalFileSystem().delete_dir(self.location) if self.is_local else self._bucket.remove(self._key())

    def discard(self) -> None:
        """Removes the folder. On a disk it is first renamed, so that a crash leaves no half of a table in its place."""
        path = Path(self.location)
        doomed = (
            replace(self, location=str(path.with_name(f"_cdc_discarded_{crc32(path.name.encode()):x}")))
            if self.is_local
            else self
        )
        doomed.remove()
        if self.is_local and path.exists():
            path.rename(doomed.location)
            doomed.remove()

    def delete_files(self, names: list[str], in_order: bool = True) -> None:
        """An object store deletes many files faster if their order does not matter."""
        if not self.is_local:
            (self._bucket.delete if in_order else self._bucket.delete_in_parallel)(map(self._key, names))
            return
        for name in names:
            with suppress(FileNotFoundError):
                os.unlink(f"{self.location}/{name}")

    @contextmanager
    def create_file(self, name: str) -> Iterator[Any]:
        """The file is durable when the block ends."""
        if self.is_local:
            with open(f"{self.location}/{name}", "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
        else:
            with self._bucket.create(self._key(name)) as stream:
                yield stream

    def open_file(self, name: str, size: int | None = None) -> Any:
        """Giving the file's size saves an object store a request. A missing file then shows only at the first read."""
        if self.is_local:
            return pa.OSFile(f"{self.location}/{name}")
        return self._bucket.open(self._key(name), size)

    def read_file(self, name: str, span: range | None = None) -> bytes:
        """Reads a file, or a span of it, with one request. The span may reach past the file's end."""
        if not self.is_local:
            return self._bucket.read(self._key(name), span)
        with open(f"{self.location}/{name}", "rb") as file:
            file.seek(span.start if span else 0)
            return file.read(len(span) if span else -1)

    @property
    def has_links(self) -> bool:
        """Whether this is a disk on which `create_if_absent` works. It does not on most mounts of an object store."""
        return self.is_local and _has_links(Path(self.location).parent)

    def create_if_absent(self, name: str, content: bytes) -> bool:
        """Returns False if the file exists. Of several writers one succeeds, and no reader sees half a file."""
        if not self.is_local:
            return self._bucket.create_if_absent(self._key(name), content)
        with self._draft(content) as draft:
            try:
                os.link(draft, f"{self.location}/{name}")
            except FileExistsError:
                return False
        return True

    def replace_file(self, name: str, content: bytes) -> None:
        """Writes the file atomically, over any earlier one."""
        if self.is_local:
            with self._draft(content) as draft:
                os.replace(draft, f"{self.location}/{name}")
        else:
            with self.create_file(name) as file:
                file.write(content)

    @contextmanager
    def _draft(self, content: bytes) -> Iterator[str]:
        name = f"{DRAFT_PREFIX}{uuid.uuid4().hex}"
        try:
            with self.create_file(name) as file:
                file.write(content)
            yield f"{self.location}/{name}"
        finally:
            self.delete_files([name])

    def problems(self, key: str, spark_may_write: bool = False, holds_delta: bool = True) -> list[Problem]:
        """`spark_may_write` says that Spark can read and write all of its files in our place."""
        if special := set(self.location.removeprefix(S3_SCHEME)) & set("*?[]{}\\%:#"):
            cause = f"{self.location} holds {' '.join(sorted(special))}, which Spark reads as a pattern or a URL."
            return [Problem("error", cause, f"Choose another `{key}`.")]
        if self.is_local:
            return self._local_problems(key)
        if unmet := self.s3.unmet_for_names if spark_may_write else self.s3.unmet:
            cause = f"{self.s3.only_spark(unmet)}, but lakeflow-cdc must also reach the files of `{key}` by itself."
            other = (
                "Land the tables in a `sink.catalog`"
                if spark_may_write
                else f"Move `{key}` to a disk or another bucket"
            )
            return [Problem("error", cause, f"{other}, or remove that setting for this bucket.")]
        return self._s3_problems(key, holds_delta)

    def _local_problems(self, key: str) -> list[Problem]:
        path = Path(self.location)
        nearest = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
        if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
            return []
        cause = f"Cannot write to {path}: {nearest} is not a folder that this user may write in."
        return [Problem("error", cause, f"Change its permissions, or `{key}`.")]

    def _s3_problems(self, key: str, holds_delta: bool) -> list[Problem]:
        """S3 tells whether a write is allowed only by trying one, so an empty object is written and removed."""
        bucket, probe, doing = replace(self._bucket, attempts=1), self._probe(), "list"
        try:
            bucket.names(self._key())
            if self.needs_spark:
                cause = f"{self.s3.only_spark(self.s3.unmet)}, so Spark writes every table there, which is slower."
                return [Problem("warning", cause, "None is needed.")]
            doing = "write to"
            with bucket.create(probe):
                pass
            is_safe = not holds_delta or bucket.guards(probe)
            doing = "delete from"
            bucket.delete([probe])
        except FileNotFoundError:
            return [Problem("error", f"The bucket of {self.location} does not exist.", f"Make it, or change `{key}`.")]
        except OSError as error:
            fix = (
                "Check the endpoint and keys (`spark.hadoop.fs.s3a.*` under `spark.conf`), and that they allow "
                "s3:ListBucket, s3:GetObject, s3:PutObject and s3:DeleteObject."
            )
            return [Problem("error", f"Cannot {doing} {self.location}: {error}.", fix)]
        cause = f"The store of {self.location} has no conditional writes, so one Delta commit could overwrite another."
        return [] if is_safe else [Problem("error", cause, f"Upgrade the store, or move `{key}` to one that has them.")]

    def _probe(self) -> str:
        return self._key(f"_cdc-check-{uuid.uuid4().hex}")

    @property
    def _bucket(self) -> Bucket:
        return Bucket(replace(self.s3, bucket=bucket_of(self.location)))

    def _key(self, name: str = "") -> str:
        """The S3 key of a file in this folder, or of the folder itself."""
        return "/".join(filter(None, [*self.location.removeprefix(S3_SCHEME).split("/")[1:], name]))


@cache
def _has_links(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="_cdc_probe_", dir=folder) as scratch:
            Path(scratch, "first").touch()
            os.link(Path(scratch, "first"), Path(scratch, "second"))
    except OSError:
        return False
    return True
