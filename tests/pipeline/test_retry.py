"""A mended `derive` takes effect from the lake alone, and lands the rejected rows."""

import pytest

from lakeflow_cdc.model.errors import ConfigError
from tests.support.crashes import crash_at
from tests.support.rejects import in_files_of_rejects, rejected, rule, table, tables_of_rejects
from tests.support.scenarios import SharedPipeline, apply, capture, snapshot

pytestmark = pytest.mark.slow
shared = SharedPipeline(sinks=["delta", "iceberg"], hash_key="a key that is long enough")
# It passes on 'two', still fails on 'three', and newly fails on '0'.
MENDED = {"n": "60 DIV CAST(REPLACE(s, 'two', '2') AS INT)"}


def current(rig, mode):
    rows = rig.landed("t").to_pylist()
    if mode == "append":
        rows = {row["id"]: row for row in sorted(rows, key=lambda row: row["_cdc_position"])}.values()
    kept = (row for row in rows if not (row.get("_cdc_valid_to") or row["_cdc_op"] == "d"))
    return sorted((row["id"], row["n"]) for row in kept)


@pytest.mark.parametrize(("mode", "key"), [("mirror", "PRIMARY KEY"), ("mirror", ""), ("history", "PRIMARY KEY")])
@shared.scenario
def test_mended_rule_moves_rows_both_ways_once_despite_a_crash(rig, mode, key):
    table(rig, (1, "1"), (2, "two"), (3, "three"), (4, "0"), columns=f"id INT {key}, s VARCHAR(20)")
    rig.rules = [rule(mode=mode)]
    yield
    first = rig.copy("t").id
    rig.rules = [rule(mode=mode, derive=MENDED)]
    yield snapshot
    if mode == "mirror" and not key:
        with crash_at("rejects.retried", when=rig.owns):
            yield apply
    assert not (yield).stopped
    assert (current(rig, mode), rejected(rig)) == ([(1, 60), (2, 30)], [(3, "three"), (4, "0")])
    assert rig.copy("t").id == first


@shared.scenario
def test_step_that_an_edit_cuts_short_keeps_track_of_its_rejected_rows(rig):
    table(rig, (1, "1"), (2, "two"), (3, "two"), (4, "4"))
    rig.rules = [rule()]
    yield
    rig.db.sql("DELETE FROM t WHERE id = 3; UPDATE t SET s = 'two' WHERE id = 4")
    rig.db.sql("INSERT INTO t VALUES (5, 'two')")
    yield capture
    with crash_at("rejects.recorded", when=rig.owns):
        yield apply
    rig.rules = [rule(derive=MENDED)]
    assert not (yield).stopped
    assert (current(rig, "mirror"), tables_of_rejects(rig)) == ([(1, 60), (2, 30), (4, 30), (5, 30)], [])


@shared.scenario
def test_rule_that_hides_more_reaches_the_rejected_rows(rig):
    columns = "id INT PRIMARY KEY, s VARCHAR(20), email VARCHAR(20), phone VARCHAR(20)"
    table(rig, (1, "1", "a@example.com", "555"), (2, "two", "a@example.com", "555"), columns=columns)
    rig.rules = [rule(mode="history")]
    yield
    rig.rules = [rule(mode="history", columns={"hash": ["email"], "exclude": ["phone"]})]
    assert not (yield).stopped
    [(hashed,)] = rig.rows("t", "email")
    assert (rejected(rig), len(hashed)) == ([(2, "two", hashed)], 64)
    assert (in_files_of_rejects(rig, "email"), in_files_of_rejects(rig, "phone")) == ({hashed}, set())


@pytest.mark.parametrize("rig", ["iceberg"], indirect=True)
def test_retry_runs_the_jobs_that_it_needs_and_never_starts_a_copy(rig):
    table(rig, (1, "1"), (2, "two"))
    rig.rules, name = [rule()], f"{rig.db.name}.t"
    rig.pipeline().run(once=True)
    first = rig.copy("t").id
    [unmended] = rig.pipeline().retry(name)
    assert (unmended.before, unmended.rejected, unmended.ok) == (1, 1, False)
    rig.rules = [rule(where="id > 0")]
    with pytest.raises(ConfigError, match="needs a new copy"):
        rig.pipeline().retry(name)
    rig.rules = [rule(derive=MENDED)]
    [mended] = rig.pipeline().retry(name)
    assert (mended.before, mended.rejected, mended.ok) == (1, 0, True)
    assert (current(rig, "mirror"), rig.copy("t").id, rig.status("t").state) == ([(1, 60), (2, 30)], first, "live")
