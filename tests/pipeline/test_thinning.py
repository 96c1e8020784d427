"""apply thins the snapshots of Iceberg tables, and `--as-of` still reads one transaction."""

from datetime import UTC, datetime

import pytest

from lakeflow_cdc.lake.iceberg import history


@pytest.mark.slow
@pytest.mark.parametrize("rig", ["iceberg"], indirect=True)
def test_busy_tables_are_thinned_and_still_meet_at_their_oldest_cut(rig, monkeypatch):
    db = rig.db
    for table in ("debit", "credit"):
        db.fill(table, 3, "id INT PRIMARY KEY, v INT", "n, 0")
    rig.pipeline().run(once=True)
    times = [datetime.now(UTC)]
    with rig.running(maintain={"every": "1d"}) as until:
        for value in range(1, 6):
            db.sql(f"BEGIN; UPDATE debit SET v = -{value}; UPDATE credit SET v = {value}; COMMIT")
            position = db.position()
            until(lambda: rig.has_reached(position, "debit", "credit"))  # noqa: B023
            times.append(datetime.now(UTC))
    before = rig.target("debit").snapshot_count()

    monkeypatch.setattr(history, "MAX_SNAPSHOTS", 3)
    monkeypatch.setattr(history, "NEWEST_KEPT", 1)
    rig.pipeline().run(once=True)

    assert rig.target("debit").snapshot_count() < before
    assert rig.differences() == []
    query = f"SELECT MAX(d.v) AS d, MAX(c.v) AS c FROM {db.name}.debit d JOIN {db.name}.credit c USING (id)"
    for value in (0, 3):
        [row] = rig.pipeline().sql(query, as_of=times[value]).to_pylist()
        assert 0 <= -row["d"] == row["c"] <= value
