"""Iceberg's files of position deletes.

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

Positions = Mapping[str, BitMap64]  # by the path of their data file

# A data file gets a full list when its recent deletes are this many, and this share of those in its last full list.
FEWEST_FOR_FULL_LIST, _SHARE_FOR_FULL_LIST = 256, 1 / 8
MOST_RECENT_FILES = 6
_FULL, _RECENT = "data/full-deletes-", "data/recent-deletes-"
_FIELDS = {
    "file_path": with_id(pa.field("file_path", pa.string(), False), PATH_ID),
    "pos": with_id(pa.field("pos", pa.int64(), False), POSITION_ID),
}
_ROWS = pa.schema([("file_path", pa.string()), ("pos", pa.int64())])
_ROWS_AT_A_TIME = 1 << 16
_known: Cache[Positions] = Cache(32 << 20)


@dataclass(frozen=True)
class PositionDeletes:
    folder: Folder
    can_write: bool = True

    def read(self, file: StoredFile) -> BitMap64:
        return self._listed(file, file.delete_files)

    def write(self, deletions: Sequence[Deletion]) -> Mapping[str, DataFile]:
        written, recent = {}, []
        for deletion in deletions:
            file, gone = deletion.file, deletion.before | deletion.new
            settled = len(self._listed(file, [name for name in file.delete_files if not name.startswith(_RECENT)]))
            if len(gone) - settled >= max(FEWEST_FOR_FULL_LIST, settled * _SHARE_FOR_FULL_LIST):
                written[file.name] = self._write(_FULL, {self._path(file.name): gone})
            else:
                recent.append(deletion)
        if recent:
            shared = self.write_recent({self._path(deletion.file.name): deletion.new for deletion in recent})
            written |= {deletion.file.name: shared for deletion in recent}
        return written

    def write_recent(self, positions: Positions) -> DataFile:
        return self._write(_RECENT, positions)

    def positions_in(self, name: str) -> Positions:
        """The caller must not change them."""
        if (found := _known.get(self._path(name))) is None:
            found = defaultdict(BitMap64)
            for rows in self._files("").read(name, _ROWS):
                runs, start = pc.run_end_encode(rows["file_path"].combine_chunks()), 0
                numbers = rows["pos"].to_numpy()
                for path, end in zip(runs.values.to_pylist(), runs.run_ends.to_pylist(), strict=True):
                    found[path].update(numbers[start:end].tolist())
                    start = end
            found = dict(found)
            _known.put(self._path(name), found, 600 + sum(500 + 2 * len(rows) for rows in found.values()))
        return found

    def _listed(self, file: StoredFile, names: Sequence[str]) -> BitMap64:
        found, path = BitMap64(), self._path(file.name)
        for name in names:
            found |= self.positions_in(name).get(path) or BitMap64()
        return found

    def _write(self, prefix: str, positions: Positions) -> DataFile:
        file = self._files(prefix).write(_rows_of(positions))
        assert file
        return file

    def _files(self, prefix: str) -> ParquetFiles:
        return ParquetFiles(self.folder, statistics.describe, prefix, "zstd", _FIELDS, delta_encoded=("pos",))

    def _path(self, name: str) -> str:
        return f"{self.folder.location}/{name}"


def _rows_of(positions: Positions) -> Iterator[pa.Table]:
    """In the order that Iceberg demands."""
    paths = sorted(positions)
    numbers = np.concatenate([np.array(positions[path].to_array(), np.int64) for path in paths])
    owners = np.repeat(np.arange(len(paths), dtype=np.int32), [len(positions[path]) for path in paths])
    for start in range(0, len(numbers), _ROWS_AT_A_TIME):
        piece = slice(start, start + _ROWS_AT_A_TIME)
        yield pa.table([pa.array(paths).take(owners[piece]), numbers[piece]], schema=_ROWS)


def forget(paths: Iterable[str]) -> None:
    """Frees what is cached of delete files that have left their table."""
    for path in paths:
        _known.pop(path)


def is_full_list(name: str) -> bool:
    return name.startswith(_FULL)


@dataclass(frozen=True)
class DeleteIndex:
    """The delete files of one version, by the data files that they are about. All go by their paths."""

    deletes: PositionDeletes
    entries: Sequence[Entry]
    data_files: frozenset[str]

    def files_of(self, data_file: str) -> tuple[tuple[str, ...], int]:
        """Their names, and how many of its rows they list."""
        found = [(entry.file.path, entry.file.rows) for entry in self._single.get(data_file, ())]
        found += [(path, len(listed[data_file])) for path, listed in self._shared.items() if data_file in listed]
        return tuple(self._name(path) for path, _ in found), sum(rows for _, rows in found)

    def tidied(self, settled: frozenset[str]) -> tuple[set[str], Positions]:
        """The delete files that can go, and what one new recent file must list in their place.

        `settled` are the data files that leave the table, or get a full list.
        """
        outdated = {
            entry.file.path
            for data_file, entries in self._single.items()
            if data_file in settled or data_file not in self.data_files
            for entry in entries
        }
        needed = {
            path: {data_file: rows for data_file, rows in listed.items() if data_file not in settled}
            for path, listed in self._shared.items()
        }
        sizes = {path: sum(map(len, listed.values())) for path, listed in needed.items()}
        joined: dict[str, BitMap64] = defaultdict(BitMap64)
        for path in _to_join({path: size for path, size in sizes.items() if size}):
            outdated.add(path)
            for data_file, rows in needed[path].items():
                joined[data_file] |= rows
        return outdated | {path for path, size in sizes.items() if not size}, joined

    @cached_property
    def _single(self) -> Mapping[str, Sequence[Entry]]:
        found = defaultdict(list)
        for entry in self.entries:
            if entry.file.deletes_from and not self._name(entry.file.path).startswith(_RECENT):
                found[entry.file.deletes_from].append(entry)
        return dict(found)

    @cached_property
    def _shared(self) -> Mapping[str, Positions]:
        """The other files, each with what it lists of the live data files and no later full list has."""
        single = {entry.file.path for entries in self._single.values() for entry in entries}
        full_at = {
            data_file: entry.sequence
            for data_file, entries in self._single.items()
            for entry in entries
            if is_full_list(self._name(entry.file.path))
        }
        return {
            entry.file.path: {
                data_file: rows
                for data_file, rows in self.deletes.positions_in(self._name(entry.file.path)).items()
                if data_file in self.data_files and full_at.get(data_file, -1) < entry.sequence
            }
            for entry in self.entries
            if entry.file.path not in single
        }

    def _name(self, path: str) -> str:
        return path.removeprefix(f"{self.deletes.folder.location}/")


def _to_join(sizes: Mapping[str, int]) -> list[str]:
    """The smallest files, and each next one that they together come near, so that a row is written only a few times."""
    if len(sizes) < MOST_RECENT_FILES:
        return []
    ordered, total = sorted(sizes, key=sizes.__getitem__), 0
    for index, path in enumerate(ordered):
        if index > len(ordered) - MOST_RECENT_FILES + 1 and sizes[path] > total:
            return ordered[:index]
        total += sizes[path]
    return ordered
