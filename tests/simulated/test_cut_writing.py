"""What apply writes to `_cdc_commits` beside idle tables, and when it cannot."""

from datetime import UTC, datetime, timedelta

from lakeflow_cdc.apply.cuts import cutter, writer
from lakeflow_cdc.lake.metadata.cut_lookup import UNLISTED_TARGETS
from lakeflow_cdc.lake.metadata.tables import epoch_micros
from lakeflow_cdc.telemetry.failpoints import armed
from tests.support.crashes import failing_at, of_table

QUICK = {"apply": {"interval": "50ms"}}


def listed(rig):
    """By cut, in order, the tables that it lists."""
    found = {}
    for row in sorted(rig.cuts(), key=lambda row: row["cut"]):
        found.setdefault(row["cut"], set()).add(row["target"].rpartition(".")[2])
    return list(found.values())


def change(rig, until):
    rig.db.sql("UPDATE t SET v = v + 1")
    assert rig.catches_up(until, "t")


def fill(rig, *tables):
    for table in tables:
        rig.db.fill(table, 1)


def test_idle_tables_are_left_out_of_short_cuts(rig, monkeypatch):
    monkeypatch.setattr(writer, "MIN_PAUSE_SECONDS", 0)
    fill(rig, "t", "a", "b")
    rig.pipeline().run(once=True)
    with rig.running(**QUICK) as until:
        until(lambda: len(listed(rig)) == 2)
        change(rig, until)
        until(lambda: len(listed(rig)) == 3)
        assert listed(rig) == [{"t", "a", "b"}, {"t", "a", "b"}, {"t", UNLISTED_TARGETS}]


def test_rows_that_cannot_be_written_are_bounded_and_the_newest_cut_lands_later(rig, monkeypatch, caplog):
    monkeypatch.setattr(cutter, "MAX_ROWS_WAITING", -3)  # so that two cuts wait at most
    monkeypatch.setattr(writer, "PAUSE_AFTER_FAILURE_SECONDS", 0)
    fill(rig, "t")
    tried, is_denied = [], True

    def deny(rows):
        tried.append(len(rows))
        if is_denied:
            raise PermissionError("No right to make the database _cdc")

    with armed("apply.cuts", deny), rig.running(**QUICK) as until:
        for _ in range(6):
            change(rig, until)
        assert not rig.cuts()
        is_denied = False
        rig.db.sql("CREATE TABLE later (id INT PRIMARY KEY)")  # which brings a batch
        until(lambda: rig.target("t").version() in {row["version"] for row in rig.cuts() if row["target"][-2:] == ".t"})
    assert max(tried) <= 4
    assert "the cuts that waited for it are left out" in caplog.text


def test_table_whose_version_cannot_be_read_costs_no_other_its_cut(rig, caplog):
    fill(rig, "t", "bad")
    with failing_at("apply.version", RuntimeError("unknown"), of_table("bad")):
        rig.pipeline().run(once=True)
    assert listed(rig) == [{"t"}]
    assert f"{rig.db.name}.bad is left out of the cuts" in caplog.text


def test_cuts_rise_although_the_clock_has_gone_back(rig, monkeypatch):
    fill(rig, "t")
    with monkeypatch.context() as patch:
        patch.setattr(cutter, "epoch_micros", lambda _: epoch_micros(datetime.now(UTC) + timedelta(hours=1)))
        rig.pipeline().run(once=True)
    rig.db.sql("UPDATE t SET v = 1")
    rig.pipeline().run(once=True)
    assert max(rig.cuts(), key=lambda row: row["cut"])["version"] == rig.target("t").version()
