"""`run --sample` leaves the server as it is."""

from lakeflow_cdc.runtime.run_once import run_once
from tests.support.crashes import at


def test_sample_uses_no_slot_and_no_publication(rig, db):
    db.keys["publication"] = "not_made_yet"
    db.fill("t", 30)
    db.fill("keyless", 30, "v int", "n")
    db.fill("no_identity", 3, "v int", "n")
    db.sql("ALTER TABLE keyless REPLICA IDENTITY FULL")
    made = "SELECT slot_name FROM pg_replication_slots UNION ALL SELECT pubname FROM pg_publication"
    before, seen = db.sql(made), []
    with at("postgres.select", lambda **_: seen.append(db.sql(made))):
        run_once(rig.jobs(db.source.sampled(12)))
    assert [*seen, db.sql(made)] == [before] * 3
    assert [(rig.status(table).state, len(rig.landed(table))) for table in ("t", "keyless")] == [("live", 12)] * 2
    assert "REPLICA IDENTITY FULL" in rig.status("no_identity").reason
