"""The fast path on Iceberg, with no Spark. pyiceberg reads what it writes, and reads and bytes are counted."""

import errno
import json
import os
import random
import shutil
from collections import Counter
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from pyiceberg.table import StaticTable
from pyroaring import BitMap64

from lakeflow_cdc.lake.files import upsert
from lakeflow_cdc.lake.files.edits import Edit, NeedsSparkError
from lakeflow_cdc.lake.files.table import Deletion
from lakeflow_cdc.lake.iceberg import deletes, hadoop_commit, handles, history, manifests, metadata, snapshot_writer
from lakeflow_cdc.lake.iceberg.partitioning import Spec
from lakeflow_cdc.lake.protocol import LostRaceError
from lakeflow_cdc.model.schema.table import Column, KeyPart, TableSchema
from lakeflow_cdc.storage.disk import DiskStore
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.failpoints import armed
from tests.support import aged_iceberg
from tests.support.changes import SCHEMA
from tests.support.places import PLAIN, open_place

LATER = datetime(9000, 1, 1, tzinfo=UTC)


class Died(BaseException):
    pass


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    place = open_place(None, "iceberg", tmp_path)
    place.create()
    return place


def restart():
    handles._handles.clear()
    deletes._cached_positions.clear()


@contextmanager
def as_another_process(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(handles, "_handles", type(handles._handles)(1 << 20))
        yield


def opened(place):
    return StaticTable.from_metadata(str(aged_iceberg.newest_metadata(place.table.location)))


def read(place, version=None):
    rows = opened(place).scan(selected_fields=("k", "v"), snapshot_id=version).to_arrow()
    return sorted(zip(rows["k"].to_pylist(), rows["v"].to_pylist(), strict=True))


def fill(place, file_count, each):
    direct = place.table.direct_writes()
    starts = range(0, file_count * each, each)
    direct.append(
        [direct.write([place.rows(*((k, 0, "r") for k in range(at, at + each)))])[0] for at in starts], "note"
    )


def delete(place, keys, each):
    """From the files of `fill`, by their lists of deleted rows alone."""
    table = place.table.file_table(SCHEMA)
    lists, deletions = table.files.deletes, []
    for file in table.files.stored:
        start = file.bounds["k"][0]
        if rows := BitMap64(key - start for key in keys if start <= key < start + each):
            deletions.append(Deletion(file, lists.read(file), rows))
    table.commit(Edit(delete_files=lists.write(deletions)))


def sizes(place):
    return {file: file.stat().st_size for file in Path(place.table.location).rglob("*") if file.is_file()}


def unused(place):
    """By pyiceberg's reading of every snapshot. It fails if a file of one is missing."""
    table, used = opened(place), set()
    for snapshot in table.snapshots():
        used.add(snapshot.manifest_list)
        for manifest in (item for item in snapshot.manifests(table.io) if item.manifest_path not in used):
            entries = manifest.fetch_manifest_entry(table.io)
            used |= {manifest.manifest_path, *(entry.data_file.file_path for entry in entries)}
    found = {str(file) for file in sizes(place) if file.suffix in (".avro", ".parquet")}
    assert used <= found
    return found - used


@contextmanager
def counted_reads(monkeypatch):
    """The bytes that are read of each file. A listing fails."""
    read_file, counts = Folder.read_file, Counter()

    def counting(folder, name, span=None):
        content = read_file(folder, name, span)
        counts[name.rpartition("/")[2]] += len(content)
        return content

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "read_file", counting)
        patch.setattr(DiskStore, "names", lambda _: pytest.fail("A folder was listed"))
        yield counts


def test_look_and_commit_list_nothing_and_read_no_manifest_again(place, monkeypatch):
    fill(place, 3, 10)
    aged_iceberg.age(aged_iceberg.newest_metadata(place.table.location), 100)
    place.merge_directly((1, 1, "u"))
    table = place.table
    with counted_reads(monkeypatch) as counts:
        assert (table.exists(), table.owner(), table.snapshot_count()) == (True, "copy", 102)
        assert table.stats().version == table.version()
        assert table.file_table(SCHEMA).files.stored
    assert sum(counts.values()) < aged_iceberg.newest_metadata(table.location).stat().st_size
    with counted_reads(monkeypatch) as counts, monkeypatch.context() as patch:
        for module in (hadoop_commit, metadata):
            patch.setattr(module, "parse", lambda *_: pytest.fail("The metadata was parsed"))
        place.merge_directly((1, 2, "u"))
    assert not [name for name in counts if name.endswith(".avro")]
    assert read(place)[:3] == [(0, 0), (1, 2), (2, 0)]


