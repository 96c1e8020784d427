"""Writes at each point around the watermarks, through Spark, Kafka and the lake."""

import pytest

from tests.support.chunk_races import race_at_every_point


# The backfill is no work of Spark's or the lake's, and tests/simulated has it. With none, apply must mend every race.
@pytest.mark.parametrize(
    ("rig", "backfill"),
    [
        ("iceberg", False),
        ("delta", False),
        *(pytest.param(table_format, True, marks=pytest.mark.slow) for table_format in ("delta", "iceberg")),
    ],
    indirect=["rig"],
)
def test_writes_at_every_point_end_equal(rig, backfill):
    race_at_every_point(rig, backfill)
