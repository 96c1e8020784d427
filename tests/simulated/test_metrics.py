"""Each table's metrics, and the examples in conf/ that query them."""

import json
import pickle
import re
from contextlib import suppress
from threading import Event

import pytest

from lakeflow_cdc import LakeflowError, Pipeline
from lakeflow_cdc.apply.write import meter
from lakeflow_cdc.model.errors import JobError
from tests.support.crashes import at, failing_at, of_table
from tests.support.in_memory import spark
from tests.support.metrics import DASHBOARD, example_queries, labels_used, samples, scrape
from tests.support.pipelines import started, wait_for

WRITES = "UPDATE t SET v = 1 WHERE id <= 3; DELETE FROM t WHERE id = 4; INSERT INTO t VALUES (100, 0)"  # 8 images


@pytest.fixture
def live(rig, monkeypatch):
    monkeypatch.setattr(meter, "SAVE_SECONDS", 0.01)
    rig.usual = {"apply": {"interval": "20ms"}}
    for table in ("t", "idle"):
        rig.db.fill(table, 5)
    rig.pipeline().run(once=True)
    return rig


def of(port, table):
    found = scrape(port)
    return [found.get((name, table)) for name in ("applied_rows_total", "merge_seconds_count", "backlog_rows")]


@pytest.mark.parametrize("is_fast", [True, False])
def test_counts_reach_the_job_from_a_batch_that_shares_no_object_with_it(live, monkeypatch, is_fast):
    """Spark Connect pickles the handler into another process."""
    options = next(kind for kind in vars(spark).values() if hasattr(kind, "foreachBatch"))
    monkeypatch.setattr(
        options, "foreachBatch", lambda self, handler: self.options(handler=pickle.loads(pickle.dumps(handler)))
    )
    live.lake.is_plain, pipeline, name = is_fast, live.pipeline(), live.db.name
    with pipeline.metrics(0) as port:
        for runs in (1, 2):
            live.db.sql(WRITES if runs == 1 else "UPDATE t SET v = 2 WHERE id <> 5")
            pipeline.run(once=True)
            assert of(port, f"{name}.t") == [8 * runs, runs, 0]
        pipeline.run(once=True)
        assert of(port, f"{name}.t") == [16, 2, 0]
        assert of(port, f"{name}.idle") == [0, 0, 0]
        assert scrape(port)["merge_seconds_sum", f"{name}.t"] > 0
    assert live.differences() == []
    [counts] = live.folder.rglob("counts/*")
    assert "idle" not in counts.read_text()


def test_nothing_is_counted_unless_metrics_are_served(live):
    live.db.sql(WRITES)
    live.pipeline().run(once=True)
    assert list(live.folder.rglob("counts")) == []


def test_rows_of_a_repeated_step_count_once(live):
    live.db.sql(WRITES)
    pipeline = live.pipeline()
    with pipeline.metrics(0) as port:
        with failing_at("apply.record", JobError("It ends."), times=1), pytest.raises(LakeflowError):
            pipeline.run(once=True)
        pipeline.run(once=True)
        assert scrape(port)["applied_rows_total", f"{live.db.name}.t"] == 8


def test_backlog_shows_while_a_merge_is_under_way_and_grows_while_a_table_is_paused(live):
    pipeline, table, free = live.pipeline(), f"{live.db.name}.t", Event()
    with pipeline.metrics(0) as port, started(pipeline, "run"):
        with at("apply.write", lambda **_: free.wait(40), when=of_table("t")):
            live.db.sql(f"BEGIN; {WRITES}; COMMIT")
            wait_for(lambda: of(port, table) == [0, 0, 8], 30)
            free.set()
            wait_for(lambda: of(port, table) == [8, 1, 0], 30)
        live.pipeline().pause(table)
        for rows in (1, 2):
            live.db.sql(f"INSERT INTO t VALUES ({200 + rows}, 0)")
            wait_for(lambda rows=rows: of(port, table) == [8, 1, rows], 30)
        live.pipeline().resume(table)
        wait_for(lambda: of(port, table)[::2] == [10, 0], 30)


def test_backlog_is_absent_if_apply_has_not_seen_all_of_it(live):
    table = f"{live.db.name}.t"
    live.pipeline().pause(table)
    live.db.sql(WRITES)
    live.pipeline().run(once=True)
    live.db.sql("UPDATE t SET v = 5; UPDATE idle SET v = 5")
    pipeline = live.pipeline()
    with pipeline.metrics(0) as port:
        pipeline.run(once=True)
        assert of(port, table) == [0, 0, None]
        assert of(port, f"{live.db.name}.idle") == [10, 1, 0]


def test_every_metric_and_label_of_the_examples_is_served(live):
    file = live.folder / "pipeline.yaml"
    kafka = {"bootstrap_servers": live.broker, "retention": "1d"}
    file.write_text(json.dumps(live.settings(kafka=kafka), default=str))
    pipeline, served = Pipeline(file, live.spark), {}
    pipeline.pause(f"{live.db.name}.idle")
    # MySQL retains no log for the pipeline. tests/postgres/test_retained.py has that metric.
    queries = [pair for pair in example_queries() if "lakeflow_cdc_" in pair[0] and "retained_log" not in pair[0]]
    wanted = {name for query, _ in queries for name in re.findall(r"lakeflow_cdc_\w+", query)}

    def all_are_served():
        served.update({sample.name: set(sample.labels) for sample in samples(port)})
        return wanted <= served.keys()

    with pipeline.metrics(0) as port, started(pipeline, "run"):
        live.db.sql(WRITES)
        with suppress(AssertionError):
            wait_for(all_are_served, 30)
    assert wanted - served.keys() == set()
    for query, legend in queries:
        first = re.search(r"lakeflow_cdc_\w+", query)[0]
        assert labels_used(re.sub(r"{[^}]*}", "", query), legend) <= served[first], query
        for name, selector in re.findall(r"(lakeflow_cdc_\w+)({[^}]*})", query):
            assert labels_used(selector, "") <= served[name], query


def test_panels_of_the_dashboard_fit_its_grid_and_use_its_variables():
    cells = [
        (x, y)
        for place in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for x in range(place["x"], place["x"] + place["w"])
        for y in range(place["y"], place["y"] + place["h"])
    ]
    assert len(cells) == len(set(cells))
    assert max(x for x, _ in cells) < 24
    variables = {variable["name"] for variable in DASHBOARD["templating"]["list"]}
    assert set(re.findall(r"\$\{?([a-z]\w*)", json.dumps(DASHBOARD))) == variables
