"""`adopt`, from a table that another tool has loaded until it is live."""

import pytest

from lakeflow_cdc import ConfigError
from lakeflow_cdc.cli.adoption import adoption
from lakeflow_cdc.lake.adoption.mark import adoption_mark
from lakeflow_cdc.lake.protocol import FOREIGN
from tests.support.crashes import crash_at
from tests.support.foreign import load_as_another_tool
from tests.support.scenarios import SharedPipeline, by_target, maintain
from tests.support.sinks import SINKS

USUAL = (
    "id INT PRIMARY KEY, big BIGINT, price DECIMAL(9,2), name VARCHAR(5), day DATE, at DATETIME(6), seen TIMESTAMP NULL"
)
VALUES = "n, n << 33, n / 4, n, '2024-01-01', '2024-03-10 02:30:00.5' + INTERVAL n SECOND, FROM_UNIXTIME(n)"
pytestmark = pytest.mark.slow
shared = SharedPipeline(sinks=SINKS)


def differences(rig, table):
    return rig.db.differences(table, rig.target(table).read().toArrow())


@shared.scenario
def test_a_usual_table_goes_live_with_only_its_differences_written(rig):
    db = rig.db
    db.fill("t", 40, USUAL, VALUES)
    load_as_another_tool(rig, "t")
    loaded, name = rig.target("t").version(), f"{db.name}.t"
    db.sql(
        "ALTER TABLE t MODIFY name VARCHAR(50); UPDATE t SET name = 'longer than it was' WHERE id = 3; "
        "UPDATE t SET at = at + INTERVAL 1 MICROSECOND WHERE id = 17; "
        "DELETE FROM t WHERE id = 25; INSERT INTO t (id) VALUES (41)"
    )
    status = yield
    assert "`adopt`" in by_target(status, "reason")["t"]

    dry = rig.pipeline().adopt(name, allow="deletion-vectors", dry_run=True)
    assert "can be adopted." in adoption(dry, json_wanted=False)
    assert "`maintain.retain`" in dry.tables[0].warnings[-1]
    assert (rig.target("t").version(), rig.target("t").owner()) == (loaded, FOREIGN)
    with crash_at("adopt.readied"):
        rig.pipeline().adopt(name, allow="deletion-vectors")
    assert rig.pipeline().adopt(name).ok
    status = yield

    assert (by_target(status, "state"), by_target(status, "merge_path")) == ({"t": "live"}, {"t": "fast"})
    assert differences(rig, "t") == []
    assert [key for key, position in rig.rows("t", "id", "_cdc_position") if position] == [17, 3, 41]
    assert rig.landed("t", loaded).num_rows == 40
    assert rig.pipeline().adopt(name).tables[0].outcome == "owned"

    db.sql("UPDATE t SET at = '1000-01-01' WHERE id = 5; DELETE FROM t WHERE id = 6; ALTER TABLE t ADD due DATETIME")
    db.sql("UPDATE t SET due = '2024-03-10 02:30' WHERE id = 7")
    status = yield
    yield maintain
    assert by_target(status, "copies") == {"t": 1}
    assert differences(rig, "t") == []
    assert rig.pipeline().verify(name).ok


@shared.scenario
def test_what_cannot_be_adopted_is_left_untouched(rig):
    db, tables = rig.db, ("flagged", "kept", "taken")
    for table in ("missing", *tables):
        db.fill(table, 2, "id INT PRIMARY KEY, v INT, flag INT", "n, 0, 0")
    for table in tables:
        load_as_another_tool(rig, table)
    db.sql("ALTER TABLE flagged MODIFY flag TEXT, DROP v")
    rig.rules = [{"match": "*.kept", "mode": "history"}]
    rig.target("taken").set_owner(adoption_mark("neighbour"))
    before = [(rig.target(table).version(), rig.target(table).properties()) for table in tables]

    result = rig.pipeline().adopt(f"{db.name}.*", allow="deletion-vectors")

    reasons = {table.table.partition(".")[2]: " ".join(table.reasons) for table in result.tables}
    assert not result.ok
    assert "flag is int for string" in reasons["flagged"]
    assert "allow `drop-columns`" in reasons["flagged"]
    assert "only a mirror" in reasons["kept"]
    assert "the pipeline neighbour" in reasons["taken"]
    assert "No table is there" in reasons["missing"]
    assert [(rig.target(table).version(), rig.target(table).properties()) for table in tables] == before
    with pytest.raises(ConfigError, match="no `everything` to allow"):
        rig.pipeline().adopt(f"{db.name}.*", allow="everything")

    assert rig.pipeline().adopt(f"{db.name}.flagged", allow=["rewrite", "drop-columns"]).ok
    yield
    assert rig.differences("flagged") == []
