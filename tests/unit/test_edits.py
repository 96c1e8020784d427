"""Edits to a target are told from apply's own commits by their number."""

from dataclasses import replace

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from lakeflow_cdc.apply.maintenance.outside_edits import OutsideEdits
from lakeflow_cdc.apply.steps import Merge, MessageRefs, Step, Swap
from lakeflow_cdc.control.checked_versions import CheckedVersions
from lakeflow_cdc.lake.delta.path import DeltaFolderLake
from lakeflow_cdc.lake.iceberg.history import count_row_commits
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.state.progress import Applied
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.storage.folder import Folder
from tests.support.changes import NAME, ROUTE, TIME, at, copy_of

COPY, MERGE = copy_of((None, 10, 10)), Merge(MessageRefs((), 0), {})
LIVE = RouteState(TableRule(), COPY, Applied("copy", at(20), 0, TIME, changed=at(20)))
MOVED = replace(LIVE, applied=replace(LIVE.applied, position=at(30), changed=at(30)))


@pytest.mark.parametrize(
    ("commits", "work", "route_state", "has_counted", "is_edited"),
    [
        (0, [], LIVE, False, False),
        (1, [], LIVE, False, True),
        (2, [MERGE, MERGE], MOVED, True, False),
        (3, [MERGE, MERGE], MOVED, True, True),
        (3, [Swap()], MOVED, True, False),
        (3, [], MOVED, False, False),  # after a crash
        (1, [], replace(LIVE, applied=replace(LIVE.applied, merging_to=at(30))), False, False),
        (1, [], replace(LIVE, repairs=1), True, False),
        (1, [], replace(LIVE, erased_at=TIME), True, False),
    ],
)
def test_only_commits_that_the_pipeline_cannot_have_made_are_edits(
    tmp_path, commits, work, route_state, has_counted, is_edited
):
    lake = DeltaFolderLake(Folder(str(tmp_path / "lake")), None)
    edits, place = (
        OutsideEdits(lake, CheckedVersions(Folder(str(tmp_path / "seen"))), (), has_counted),
        lake.table(NAME).display_name,
    )
    for _ in range(2):
        write_deltalake(place, pa.table({"k": [1]}), mode="append")
    assert edits.check({ROUTE: LIVE}) == []
    for step_work in work:
        edits.count([Step(COPY, LIVE.applied, MOVED.applied, step_work)])
    for _ in range(commits):
        write_deltalake(place, pa.table({"k": [1]}), mode="append")
    DeltaTable(place).optimize.compact()
    assert [step.after.halt.kind for step in edits.check({ROUTE: route_state})] == ["recopy"] * is_edited


def test_iceberg_rollback_counts_and_an_expired_version_tells_nothing():
    snapshots = {2: (1, True), 3: (2, False), 4: (3, True), 5: (None, True)}
    spans = [(2, 3), (2, 4), (4, 2), (1, 4), (4, 5)]
    assert [count_row_commits(snapshots, *span) for span in spans] == [0, 1, 1, 0, 0]


def test_an_overwrite_through_a_catalog_changes_rows(tmp_path):
    table = DeltaFolderLake(Folder(str(tmp_path)), None).table(NAME)
    write_deltalake(table.display_name, pa.table({"k": [1]}))
    table.log.commit(table.log.snapshot(), [], "CREATE OR REPLACE TABLE AS SELECT")
    assert table.has_more_row_commits(0, 1, 0)
