"""The counts behind the tables' metrics."""

from lakeflow_cdc.apply.write.meter import MAX_ENTRIES, Arrivals
from lakeflow_cdc.telemetry.meters import ApplyMeter, RouteCounts
from tests.support.changes import at


def test_backlog_of_a_stopped_table_takes_bounded_memory_and_stays_exact():
    arrivals = Arrivals()
    for offset in range(10 * MAX_ENTRIES):
        arrivals.add(at(offset), 3)
    assert len(arrivals.entries) <= MAX_ENTRIES
    assert (arrivals.rows_from(at(0)), arrivals.rows_from(at(10 * MAX_ENTRIES))) == (30 * MAX_ENTRIES, 0)


def test_counters_never_fall_when_a_query_restarts_or_its_file_is_lost():
    meter, files = ApplyMeter(), {"first": {"t": RouteCounts(5, 1, 2.0, 100, backlog=7)}}
    meter.follow(lambda: files.get("first"))
    meter.follow(lambda: files.get("second"))
    assert meter.totals() == ({"t": RouteCounts(5, 1, 2.0, 100)}, False)
    files = {"second": {"t": RouteCounts(1, 1, 1.0, 10, backlog=2)}}
    assert meter.totals() == ({"t": RouteCounts(6, 2, 3.0, 110, backlog=2)}, True)
    files = {}
    assert meter.totals()[0]["t"].rows == 6