def test_after_another_writers_commit_only_its_manifests_are_read(place, monkeypatch):
    fill(place, 40, 2)
    with as_another_process(monkeypatch):
        place.add((100, 1, "r"))
    with counted_reads(monkeypatch) as counts:
        assert len(place.table.file_table(SCHEMA).files.stored) == 41
    assert len([name for name in counts if name.endswith(".avro")]) == 2  # its list, and its one manifest


@pytest.mark.parametrize("others", [1, hadoop_commit.KEPT_VERSIONS + 2])
@pytest.mark.parametrize("is_left_behind", [False, True])
def test_commit_on_an_old_version_fails_and_leaves_no_file(place, monkeypatch, others, is_left_behind):
    place.add((1, 0, "r"))
    base = aged_iceberg.newest_metadata(place.table.location)
    content, late = base.read_bytes(), place.table.direct_merge(SCHEMA, {})
    edit = late.edit(place.rows((1, -1, "u")))
    with as_another_process(monkeypatch):
        for value in range(others):
            place.add((2 + value, 0, "r"))
    if is_left_behind:  # as by a crash between a commit and the removal of old versions
        base.write_bytes(content)
    with pytest.raises(LostRaceError):
        late.commit(edit)
    assert not unused(place)
    place.merge_directly((1, 1, "u"))
    assert read(place) == [(1, 1), *((2 + value, 0) for value in range(others))]


def test_table_that_is_made_anew_is_not_taken_for_the_old_one(place, monkeypatch):
    place.add((1, 0, "r"))
    late = place.table.file_table(SCHEMA)
    with as_another_process(monkeypatch):
        place.table.drop()
        place.table.create(SCHEMA, "next", PLAIN)
        place.add((2, 0, "r"))
    with pytest.raises(LostRaceError):
        late.commit(Edit(removed=[late.files.stored[0].name]))
    assert place.table.owner() == "next"
    assert [file.bounds for file in place.table.file_table(SCHEMA).files.stored] == [{"k": (2, 2)}]
    shutil.rmtree(place.table.location)
    assert (place.table.exists(), place.table.stats()) == (False, None)


@pytest.mark.parametrize(
    ("point", "has_landed"),
    [("iceberg.manifests", False), ("iceberg.commit", False), ("iceberg.committed", True), ("iceberg.hinted", True)],
)
@pytest.mark.parametrize("restarts", [False, True])
def test_commit_that_dies_lands_whole_or_not_at_all(place, point, has_landed, restarts):
    def die(**_):
        raise Died

    place.add((1, 0, "r"), (2, 0, "r"))
    with armed(point, die), pytest.raises(Died):
        place.merge_directly((1, 1, "u"), (2, 0, "d"))
    if restarts:
        restart()
    assert read(place) == ([(1, 1)] if has_landed else [(1, 0), (2, 0)])
    assert place.table.version() == opened(place).current_snapshot().snapshot_id
    place.merge_directly((1, 1, "u"), (2, 0, "d"), (3, 3, "c"))
    assert read(place) == [(1, 1), (3, 3)]
    place.table.remove_orphans(datetime.now(UTC) + timedelta(minutes=1))
    assert not unused(place)
    assert place.read_without_spark().num_rows == 2  # by the hint


