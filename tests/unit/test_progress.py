"""The estimate of a copy's time, against copies whose true time is known."""

import io
from dataclasses import replace
from types import SimpleNamespace

import pytest
from rich.console import Console

from lakeflow_cdc.snapshot.plan import before_large_table
from lakeflow_cdc.telemetry import logs, progress
from lakeflow_cdc.telemetry.progress import Report, rough_time
from lakeflow_cdc.telemetry.time_left import CopySize, Speed, rows_left, share_done
from tests.support.changes import copy_of


def copied(sizes, waves):
    """Yields the estimate and the true time left after each wave. A wave is its seconds, and its rows by table."""
    speed, left = Speed(), sum(seconds for seconds, _ in waves)
    for seconds, rows in waves:
        before, sizes, left = sizes, dict(sizes), left - seconds
        for name, count in rows.items():
            size = sizes[name]
            rest = size.rows_left - count
            sizes[name] = replace(size, rows=size.rows + count, rows_left=rest, is_finished=not rest)
        speed = speed.after(seconds, before, sizes)
        yield speed.seconds_left(sizes.values()), left


def test_start_up_is_left_out():
    first, *later = copied({"t": CopySize(0, 10_100_000)}, [(12, {"t": 100_000}), *[(10, {"t": 1_000_000})] * 10])
    assert first[0] is None
    assert [estimate for estimate, _ in later] == pytest.approx([left for _, left in later])


def test_tiny_tables_say_nothing_about_a_large_one_and_count_by_their_number():
    tiny = {number: CopySize(0, 5, is_small=True) for number in range(40)}
    waves = [(2, dict.fromkeys(range(start, start + 10), 5)) for start in range(0, 40, 10)]
    assert list(copied(tiny, waves))[1] == pytest.approx((4, 4))
    found = list(copied(tiny | {"t": CopySize(0, 3_000_000)}, [*waves, *[(10, {"t": 1_000_000})] * 3]))
    assert [estimate for estimate, _ in found] == pytest.approx([None] * 4 + [20, 10, 0])


def test_wide_rows_take_longer():
    sizes = {"narrow": CopySize(0, 3000, row_bytes=50), "wide": CopySize(0, 3000, row_bytes=1400)}
    assert list(copied(sizes, [(1, {"narrow": 1000})] * 3 + [(10, {"wide": 1000})] * 3))[1] == pytest.approx((31, 31))


def test_estimate_follows_a_source_that_slows_down():
    waves = [(10, {"t": 4000})] * 100 + [(10, {"t": 1000})] * 100
    estimate, left = list(copied({"t": CopySize(0, 500_000)}, waves))[135]
    assert estimate == pytest.approx(left, rel=0.1)


def test_resumed_copy_starts_at_its_share_and_earlier_rows_do_not_count_as_speed():
    sizes = {"t": CopySize(7000, 3000)}
    assert share_done(sizes.values()) == 0.7
    assert list(copied(sizes, [(10, {"t": 1000})] * 3))[1] == pytest.approx((10, 10))


@pytest.mark.parametrize(
    ("counted", "keys", "next_key", "left"),
    [
        (1000, None, None, 900),
        (50, None, None, None),  # The count is outdated, and nothing else shows the size.
        (600, range(1000), 100, 900),  # The keys have no gaps, so they correct a rough count.
        (0, range(1000), 100, 900),
        (1000, range(10**15), 100, 900),  # One key lies far beyond the others.
        (50, range(10**15), 100, None),
        (1000, range(100_000), 20_000, 800),  # Most old rows have been deleted, so the count weighs more.
    ],
)
def test_rows_left_after_100(counted, keys, next_key, left):
    assert rows_left(100, counted, keys, next_key) == left


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "5 s"), (41, "45 s"), (57, "1 min"), (94, "1 min 30 s"), (700, "12 min"), (3590, "1 h"), (8000, "2 h 10 min")],
)
def test_time_has_few_digits(seconds, text):
    assert rough_time(seconds) == text


def test_bar_counts_down_within_a_wave_and_stands_still_once_that_is_overdue():
    report = Report(1000, 0.5, 100, 50, wave_seconds=10, at=0)
    assert str(report.later(10)) == "1,000 rows (60%), 100 rows/s, about 40 s left"
    assert report.later(100) == report.later(15)
    assert str(replace(report, has_outgrown=True)).endswith("the time left is unknown")


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_a_bar_on_a_terminal_and_log_lines_elsewhere(monkeypatch, caplog, terminal):
    caplog.set_level("INFO")
    screen, clock = io.StringIO(), SimpleNamespace(now=0)
    for module in (logs, progress):
        monkeypatch.setattr(module, "console", Console(file=screen, force_terminal=terminal, width=120))
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with progress.CopyProgress() as shown:
        for rows in (0, 1000):
            shown.before_wave({"t": CopySize(rows, 4000 - rows)})
            clock.now += 10
            shown.after_wave({"t": CopySize(rows + 1000, 3000 - rows)})
    text = "2,000 rows (50%), 100 rows/s, about 20 s left"
    assert ("━" in screen.getvalue() and text in screen.getvalue()) == terminal
    assert (f"Copied {text}" in caplog.text) != terminal


def test_first_large_table_begins_with_a_short_wave_once_the_small_ones_have_ended():
    small, large = (replace(copy_of(), estimated_chunks=chunks) for chunks in (1, 500))
    assert before_large_table([small, large], 1) == ([small, large], 1)
    assert before_large_table([small, large], 64) == ([small], 64)
    assert before_large_table([large], 64) == ([large], 4)
    begun = replace(copy_of((("9",), 10, 10)), estimated_chunks=500)
    assert before_large_table([begun, large], 64) == ([begun, large], 64)
