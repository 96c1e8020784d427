"""Reads, writes and joins Iceberg's files of position deletes.

A step lists the rows that it deletes in one *recent* file, whatever data files they lie in. Once a data file has
gathered enough of them there, it gets a *full* list of its own, which takes the place of all earlier ones. So a step
writes about what it deletes, and a reader opens one list for each data file, and a few small ones for the table.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyroaring import BitMap64

from lakeflow_cdc.lake.files.edits import DataFile
from lakeflow_cdc.lake.files.parquet import ParquetFiles
from lakeflow_cdc.lake.files.table import Deletion, StoredFile
from lakeflow_cdc.lake.iceberg import statistics
from lakeflow_cdc.lake.iceberg.manifests import PATH_ID, POSITION_ID, Entry
from lakeflow_cdc.lake.iceberg.schemas import with_id
from lakeflow_cdc.storage.cache import Cache
from lakeflow_cdc.storage.folder import Folder

Positions = Mapping[str, BitMap64]  # the numbers of deleted rows, by the path of their data file

# A data file gets a full list when its recent deletes are this many, and this share of those in its last full list.
MIN_ROWS_FOR_FULL_LIST, _SHARE_FOR_FULL_LIST = 256, 1 / 8
MAX_RECENT_FILES = 6
_FULL, _RECENT = "data/full-deletes-", "data/recent-deletes-"
_FIELDS = {
    "file_path": with_id(pa.field("file_path", pa.string(), False), PATH_ID),
    "pos": with_id(pa.field("pos", pa.int64(), False), POSITION_ID),
}
_SCHEMA = pa.schema([("file_path", pa.string()), ("pos", pa.int64())])
_ROWS_AT_A_TIME = 1 << 16
_ENTRY_BYTES, _BITMAP_BYTES, _POSITION_BYTES = 600, 500, 2  # about what each takes in memory
_cached_positions: Cache[Positions] = Cache(32 << 20)  # by the path of the delete file, which never changes


@dataclass(frozen=True)
class PositionDeletes:
    """Iceberg's `RowDeletes`. It can be sent to a Spark task."""

    folder: Folder
    can_write: bool = True

    def read(self, file: StoredFile) -> BitMap64:
        return self._deleted_by(file, file.delete_files)

    def write(self, deletions: Sequence[Deletion]) -> Mapping[str, DataFile]:
        written, recent = {}, []
        for deletion in deletions:
            file, deleted = deletion.file, deletion.before | deletion.new
            settled = len(self._deleted_by(file, [name for name in file.delete_files if not name.startswith(_RECENT)]))
            if len(deleted) - settled >= max(MIN_ROWS_FOR_FULL_LIST, settled * _SHARE_FOR_FULL_LIST):
                written[file.name] = self._write(_FULL, {self._path(file.name): deleted})
            else:
                recent.append(deletion)
        if recent:
            shared = self.write_recent({self._path(deletion.file.name): deletion.new for deletion in recent})
            written |= {deletion.file.name: shared for deletion in recent}
        return written

    def write_recent(self, positions: Positions) -> DataFile:
        return self._write(_RECENT, positions)

    def positions_in(self, name: str) -> Positions:
        """Return what a delete file lists. The bitmaps are cached, so the caller must not change them."""
        if (positions := _cached_positions.get(self._path(name))) is None:
            positions = self._read(name)
            size = _ENTRY_BYTES + sum(_BITMAP_BYTES + _POSITION_BYTES * len(rows) for rows in positions.values())
            _cached_positions.put(self._path(name), positions, size)
        return positions

    def _read(self, name: str) -> Positions:
        positions: dict[str, BitMap64] = defaultdict(BitMap64)
        for rows in self._files("").read(name, _SCHEMA):
            runs, start = pc.run_end_encode(rows["file_path"].combine_chunks()), 0
            numbers = rows["pos"].to_numpy()
            for path, end in zip(runs.values.to_pylist(), runs.run_ends.to_pylist(), strict=True):
                positions[path].update(numbers[start:end].tolist())
                start = end
        return dict(positions)

    def _deleted_by(self, file: StoredFile, delete_files: Sequence[str]) -> BitMap64:
        deleted, path = BitMap64(), self._path(file.name)
        for name in delete_files:
            deleted |= self.positions_in(name).get(path) or BitMap64()
        return deleted

    def _write(self, prefix: str, positions: Positions) -> DataFile:
        file = self._files(prefix).write(_sorted_rows(positions))
        assert file
        return file

    def _files(self, prefix: str) -> ParquetFiles:
        return ParquetFiles(self.folder, statistics.describe, prefix, "zstd", _FIELDS, delta_encoded=("pos",))

    def _path(self, name: str) -> str:
        return f"{self.folder.location}/{name}"


