"""Counts the copies that begin. `status` does not count one that is voided before its end."""

from collections import Counter
from contextlib import contextmanager

from lakeflow_cdc.telemetry.failpoints import armed


@contextmanager
def counted_copies():
    """Gives the counts, by the source table's name."""
    counts = Counter()
    with armed("snapshot.create", lambda table: counts.update([table.table.name.table])):
        yield counts
