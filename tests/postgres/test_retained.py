"""The WAL that a slot retains, in `status` and the metrics, and the end of the slot at `teardown`."""

import json
import re
import socket

import pytest

from lakeflow_cdc import LakeflowError
from lakeflow_cdc.cli import render
from lakeflow_cdc.sources import retained
from lakeflow_cdc.sources.postgres.position import slot
from tests.support.crashes import crash_at
from tests.support.metrics import example_queries, labels_used, samples
from tests.support.postgres.slots import copies, of_slot, publications, read_by_another, slots

METRIC = "lakeflow_cdc_retained_log_bytes"
NO_SECRET = {"password": "${LAKEFLOW_TEST_UNSET}"}


@pytest.fixture
def live(rig):
    rig.db.fill("t", 5)
    rig.pipeline().run(once=True)
    return rig


def on_the_source(result):
    return [item.name for item in result.items if item.kind == "on the source"]


def test_status_and_a_metric_show_the_wal_while_no_capture_runs(live, db):
    db.sql("SELECT pg_logical_emit_message(true, 'test', repeat('x', 3000000))", user="postgres")
    least, pipeline = of_slot(db, "pg_current_wal_lsn() - restart_lsn"), live.pipeline()
    with pipeline.metrics(0) as port:
        status, [sample] = pipeline.status(), [sample for sample in samples(port) if sample.name == METRIC]
    [source] = json.loads(render.status(status, True))["sources"]
    assert (
        3_000_000
        < least
        <= source["retained_bytes"]
        <= sample.value
        <= of_slot(db, "pg_current_wal_lsn() - restart_lsn")
    )
    assert (source["source"], source["warning"]) == ("main", None)
    assert re.search(r"source +log retained +measured\n.*\nmain +3\.\d MB", render.status(status, False))
    examples = [example for example in example_queries() if METRIC in example[0]]
    assert len(examples) == 2
    assert all(labels_used(*example) <= sample.labels.keys() for example in examples)


def test_status_gives_the_last_figure_without_the_secret_or_an_answer(live, db, monkeypatch):
    db.keys = NO_SECRET
    [source] = live.pipeline().status().sources
    assert source.retained_bytes > 0
    assert "LAKEFLOW_TEST_UNSET" in source.warning
    monkeypatch.setattr(retained, "ANSWER_SECONDS", 0.05)
    db.keys = {}
    with db.connect(user="postgres") as admin, admin.transaction():
        admin.execute("LOCK TABLE pg_replication_slots")
        [unanswered] = live.pipeline().status().sources
    assert (unanswered.retained_bytes, unanswered.measured_at) == (source.retained_bytes, source.measured_at)
    assert "did not answer" in unanswered.warning


def test_silent_host_does_not_hide_the_primarys_figure(rig, db):
    db.source.beginning()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        db.keys["host"] = [f"127.0.0.1:{silent.getsockname()[1]}", f"127.0.0.1:{db.server.port}"]
        [source] = rig.pipeline().status().sources
    assert (source.retained_bytes > 0, source.warning) == (True, None)


def test_slot_that_has_left_the_file_is_named(live, db):
    warning = f"had the `slot` {db.slot} on 127.0.0.1:{db.server.port}, which the pipeline file no longer names"
    renamed = live.pipeline(sources={"other": db.settings})
    assert warning in render.status(renamed.status(), False)
    db.keys["slot"] = f"{db.name}_next"
    assert warning in render.status(live.pipeline().status(), False)
    assert warning in " ".join(renamed.teardown(yes=True).left)
    assert slots(db) == [db.slot]


def test_teardown_lists_then_drops_and_finishes_after_a_crash(live, db):
    assert on_the_source(live.pipeline().teardown()) == [f"slot {db.slot}", f"publication {db.slot}"]
    assert slots(db) == publications(db) == [db.slot]
    with crash_at("teardown.deleted"):
        live.pipeline().teardown(yes=True)
    assert on_the_source(live.pipeline().teardown(yes=True)) == [f"publication {db.slot}"]
    assert slots(db) == publications(db) == []
    assert db.differences("t", live.landed("t")) == []


@pytest.mark.parametrize("is_named", [True, False])
def test_teardown_never_drops_the_users_publication(rig, db, is_named):
    db.sql(f"CREATE PUBLICATION {db.slot}")
    db.keys["publication"] = db.slot
    db.source.beginning()
    db.keys = db.keys if is_named else {}
    assert on_the_source(rig.pipeline().teardown(yes=True)) == [f"slot {db.slot}"]
    assert (slots(db), publications(db)) == ([], [db.slot])


def test_slot_in_use_refuses_teardown_and_leaves_the_pipeline_whole(live, db, monkeypatch):
    monkeypatch.setattr(slot, "RELEASE_SECONDS", 0)
    with read_by_another(db), pytest.raises(LakeflowError, match=f"The slot {db.slot} is in use"):
        live.pipeline().teardown(tables=True, yes=True)
    db.sql("UPDATE t SET v = 1")
    live.pipeline().run(once=True)
    assert copies(live) == {"t": 1}


def test_teardown_fails_while_the_source_is_out_of_reach_and_finishes_later(live, db):
    db.keys = NO_SECRET
    assert "cannot be reached" in live.pipeline().teardown().left[0]
    with pytest.raises(LakeflowError, match=r"(?s)main cannot be reached.*All else was deleted"):
        live.pipeline().teardown(yes=True)
    db.keys = {}
    live.pipeline().teardown(yes=True)
    assert slots(db) == publications(db) == []