def _sorted_rows(positions: Positions) -> Iterator[pa.Table]:
    """Yield the rows of a delete file by path and then by position, as Iceberg demands."""
    paths = sorted(positions)
    numbers = np.concatenate([np.array(positions[path].to_array(), np.int64) for path in paths])
    path_indexes = np.repeat(np.arange(len(paths), dtype=np.int32), [len(positions[path]) for path in paths])
    for start in range(0, len(numbers), _ROWS_AT_A_TIME):
        piece = slice(start, start + _ROWS_AT_A_TIME)
        yield pa.table([pa.array(paths).take(path_indexes[piece]), numbers[piece]], schema=_SCHEMA)


def forget(paths: Iterable[str]) -> None:
    """Free what is cached of delete files that have left their table."""
    for path in paths:
        _cached_positions.pop(path)


def is_full_list(name: str) -> bool:
    return name.startswith(_FULL)


@dataclass(frozen=True)
class DeleteIndex:
    """Tells which delete files of one version apply to each data file. Files go by their paths."""

    deletes: PositionDeletes
    entries: Sequence[Entry]  # of the delete files
    data_files: frozenset[str]

    def delete_files_of(self, data_file: str) -> tuple[tuple[str, ...], int]:
        """Return the names of a data file's delete files, and how many of its rows they list."""
        counts = [(entry.file.path, entry.file.rows) for entry in self._file_scoped.get(data_file, ())]
        counts += [(path, len(listed[data_file])) for path, listed in self._shared.items() if data_file in listed]
        return tuple(self._name(path) for path, _ in counts), sum(rows for _, rows in counts)

    def plan_cleanup(self, settled: frozenset[str]) -> tuple[set[str], Positions]:
        """Return the delete files that a commit can remove, and what one new recent file must list in their place.

        `settled` are the data files that the commit removes, or gives a full list.
        """
        obsolete = {
            entry.file.path
            for data_file, entries in self._file_scoped.items()
            if data_file in settled or data_file not in self.data_files
            for entry in entries
        }
        needed = {
            path: {data_file: rows for data_file, rows in listed.items() if data_file not in settled}
            for path, listed in self._shared.items()
        }
        sizes = {path: sum(map(len, listed.values())) for path, listed in needed.items()}
        joined: dict[str, BitMap64] = defaultdict(BitMap64)
        for path in _files_to_join({path: size for path, size in sizes.items() if size}):
            obsolete.add(path)
            for data_file, rows in needed[path].items():
                joined[data_file] |= rows
        return obsolete | {path for path, size in sizes.items() if not size}, joined

    @cached_property
    def _file_scoped(self) -> Mapping[str, Sequence[Entry]]:
        """The full lists, and other writers' files that delete from only one data file, by that data file."""
        by_data_file = defaultdict(list)
        for entry in self.entries:
            if entry.file.referenced_data_file and not self._name(entry.file.path).startswith(_RECENT):
                by_data_file[entry.file.referenced_data_file].append(entry)
        return dict(by_data_file)

    @cached_property
    def _shared(self) -> Mapping[str, Positions]:
        """The other delete files, each with its positions in live data files that have no later full list."""
        file_scoped = {entry.file.path for entries in self._file_scoped.values() for entry in entries}
        full_list_sequences = {
            data_file: entry.sequence
            for data_file, entries in self._file_scoped.items()
            for entry in entries
            if is_full_list(self._name(entry.file.path))
        }
        return {
            entry.file.path: {
                data_file: rows
                for data_file, rows in self.deletes.positions_in(self._name(entry.file.path)).items()
                if data_file in self.data_files and full_list_sequences.get(data_file, -1) < entry.sequence
            }
            for entry in self.entries
            if entry.file.path not in file_scoped
        }

    def _name(self, path: str) -> str:
        return path.removeprefix(f"{self.deletes.folder.location}/")


def _files_to_join(sizes: Mapping[str, int]) -> list[str]:
    """Choose enough of the smallest files to get under the limit, and each next one that is no larger than their sum.

    With such tiers of size, a position is written only a few times.
    """
    if len(sizes) < MAX_RECENT_FILES:
        return []
    ordered, total = sorted(sizes, key=sizes.__getitem__), 0
    for index, path in enumerate(ordered):
        if index > len(ordered) - MAX_RECENT_FILES + 1 and sizes[path] > total:
            return ordered[:index]
        total += sizes[path]
    return ordered