def test_steps_write_what_they_delete_and_files_and_manifests_stay_few(place, monkeypatch):
    monkeypatch.setattr(deletes, "MIN_ROWS_FOR_FULL_LIST", 24)
    count, each, steps, dice = 40, 2000, 60, random.Random(1)
    fill(place, count, each)
    keys = dice.sample(range(count * each), 16_000 + steps * 40)
    delete(place, keys[:16_000], each)
    before = place.written()
    for step in range(steps):
        delete(place, keys[16_000 + step * 40 :][:40], each)
        if step % 17 == 0:
            restart()
        stored = place.table.file_table(SCHEMA).files.stored
        assert sum(file.deleted for file in stored) == 16_000 + (step + 1) * 40
        assert place.table.stats().files <= 2 * count + deletes.MAX_RECENT_FILES
    # With a whole list for each hit, there would be 1,500 files of 600,000 rows.
    assert len(place.written() - before) < 2 * steps + 2 * count
    table = opened(place)
    assert sum(int(snapshot.summary["added-position-deletes"]) for snapshot in table.snapshots()[2:]) < 30_000
    assert max(len(snapshot.manifests(table.io)) for snapshot in table.snapshots()) <= 4
    assert [key for key, _ in read(place)] == sorted(set(range(count * each)) - set(keys))


def test_hot_file_does_not_have_the_manifests_of_the_others_written_again(place, monkeypatch):
    monkeypatch.setattr(snapshot_writer, "MAX_FILES", 64)
    for start in range(0, 300, 3):
        direct = place.table.direct_writes()
        direct.append([direct.write([place.rows((key, 0, "r"))])[0] for key in range(start, start + 3)], "note")
    place.merge_directly((1000, 0, "c"))
    for value in range(5):
        place.merge_directly((1000, value, "u"))
    table = opened(place)
    listed = table.current_snapshot().manifests(table.io)
    written = [item for item in listed if item.added_snapshot_id == place.table.version()]
    assert len(listed) <= 10
    assert (
        sum(item.added_files_count + item.existing_files_count for item in written) <= 2 * snapshot_writer.MIN_FILES + 1
    )
    assert read(place) == [*((key, 0) for key in range(300)), (1000, 4)]


def test_compaction_is_a_replace_and_takes_the_delete_files_with_it(place):
    fill(place, 2, 1000)
    delete(place, range(300), 1000)
    delete(place, [500, 1500], 1000)
    rows, table = read(place), place.table.file_table(SCHEMA)
    for stays, file in zip((1, 0), table.files.stored, strict=True):
        start, table = file.bounds["k"][0], place.table.file_table(SCHEMA)
        left = table.files.data.write([place.rows(*((k, v, "r") for k, v in rows if start <= k < start + 1000))])
        table.commit(Edit([left], [file.name], changes_rows=False))
        summary = place.table.snapshots()[-1].summary
        assert (summary["operation"], summary["total-delete-files"], read(place)) == ("replace", str(stays), rows)
    assert [snapshot.changes_rows for snapshot in place.table.snapshots()] == [True, True, True, False, False]


@pytest.mark.parametrize(
    ("lake_type", "keys"), [("binary", [b"\x00" * 16, b"\xff" * 16]), ("string", ["0" * 36, "f" * 35 + "é"])]
)
def test_manifest_has_the_exact_bounds_of_a_uuid(tmp_path, lake_type, keys):
    place = open_place(None, "iceberg", tmp_path)
    place.create(schema=TableSchema((Column("k", lake_type), Column("v", "int")), (KeyPart("k"),)))
    place.add(*((key, 0, "r") for key in keys))
    restart()
    assert [file.bounds for file in place.table.file_table(place.schema).files.stored] == [{"k": tuple(keys)}]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EPERM])
