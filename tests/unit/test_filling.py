"""The decisions in filling the values that a log leaves out, and the fast path's filling against a model."""

import random
from dataclasses import replace

import pyarrow as pa
import pytest

from lakeflow_cdc.apply.merge.fast_filling import Filler
from lakeflow_cdc.apply.merge.tracing import BEGAN, MOVED_AT, Trace
from lakeflow_cdc.apply.plan.faults import fault_at
from lakeflow_cdc.lake.files.edits import NeedsSparkError
from lakeflow_cdc.model.log.position import MAJORS_PER_EPOCH, Position
from lakeflow_cdc.model.state.progress import Applied, after_reading_again, as_applied, awaits_capture, is_live
from lakeflow_cdc.rules.expressions import may_read
from lakeflow_cdc.topic.messages import Heartbeat
from tests.support.changes import PERIODS, TIME, at, copy_of
from tests.support.left_out import LANDED, LARGE, SCHEMA, VALUES, Table, as_changes, by_key, image

ROW = {"v": 0, LARGE[0]: "a", LARGE[1]: "c"}


def merged(lake, images, chunks_high=None):
    """`lake` has the landed rows by their keys."""

    def stored(keys, columns):
        rows = (lake[key] for key in keys["k.1"].to_pylist() if key in lake)
        return (pa.Table.from_pylist([row], LANDED).select(columns) for row in rows)

    filler = Filler(SCHEMA, stored, chunks_high)
    changes = [row for piece in filler.whole(filler.latest(as_changes(images))) for row in piece.to_pylist()]
    assert len(changes) == len({image["k.1"] for image in images})
    rows = lake | {row["k.1"]: row for row in changes}
    return {key: row for key, row in rows.items() if row["_cdc_op"] != "d"}


def update(old_key, key, offset):
    first, second = map(at(offset).of_change, (1, 2))
    return [image(old_key, ROW, "b", first, VALUES), image(key, ROW, "u", second, LARGE)]


@pytest.mark.parametrize("seed", range(10))
def test_each_step_leaves_the_rows_that_the_source_has(seed):
    table = Table(dice := random.Random(seed), range(8))
    lake = {row["k.1"]: row for row in table.landed()}
    for _ in range(8):
        images = [image for _ in range(dice.choice([1, 5, 40])) for image in table.write()]
        lake = merged(lake, dice.sample(images, len(images)))
        assert by_key(lake.values()) == table.rows


def test_copy_that_the_fast_path_catches_up_is_right():
    """Each key is a chunk, which is read at some time after its low watermark."""
    outcomes = set()
    for dice in map(random.Random, range(150)):
        table, lake, lows, images = Table(dice, range(5)), {}, {}, []
        for key in range(5):
            lows[key] = at(table.offset).sortable
            images += table.write() if dice.random() < 0.6 else []
            lake |= {key: image(key, table.rows[key], "r", lows[key])} if key in table.rows else {}
        high = at(table.offset)
        images += [image for _ in range(3) for image in table.write()]
        kept = [image for image in images if image["_cdc_position"] > lows[image["k.1"]]]
        middle = at(dice.randrange(table.offset)).sortable
        try:
            for is_late in (False, True):
                step = [image for image in kept if (image["_cdc_position"] > middle) == is_late]
                lake = merged(lake, step, high) if step else lake
        except NeedsSparkError:
            outcomes.add("in doubt")
        else:
            outcomes.add("filled")
            assert by_key(lake.values()) == table.rows
    assert outcomes == {"in doubt", "filled"}


@pytest.mark.parametrize(
    ("landed", "images", "reason"),
    [
        (image(1, ROW, "r", at(0).sortable), update(1, 2, 5), "read later"),
        (image(1, ROW, "u", at(30).sortable), update(1, 1, 20), "read later"),
        (image(1, ROW, "u", at(30).sortable), update(1, 2, 20) + update(2, 2, 40), "read later"),
        (image(1, ROW, "r", at(0).sortable), update(3, 3, 20), "has none"),
        (image(1, ROW, "r", at(0).sortable), update(1, 1, 20)[1:], "has none"),
        (image(1, ROW, "r", at(0).sortable, LARGE), update(1, 1, 20), "has none"),
    ],
)
def test_fast_path_takes_no_value_that_is_in_doubt(landed, images, reason):
    with pytest.raises(NeedsSparkError, match=reason):
        merged({1: landed}, images, chunks_high=at(10))


def test_new_image_does_not_continue_the_old_image_of_another_update():
    images = as_changes([update(1, 2, 5)[0], update(3, 4, 6)[1], *update(5, 6, 7)])
    columns = Trace(images, ["k.1"]).columns()
    assert columns[BEGAN].to_pylist() == ["", at(6).of_change(2), "", ""]
    assert columns[MOVED_AT].to_pylist() == [None, None, None, at(7).of_change(2)]


def test_table_goes_live_only_after_the_rows_that_were_read_again():
    copy, before, after = copy_of((None, 5, 10)), Applied("copy", at(5), 0), Applied("copy", at(20), 0, TIME)
    waiting, passed = (after_reading_again(before, after, at(high)) for high in (21, 20))
    assert (waiting.complete_through, awaits_capture(waiting)) == (None, True)
    assert not is_live(as_applied(copy, waiting), replace(waiting, complete_through=TIME))
    assert is_live(as_applied(copy, passed), passed)
    assert not awaits_capture(passed)


def test_failover_before_capture_has_passed_a_second_read_voids_the_copy():
    copy, promoted = copy_of((None, 5, 10)), Position(MAJORS_PER_EPOCH, 0)
    beat = Heartbeat(
        after=at(20), index=0, position=promoted, complete_through=TIME, timeline="server", periods=PERIODS
    )
    assert fault_at(beat, True, replace(copy, read_to=at(20)), at(20)) is None
    assert fault_at(beat, True, replace(copy, read_to=at(21)), at(20)).kind == "recopy"


@pytest.mark.parametrize(
    ("where", "name", "reads"),
    [
        ("length(BODY) > 1", "body", True),
        ("`a``b` = 1", "a`b", True),
        ("_cdc_text_day IS NULL", "day", True),
        ("hash(*) > 0", "body", True),
        ("identifier('bo' || 'dy') = ''", "body", True),
        ("nobody * 2 > 1 AND body2 = 1", "body", False),
    ],
)
def test_where_is_taken_to_read_each_column_that_it_may(where, name, reads):
    assert may_read(where, name) == reads
