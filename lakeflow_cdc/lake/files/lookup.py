"""Finds rows by their keys, and reads only the row groups that may hold them.

A file never changes, so what a process has cached of it is right whatever has been committed since. Which files the
table has, and which of their rows are deleted, is never taken from these caches.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import TypeVar

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from lakeflow_cdc.compute.arrow import conformed, without_keys
from lakeflow_cdc.lake.files.edits import NeedsSparkError
from lakeflow_cdc.lake.files.keys import SortedKeys
from lakeflow_cdc.lake.files.parquet import CORES, FOOTERS, FileIndex, Reader, RowGroup, require_no_nan
from lakeflow_cdc.lake.files.partitions import partition_rows, taken
from lakeflow_cdc.lake.files.table import StoredFile, TableFiles, files_by_partition
from lakeflow_cdc.storage.cache import Cache

INDEXES: Cache[FileIndex] = Cache(48 << 20)
KEYS: Cache[pa.Table] = Cache(96 << 20)  # by row group
MAX_CACHED_BYTES = 48 << 20  # of one row group's keys
_FEW_FILES = 4  # for each key. Searching so few costs less than searching twice.
_ENTRY_BYTES = 1000  # of Python's and Arrow's objects

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class FileMatch:
    """The rows of one file that have the wanted keys."""

    file: StoredFile
    rows: int  # of the whole file
    row_numbers: BitMap64  # of the matching rows, some of which may have been deleted


def matches(files: TableFiles, keys: pa.Table) -> list[FileMatch]:
    """Find the rows that have these keys, in each file. `keys` may have other columns too."""
    search, wanted = _Search(files), SortedKeys(_keys_of(files, keys))
    return search.matches(wanted, search.near(wanted, files.stored), files.data.threads)


def old_rows(files: TableFiles, changes: pa.Table) -> list[FileMatch]:
    """Find the live rows that the changes replace, and perhaps deleted rows too. `changes` has the landed columns.

    If the partitions do not follow the key, any of them may hold a key. But a row mostly stays in its partition, and a
    key has only one live row. So each key is first sought in its change's partition, and elsewhere only if not found.
    """
    search, keys, partitioner = _Search(files), _keys_of(files, changes), files.data.partitioner
    wanted = SortedKeys(keys)
    near = search.near(wanted, files.stored)
    stored = files_by_partition(near)
    probes = sum(len(wanted.within(files.bounds(file))) for file in near)
    if not (partitioner and files.schema.key_is_enforced and len(stored) > 1 and probes > _FEW_FILES * keys.num_rows):
        return search.matches(wanted, near, files.data.threads)
    likely = taken(keys, partition_rows(conformed(changes, files.landed), partitioner))

    def in_partition(partition: str) -> list[tuple[FileMatch, list[pa.Table]]]:
        its_keys = SortedKeys(likely[partition])
        found = search.matches(its_keys, search.near(its_keys, stored[partition]), threads=1)
        return [(match, list(search.fetch(files.key, match))) for match in found]

    first = list(chain(*in_threads(in_partition, [name for name in likely if name in stored], files.data.threads)))
    live_keys = pa.concat_tables([files.key.empty_table(), *(part for _, parts in first for part in parts)])
    others = matches(replace(files, stored=near), without_keys(keys, live_keys, keys.column_names))
    return joined_matches([*(match for match, _ in first), *others])


def joined_matches(file_matches: Iterable[FileMatch]) -> list[FileMatch]:
    """Combine the matches that are of the same file."""
    by_name: dict[str, FileMatch] = {}
    for match in file_matches:
        if match.file.name not in by_name:
            by_name[match.file.name] = replace(match, row_numbers=BitMap64())
        by_name[match.file.name].row_numbers.update(match.row_numbers)
    return list(by_name.values())


def stored_rows(files: TableFiles, keys: pa.Table, columns: Sequence[str] | None = None) -> pa.Table:
    """Fetch the live rows that the table has for these keys, in no order."""
    wanted, search = files.landed if columns is None else pa.schema(map(files.landed.field, columns)), _Search(files)
    fetched = in_threads(lambda match: list(search.fetch(wanted, match)), matches(files, keys), CORES)
    return pa.concat_tables([wanted.empty_table(), *(rows for pieces in fetched for rows in pieces)])


def stored_pieces(files: TableFiles, keys: pa.Table, columns: Sequence[str]) -> Iterator[pa.Table]:
    """Yield what `stored_rows` returns, a bounded piece at a time."""
    wanted, search = pa.schema(map(files.landed.field, columns)), _Search(files)
    return (rows for match in matches(files, keys) for rows in search.fetch(wanted, match))


def live_rows(files: TableFiles, file: StoredFile, deleted: BitMap64 | None = None) -> Iterator[pa.Table]:
    """Yield a file's live rows, a bounded piece at a time, to be written again.

    `deleted` replaces the table's list of deleted rows.
    """
    start, gone = 0, _numbers(deleted_rows(files, file) if deleted is None else deleted)
    for rows in files.data.read(file.name, files.landed, file.size, file.partition):
        stays = np.ones(rows.num_rows, bool)
        stays[_among(gone, start, rows.num_rows)] = False
        start += rows.num_rows
        yield require_no_nan(rows if stays.all() else rows.filter(stays))


def deleted_rows(files: TableFiles, file: StoredFile) -> BitMap64:
    return files.deletes.read(file) if files.deletes else BitMap64()


def row_groups(files: TableFiles, file: StoredFile) -> Sequence[RowGroup]:
    with files.open(file) as reader:
        return _Search(files).index(file, reader).groups


def forget(files: TableFiles, names: Collection[str]) -> None:
    """Free what is cached of files that leave the table. Busy small tables would fill the caches with them."""
    search = _Search(files)
    for file in files.stored:
        if file.name in names:
            search.forget(file)


def in_threads(work: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    if len(items) < 2 or threads < 2:
        return list(map(work, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


@dataclass(frozen=True)
class _Search:
    """Reads the files of one table through the caches."""

    files: TableFiles

    def near(self, keys: SortedKeys, stored: Iterable[StoredFile]) -> list[StoredFile]:
        """Return the files that may hold one of the keys, as far as that is known with no read."""
        bounded = (file for file in stored if keys.within(self.files.bounds(file)))
        return [
            file for file in bounded if not (index := INDEXES.get(self._cache_key(file))) or keys.within(index.bounds)
        ]

    def matches(self, keys: SortedKeys, stored: Sequence[StoredFile], threads: int) -> list[FileMatch]:
        return [match for match in in_threads(partial(self.match, keys), stored, threads) if match.row_numbers]

    def index(self, file: StoredFile, reader: Reader) -> FileIndex:
        if not (index := INDEXES.get(self._cache_key(file))):
            index = reader.index(self.files.key)
            INDEXES.put(self._cache_key(file), index, _ENTRY_BYTES + index.bytes)
        return index

    def match(self, keys: SortedKeys, file: StoredFile) -> FileMatch:
        row_numbers = BitMap64()
        with self.files.open(file) as reader:
            groups = self.index(file, reader).groups
            for number, group in enumerate(groups):
                if group.rows and (among := keys.within(group.bounds)):
                    start = group.start
                    for stored in self._keys(file, reader, number):
                        row_numbers.update((keys.find(stored, among) + start).tolist())
                        start += stored.num_rows
        return FileMatch(file, sum(group.rows for group in groups), row_numbers)

    def fetch(self, wanted: pa.Schema, match: FileMatch) -> Iterator[pa.Table]:
        live = _numbers(match.row_numbers - deleted_rows(self.files, match.file))
        with self.files.open(match.file) as reader:
            for number, group in enumerate(self.index(match.file, reader).groups):
                if len(_among(live, start := group.start, group.rows)):
                    is_key = wanted == self.files.key
                    for rows in self._keys(match.file, reader, number) if is_key else reader.read(wanted, number):
                        yield rows.take(_among(live, start, rows.num_rows))
                        start += rows.num_rows

    def forget(self, file: StoredFile) -> None:
        FOOTERS.pop(self.files.data.footer_key(file.name, file.size))
        if index := INDEXES.pop(self._cache_key(file)):
            for group in range(len(index.groups)):
                KEYS.pop((self._cache_key(file), group))

    def _keys(self, file: StoredFile, reader: Reader, group: int) -> Iterator[pa.Table]:
        cache_key = (self._cache_key(file), group)
        if (cached := KEYS.get(cache_key)) is not None:
            yield cached
            return
        pieces, size = list[pa.Table](), _ENTRY_BYTES
        for keys in reader.read_keys(self.files.key, group):
            yield keys
            size += keys.get_total_buffer_size()
            pieces = [*pieces, keys] if size <= MAX_CACHED_BYTES else []
        if pieces:
            KEYS.put(cache_key, pa.concat_tables(pieces), size)

    def _cache_key(self, file: StoredFile) -> Hashable:
        return self._table, file.name, file.size, file.partition

    @cached_property
    def _table(self) -> str:
        """The table's part of a cache key. It has the key's types and ids, since DDL changes how a file is read."""
        data = self.files.data
        return repr([data.folder.location, *((data.identity(column), str(column.type)) for column in self.files.key)])


def _keys_of(files: TableFiles, rows: pa.Table) -> pa.Table:
    keys = conformed(rows, files.key)
    if any(column.null_count for column in keys.columns):
        raise NeedsSparkError("A changed key holds NULL.")
    return keys


def _numbers(rows: BitMap64) -> np.ndarray:
    return np.array(rows.to_array(), np.int64)


def _among(numbers: np.ndarray, start: int, count: int) -> np.ndarray:
    """Return the sorted numbers that lie in a span of rows, counted from the span's start."""
    first, last = np.searchsorted(numbers, [start, start + count])
    return np.asarray(numbers[first:last] - start)