def test_only_a_lasting_failure_to_link_leaves_a_table_to_spark(tmp_path, monkeypatch, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    folder = Folder(str(tmp_path / "t"))
    with (
        monkeypatch.context() as patch,
        nullcontext() if code == errno.EPERM else pytest.raises(OSError, match="space"),
    ):
        patch.setattr(os, "link", fail)
        assert not folder.has_links
    assert folder.has_links == (code == errno.ENOSPC)


def test_writer_spark_takes_no_fast_path(place):
    table = type(place.table)(**{**vars(place.table), "spark_only": True})
    assert table.direct_writes() is None
    with pytest.raises(NeedsSparkError):
        table.file_table(SCHEMA)


def test_thinning_keeps_the_pinned_and_the_newest_with_their_files_and_no_others(place, monkeypatch):
    monkeypatch.setattr(history, "NEWEST_KEPT", 3)
    dice, rows, versions = random.Random(2), {}, {}
    for number in range(45):
        changes = [(key, number, "u") for key in dice.sample(range(20), 2)]
        place.merge_directly(*changes)
        rows |= {key: value for key, value, _ in changes}
        versions[place.table.version()] = sorted(rows.items())
        if number % 15 == 14:
            pinned = list(versions)[3 :: 8 if number > 30 else 4]
            place.table.remove_snapshots(lambda known: known.surplus(pinned, LATER), nullcontext())  # noqa: B023
            assert not unused(place)
    kept = [snapshot.id for snapshot in place.table.snapshots()]
    assert kept == [version for version in versions if version in (*pinned, *list(versions)[-3:])]
    assert [read(place, version) for version in kept] == [versions[version] for version in kept]
    # A time within a gap must find no version, and not the one from before the gap.
    assert [entry.snapshot_id for entry in opened(place).history()] == kept[-3:]
    assert len(list(Path(place.table.location).glob("metadata/v*.json"))) == hadoop_commit.KEPT_VERSIONS + 1


@pytest.mark.parametrize("fork", ["tag", "rollback"])
def test_expiry_leaves_the_files_that_a_tag_or_a_rollback_needs(place, fork):
    versions = []
    for value in range(4):
        place.merge_directly((1, value, "u"))
        versions.append(place.table.version())
    file = aged_iceberg.newest_metadata(place.table.location)
    document = json.loads(file.read_text())
    if fork == "tag":
        document["refs"]["old"] = {"snapshot-id": versions[0], "type": "tag"}
    else:
        document["current-snapshot-id"] = document["refs"]["main"]["snapshot-id"] = versions[0]
    file.with_name("v6.metadata.json").write_text(json.dumps(document))
    place.add((2, 0, "r"))
    after = place.table.version()
    place.merge_directly((1, 9, "u"))
    place.table.remove_snapshots(lambda known: known.expired(datetime.now(UTC) + timedelta(1)) - {after}, nullcontext())
    assert not unused(place)
    assert read(place, after) == [(1, 3 if fork == "tag" else 0), (2, 0)]
    assert (versions[0] in place.table.versions()) == (fork == "tag")


def busy(place, commits):
    versions = []
    for value in range(commits):
        place.merge_directly((1, value, "u"))
        versions.append(place.table.version())
    return versions


def remove(place, *versions):
    place.table.remove_snapshots(lambda _: set(versions), nullcontext())


def commit_as_another_engine(place, limits=None, **refs):
    """Moves those refs, or drops them. `limits` has more fields for some of them."""
    file = aged_iceberg.newest_metadata(place.table.location)
    document = json.loads(file.read_text())
    for name, version in refs.items():
        document["refs"][name] = {"snapshot-id": version, "type": "branch" if name == "main" else "tag"}
        document["refs"][name] |= (limits or {}).get(name, {})
    document["refs"] = {name: ref for name, ref in document["refs"].items() if ref["snapshot-id"]}
    document["current-snapshot-id"] = document["refs"]["main"]["snapshot-id"]
    file.with_name(f"v{int(file.name[1:].partition('.')[0]) + 1}.metadata.json").write_text(json.dumps(document))


def test_table_is_tagged_for_just_as_long_as_it_has_gaps_and_the_tag_keeps_nothing(place, monkeypatch):
    def die(**_):
        raise Died

    monkeypatch.setattr(history, "NEWEST_KEPT", 1)
    first = busy(place, 5)
    remove(place, first[0])
    assert opened(place).refs().keys() == {"main"}
    with armed("iceberg.committed", die), pytest.raises(Died):
        remove(place, first[2])
    tag = opened(place).refs()[history.GAPS_TAG]
    assert (tag.snapshot_id, tag.snapshot_ref_type, tag.max_ref_age_ms // 86_400_000) == (first[-1], "tag", 36500)
    assert place.table.purge_limits() == []
    place.table.remove_orphans(datetime.now(UTC) + timedelta(minutes=1))

    last = busy(place, 3)[-1]
    place.table.remove_snapshots(lambda known: known.surplus([first[1]], LATER), nullcontext())
    assert [snapshot.id for snapshot in place.table.snapshots()] == [first[1], last]
    assert (place.table.refs(), unused(place)) == ({"main": last, history.GAPS_TAG: last}, set())

    last = busy(place, 1)[-1]
    place.table.expire(PLAIN, timedelta(days=-1))
    assert (place.table.refs(), place.table.snapshot_count()) == ({"main": last}, 1)
    assert (read(place), unused(place)) == ([(1, 0)], set())


def test_gap_after_a_users_tag_is_tagged_and_a_needless_tag_goes(place):
    versions = busy(place, 3)
    commit_as_another_engine(place, mine=versions[0])
    place.table.expire(PLAIN, timedelta(days=-1))
    assert place.table.refs() == {"mine": versions[0], "main": versions[2], history.GAPS_TAG: versions[2]}
    assert len(place.table.purge_limits()) == 1
    commit_as_another_engine(place, mine=None)
    remove(place, versions[0])
    commit_as_another_engine(place, **{history.GAPS_TAG: versions[2]})
    remove(place)
    assert place.table.refs() == {"main": versions[2]}


def test_tag_does_not_make_expiry_read_every_snapshot(place, monkeypatch):
    versions = busy(place, 12)
    remove(place, versions[1])
    busy(place, 1)
    with counted_reads(monkeypatch) as counts:
        remove(place, versions[5])
    assert len([name for name in counts if name.startswith("snap-")]) == 4  # it, its neighbours, and the current


def test_rollback_is_remembered_when_the_snapshots_around_it_are_gone(place):
    place.add((1, 0, "r"))
    start = place.table.version()
    place.add((2, 0, "r"))
    sharing = place.table.version()
    abandoned = busy(place, 2)
    commit_as_another_engine(place, main=start)
    place.add((3, 0, "r"))
    restored = place.table.version()
    place.merge_directly((1, 9, "u"))
    for versions in (start, abandoned[1]), (sharing,):
        remove(place, *versions)
        assert not unused(place)
    assert read(place, restored) == [(1, 0), (3, 0)]


@pytest.mark.parametrize("seed", range(2))
def test_every_version_keeps_its_rows_and_files_through_rollbacks_and_removals(place, monkeypatch, seed):
    monkeypatch.setattr(upsert, "FOLDED_BYTES", 0)
    monkeypatch.setattr(deletes, "MIN_ROWS_FOR_FULL_LIST", 5)
    monkeypatch.setattr(deletes, "MAX_RECENT_FILES", 3)
    fill(place, 3, 20)
    dice, rows = random.Random(seed), dict.fromkeys(range(60), 0)
    versions = {place.table.version(): rows}
    for step in range(1, 41):
        if (choice := dice.random()) < 0.1:
            commit_as_another_engine(place, main=(version := dice.choice(list(versions))))
            rows = versions[version]
        elif choice < 0.35:
            gone = [version for version in versions if version != place.table.version() and dice.random() < 0.3]
            remove(place, *gone)
            versions = {version: held for version, held in versions.items() if version not in gone}
            assert not unused(place)
        else:
            deleted, *changed = dice.sample(range(60), 4)
            place.merge_directly((deleted, 0, "d"), *((key, step, "u") for key in changed))
            rows = {key: value for key, value in rows.items() if key != deleted} | dict.fromkeys(changed, step)
            versions[place.table.version()] = rows
    assert {version: read(place, version) for version in versions} == {
        version: sorted(held.items()) for version, held in versions.items()
    }


@pytest.mark.parametrize("change", ["made anew", "partitioned"])
def test_files_are_not_appended_to_a_table_that_was_defined_anew_meanwhile(place, change):
    direct = place.table.direct_writes()
    [written] = direct.write([place.rows((1, 0, "r"))])
    if change == "made anew":
        place.table.drop()
        place.table.create(SCHEMA, "next", PLAIN)
    else:
        file = aged_iceberg.newest_metadata(place.table.location)
        document, field = json.loads(file.read_text()), {"name": "v", "transform": "identity", "source-id": 2}
        document["partition-specs"].append({"spec-id": 1, "fields": [field | {"field-id": 1000}]})
        file.with_name("v2.metadata.json").write_text(json.dumps(document | {"default-spec-id": 1}))
    with pytest.raises(LostRaceError):
        direct.append([written], "note")
    assert place.table.snapshot_count() == 0


def test_commit_that_lands_but_is_reported_as_taken_keeps_its_files(place, monkeypatch):
    def link_twice(*paths):
        link(*paths)
        link(*paths)

    place.add((1, 0, "r"))
    link = os.link
    monkeypatch.setattr(os, "link", link_twice)
    place.merge_directly((1, 1, "u"))
    assert (read(place), unused(place)) == ([(1, 1)], set())


@pytest.mark.parametrize(
    ("chosen", "refs", "removed"),
    [({1, 3, 4}, {}, {1}), ({2, 3}, {}, set()), ({2, 3}, {"mine": 1}, {2, 3}), ({1, 2}, {history.GAPS_TAG: 2}, {1})],
)
def test_spark_that_cannot_tag_removes_only_the_oldest_snapshots(chosen, refs, removed):
    snapshots = [history.IcebergSnapshot(number, number - 1, number, {}) for number in range(1, 6)]
    assert history.SnapshotHistory(snapshots, refs | {"main": 5}, {}).oldest_among(chosen) == removed


def test_expiry_that_dies_leaves_only_orphans(place):
    def die(**_):
        raise Died

    for value in range(4):
        place.merge_directly((1, value, "u"))
    with armed("iceberg.expiring", die), pytest.raises(Died):
        place.table.remove_snapshots(lambda known: known.expired(datetime.now(UTC) + timedelta(1)), nullcontext())
    assert (read(place), place.table.snapshot_count(), bool(unused(place))) == ([(1, 3)], 1, True)
    place.table.remove_orphans(datetime.now(UTC) - timedelta(hours=1))
    assert unused(place)
    place.table.remove_orphans(datetime.now(UTC) + timedelta(minutes=1))
    assert (read(place), unused(place)) == ([(1, 3)], set())


def test_expiry_keeps_the_version_of_its_time_and_then_costs_an_idle_table_no_write(place, monkeypatch):
    place.add((1, 0, "r"))
    aged = aged_iceberg.age(aged_iceberg.newest_metadata(place.table.location), 9, timedelta(days=10))
    place.table.expire(PLAIN, timedelta(days=6.5))
    assert [snapshot.id for snapshot in place.table.snapshots()][:-1] == [version for version, _ in aged[2:]]
    before = sizes(place)
    with counted_reads(monkeypatch) as counts:
        place.table.expire(PLAIN, timedelta(days=6.5))
    assert (sizes(place), [name for name in counts if name.endswith(".avro")]) == (before, [])


def test_step_that_only_inserts_is_an_append_though_delete_files_are_due_to_be_joined(place):
    fill(place, 1, 100)
    for key in range(deletes.MAX_RECENT_FILES):
        delete(place, [key], 100)
    place.merge_directly((100, 1, "c"))
    summary = place.table.snapshots()[-1].summary
    assert (summary["operation"], summary["total-delete-files"]) == ("append", str(deletes.MAX_RECENT_FILES))
    delete(place, [99], 100)
    assert place.table.snapshots()[-1].summary["total-delete-files"] == "2"
    assert read(place) == [*((key, 0) for key in range(deletes.MAX_RECENT_FILES, 99)), (100, 1)]


def test_commit_that_pauses_until_its_name_is_free_again_is_not_taken_for_done(place, monkeypatch):
    def link_after_others(*paths):
        monkeypatch.setattr(os, "link", link)
        with as_another_process(monkeypatch):
            for key in range(2, others + 2):
                place.add((key, 0, "r"))
        link(*paths)

    place.add((1, 0, "r"))
    link, others = os.link, hadoop_commit.KEPT_VERSIONS + 2
    monkeypatch.setattr(os, "link", link_after_others)
    with pytest.raises(TimeoutError):
        place.merge_directly((1, 1, "u"))
    place.merge_directly((1, 1, "u"))
    assert read(place) == [(1, 1), *((key, 0) for key in range(2, others + 2))]


@pytest.mark.parametrize(("limit", "kept"), [({"min-snapshots-to-keep": 2}, 2), ({"max-snapshot-age-ms": 10**9}, 3)])
def test_expiry_leaves_the_snapshots_that_a_branch_retains(place, limit, kept):
    versions = busy(place, 5)
    commit_as_another_engine(place, {"audit": {"type": "branch", **limit}}, audit=versions[2])
    place.table.expire(PLAIN, timedelta(days=-1))
    assert [snapshot.id for snapshot in place.table.snapshots()] == [*versions[3 - kept : 3], versions[4]]
    assert (read(place, versions[1]), unused(place)) == ([(1, 1)], set())


def test_expiry_drops_a_tag_that_has_reached_its_age(place):
    place.add((1, 0, "r"))
    aged = aged_iceberg.age(aged_iceberg.newest_metadata(place.table.location), 2, timedelta(days=9))
    limits = {name: {"max-ref-age-ms": 4 * 86_400_000} for name in ("older", "newer")}
    commit_as_another_engine(place, limits, older=aged[0][0], newer=aged[1][0])
    place.table.expire(PLAIN, timedelta(days=30))
    assert (place.table.refs().keys(), place.table.snapshot_count()) == ({"main", "newer"}, 3)


def test_thinning_leaves_what_was_among_the_newest_when_the_pins_and_cuts_were_read(monkeypatch):
    monkeypatch.setattr(history, "NEWEST_KEPT", 2)
    snapshots = [history.IcebergSnapshot(second, second - 1, second * 1000, {}) for second in range(1, 10)]
    assert history.SnapshotHistory(snapshots, {"main": 9}, {}).surplus([2], datetime.fromtimestamp(5, UTC)) == {1, 3}


def test_delete_files_that_have_left_the_table_are_not_kept_in_memory(place):
    fill(place, 1, 100)
    for key in range(3 * deletes.MAX_RECENT_FILES):
        delete(place, [key], 100)
    [file] = place.table.file_table(SCHEMA).files.stored
    cached = {f"data/{path.name}" for path in place.written() if deletes._cached_positions.get(str(path))}
    assert cached == set(file.delete_files)


def test_equality_deletes_end_the_fast_merge_and_an_append_keeps_all_sequence_numbers(place):
    place.add((1, 0, "r"))
    folder, operations = place.table.folder, place.table.operations
    base = operations.current()
    record = {"file_path": f"{folder.location}/data/keys.parquet", "file_format": "PARQUET"}
    record |= {"content": manifests.EQUALITY_DELETES, "record_count": 1, "file_size_in_bytes": 1, "equality_ids": [1]}
    writer = snapshot_writer.SnapshotWriter(folder / "metadata", base)
    written = writer.write_manifests(
        handles.manifests_of(operations.key, base, Folder), [manifests.ContentFile.of(record, Spec(0, ()), ())], ()
    )
    operations.add_snapshot(base, writer.write_list(written, {"operation": "overwrite"}))
    with pytest.raises(NeedsSparkError, match="equality deletes"):
        place.table.file_table(SCHEMA)
    place.add((2, 0, "r"))
    table = opened(place)
    listed = table.current_snapshot().manifests(table.io)
    entries = [entry for manifest in listed for entry in manifest.fetch_manifest_entry(table.io)]
    # The first file is in a new manifest now. With that manifest's sequence number, its deleted row would come back.
    assert [(manifest.sequence_number, manifest.min_sequence_number) for manifest in listed] == [(3, 1), (2, 2)]
    assert sorted((entry.sequence_number, entry.data_file.content) for entry in entries) == [(1, 0), (2, 2), (3, 0)]


@pytest.mark.parametrize("scheme", ["file:", "file://"])
def test_deletes_spell_a_path_as_the_writer_of_the_file_did(place, scheme):
    """Flink gives a table a location with `file://`, and Hadoop gives that table's files paths with `file:`."""

    def relocate(prefix):
        newest = aged_iceberg.newest_metadata(place.table.location)
        newest.write_text(json.dumps(json.loads(newest.read_text()) | {"location": prefix + place.table.location}))
        restart()

    relocate(scheme)
    fill(place, 1, 50_000)
    relocate("file://")

    place.merge_directly((1, 1, "u"), (2, 0, "d"))
    place.merge_directly((1, 2, "u"), (3, 0, "d"))

    assert read(place)[:3] == [(0, 0), (1, 2), (4, 0)]
    files = opened(place).inspect.files().to_pylist()
    assert {file["file_path"].partition("/data/")[0] for file in files} == {scheme + place.table.location}
    assert any(file["content"] == manifests.POSITION_DELETES for file in files)
