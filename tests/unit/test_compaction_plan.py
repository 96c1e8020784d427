"""The planner, alone and at work on a model of a table in which one key stands for many rows."""

from dataclasses import replace

import numpy as np
import pytest

from lakeflow_cdc.lake.compaction.plan import (
    STEADY,
    TARGET_BYTES,
    THOROUGH,
    parts_of,
    plan,
    within,
)
from lakeflow_cdc.lake.files.table import StoredFile

MB = 1 << 20


def file(name, least, greatest, size=TARGET_BYTES, rows=200_000, deleted=0):
    return StoredFile(str(name), size, {"id": (least, greatest)}, rows, deleted)


def in_order(count, **others):
    return [file(f"base{index}", 100 * index, 100 * index + 99, **others) for index in range(count)]


def all_over(count, size, rows=200_000):
    return [file(f"wide{size}-{index}", index, 9999 - index, size, rows) for index in range(count)]


def planned(files, policy=STEADY, order=("id",)):
    return [(piece.reason, len(piece.files)) for piece in plan({"": files}, order, policy)]


@pytest.mark.parametrize(
    ("files", "pieces"),
    [
        ([], []),
        (in_order(100), []),
        (in_order(100, size=MB), []),  # a copy of narrow rows
        (in_order(100, deleted=4000), []),
        (in_order(100) + all_over(7, 20_000, 200), []),
        (in_order(100) + all_over(8, 20_000, 200) + all_over(7, MB, 9000), [("fold", 8)]),
        (in_order(100) + all_over(2, TARGET_BYTES), []),
        (in_order(100) + all_over(3, TARGET_BYTES), [("sort", 3)]),
        (all_over(8, TARGET_BYTES), [("sort", 4), ("sort", 4)]),
        (in_order(2, deleted=16_000), [("purge", 1), ("purge", 1)]),
        (in_order(4, size=8 * MB, deleted=16_000), [("purge", 2), ("purge", 2)]),
        (in_order(3, size=8 * MB, deleted=16_000)[::2] + in_order(2)[1:], [("purge", 1), ("purge", 1)]),
        (in_order(1, size=600 * MB, rows=10**7), [("sort", 1)]),
        (in_order(1, size=5000, rows=100, deleted=50), []),
        ([file("a", 0, 50), file("b", 50, 99)], []),  # the first part of a longer key
        ([file(index, "done", "done") for index in range(9)], []),
        ([StoredFile(str(index), TARGET_BYTES, {}) for index in range(9)], []),
        (in_order(600, size=1000, rows=1), [("fold", 256), ("fold", 256), ("fold", 88)]),
    ],
)
def test_plan(files, pieces):
    assert planned(files) == pieces


def test_the_command_leaves_less_than_a_step_does():
    assert planned(all_over(1, 900, 5) + all_over(1, MB, 9000), THOROUGH) == [("fold", 2)]
    assert planned(in_order(1, size=5000, rows=100, deleted=50), THOROUGH) == [("purge", 1)]


def test_no_piece_spans_two_partitions():
    pieces = plan({"a": all_over(1, TARGET_BYTES), "b": all_over(3, TARGET_BYTES)}, ["id"], STEADY)
    assert [(piece.partition, len(piece.files)) for piece in pieces] == [("b", 3)]


def test_files_of_one_tenant_are_told_apart_by_the_next_column():
    def of_tenant(files):
        return [replace(file, bounds={"tenant": (7, 7), **file.bounds}) for file in files]

    straddling = StoredFile("edge", TARGET_BYTES, {"tenant": (7, 8), "id": (0, 9999)}, 200_000)
    assert planned([*of_tenant(in_order(20)), straddling], order=("tenant", "id")) == []
    assert planned(of_tenant(all_over(4, TARGET_BYTES)), order=("tenant", "id")) == [("sort", 4)]


class Model:
    """Each key stands for `scale` rows. A deleted row takes 2 bytes in its file's list, which each hit writes anew."""

    def __init__(self, rows, row_bytes, scale, seed):
        self.random, self.scale, self.row_bytes = np.random.default_rng(seed), scale, row_bytes
        self.holder, self.files, self.made, self.written = np.zeros(rows // scale, int), {}, 0, 0
        for keys in np.array_split(np.arange(len(self.holder)), rows // 200_000):
            self.add(keys)
        self.written = self.largest_step = 0

    def add(self, keys):
        self.made += 1
        self.holder[keys], rows = self.made, len(keys) * self.scale
        self.files[self.made] = file(self.made, int(keys.min()), int(keys.max()), rows * self.row_bytes + 2000, rows)
        self.written += self.files[self.made].size

    def change(self, rows):
        keys = self.random.choice(len(self.holder), rows // self.scale, replace=False)
        for number, count in zip(*np.unique(self.holder[keys], return_counts=True), strict=True):
            hit = self.files.pop(number)
            if (deleted := hit.deleted + int(count) * self.scale) < hit.rows:
                self.files[number] = replace(hit, deleted=deleted)
                self.written += 2 * deleted
        self.add(keys)

    def step(self):
        pieces = within(plan({"": list(self.files.values())}, ["id"], STEADY), 128 * MB)
        self.largest_step = max(self.largest_step, sum(piece.size for piece in pieces))
        for piece in pieces:
            keys = np.flatnonzero(np.isin(self.holder, [int(name) for name in piece.names]))
            for name in piece.names:
                del self.files[int(name)]
            for part in np.array_split(keys, parts_of(piece.files)):
                self.add(part)
        return bool(pieces)

    @property
    def depth(self):
        """The most files in which one key must be looked for."""
        ranges = [file.bounds["id"] for file in self.files.values()]
        return max(sum(least <= key <= greatest for least, greatest in ranges) for key, _ in ranges)

    @property
    def deleted_share(self):
        return sum(file.deleted for file in self.files.values()) / sum(file.rows for file in self.files.values())


@pytest.mark.parametrize("row_bytes", [33, 64])
def test_large_batches_write_under_20_times_what_they_change(row_bytes):
    table = Model(10**7, row_bytes, scale=50, seed=row_bytes)
    for batch in range(1, 401):
        table.change(20_000)
        table.step()
        assert table.depth <= 20
        assert table.deleted_share < 0.09
        if batch % 100 == 0:
            assert table.written <= 20 * batch * 20_000 * row_bytes
    assert len(table.files) <= 80
    assert table.largest_step <= 256 * MB


def test_small_batches_into_a_worn_table_write_under_a_megabyte_each():
    table = Model(10**7, 64, scale=10, seed=1)
    for _ in range(10):
        table.change(20_000)
        table.step()
    table.written = 0
    for batch in range(1, 301):
        table.change(200)
        table.step()
        assert table.written <= batch * MB
        assert table.depth <= 25


@pytest.mark.parametrize("files", [1, 2, 20, 200])
def test_order_returns_after_another_writer_has_mixed_all_rows(files):
    table = Model(10**7 if files < 200 else 10**8, 64, scale=1000 if files < 200 else 4000, seed=files)
    size = sum(file.size for file in table.files.values())
    table.files.clear()
    for keys in np.array_split(table.random.permutation(len(table.holder)), files):
        table.add(keys)
    table.written = 0
    while table.step():
        assert table.written < 30 * size
    assert table.depth <= 6
