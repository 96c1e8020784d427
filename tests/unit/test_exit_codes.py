import pytest

from lakeflow_cdc import Pipeline
from lakeflow_cdc.ops.status.tables import Status, TableStatus
from tests.support.product import invoke


def table(state, lag):
    return TableStatus(
        **dict.fromkeys(("source", "table", "target"), "t"),
        **dict.fromkeys(("chunks", "chunks_done", "copies"), 1),
        **dict.fromkeys(("location", "reason", "complete_through")),
        state=state,
        lag_seconds=lag,
    )


@pytest.mark.parametrize(
    ("tables", "code"),
    [
        ([("live", 1)], 0),
        ([("live", 301)], 1),
        ([("copying", None)], 1),
        ([], 1),
        ([("live", 1), ("stopped", 1)], 3),
        ([("live", 1), ("stopped", 301)], 3),
        ([("stopped", None)], 3),
        ([("live", 301), ("stopped", 301)], 1),
    ],
)
def test_max_lag_judges_the_tables_that_are_not_stopped(monkeypatch, tables, code):
    monkeypatch.setattr(Pipeline, "__init__", lambda *_: None)
    monkeypatch.setattr(Pipeline, "status", lambda _: Status(tuple(table(*fields) for fields in tables)))
    assert invoke("status", "pipeline.yaml", "--max-lag", "5m").returncode == code
