from threading import Event

from lakeflow_cdc.waiting import wait_until


def test_it_returns_the_first_true_result():
    assert wait_until(iter([None, 0, "found", "later"]).__next__, every=0) == "found"


def test_condition_is_checked_once_even_if_the_time_is_up_or_the_job_is_stopping():
    (stop := Event()).set()
    assert [wait_until(lambda: 7, every=60, timeout=0), wait_until(lambda: 7, every=60, stop=stop)] == [7, 7]
    assert [wait_until(lambda: 0, every=60, timeout=0), wait_until(lambda: 0, every=60, stop=stop)] == [None, None]
