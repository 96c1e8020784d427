"""Random runs of cuts as `_cdc_commits` has them, beside what each cut truly holds."""

import random
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from lakeflow_cdc.lake.metadata.cut_rows import CutListing
from lakeflow_cdc.lake.metadata.tables import CommitRow, epoch_micros

WATCHED = ["shop.orders", "shop.order_lines", "shop.merged"]
SOURCES = {"shop.order_lines": "b", "shop.merged": "ab"}  # by default `a`
_MANUAL = (Path(__file__).parents[2] / "docs/querying.md").read_text()
[OF_ALL_CUTS] = re.findall(r"```sql\n(WITH .*?)```", _MANUAL, re.S)
# It knows only the rows that list a target, as queries that were written for the first release do.
OF_LISTED_CUTS = """
WITH wanted AS (SELECT * FROM _cdc_commits WHERE target IN ('shop.orders', 'shop.order_lines')), cuts AS (
  SELECT cut FROM wanted GROUP BY cut HAVING COUNT(DISTINCT target) = 2 AND MAX(complete_through) <= current_timestamp()
)
SELECT DISTINCT target, version FROM wanted WHERE cut = (SELECT MAX(cut) FROM cuts)
"""


@dataclass
class History:
    rows: list = field(default_factory=list)
    cuts: dict = field(default_factory=dict)  # by time, the rows of each target in full

    def expected(self, targets, as_of):
        """As `MetadataTables.latest_cut` gives it."""
        times = [time for time, cut in self.cuts.items() if time <= as_of and cut.keys() >= set(targets)]
        return {target: self.cuts[max(times)][target] for target in targets} if times else None


def rows_of(target, version, time):
    return [
        CommitRow(epoch_micros(time), target, version, source, f"{source} {time}", time, f"content {version}")
        for source in SOURCES.get(target, "a")
    ]


def ends_at(time):
    return {source: (f"{source} {time}", time) for source in "ab"}


def random_history(seed, count=60, idle=150, start=datetime(2026, 3, 1, tzinfo=UTC)):
    """Tables change, stop and come back, and reach cuts late. The job restarts, and loses rows that it cannot write.

    Its first cuts are full, as all of the first release's are.
    """
    dice, history, listing = random.Random(seed), History(), CutListing()
    versions, absent, missed = dict.fromkeys([*WATCHED, *(f"shop.idle{n}" for n in range(idle))], 0), set(), {}
    for index in range(count):
        time = start + timedelta(seconds=index)
        for target in WATCHED:
            versions[target] += dice.random() < 0.3
            if dice.random() < 0.15:
                absent ^= {target}
            if target in missed and (target not in absent or dice.random() < 0.3):
                then, version = missed.pop(target)
                history.cuts[then][target] = rows_of(target, version, then)
                listing, rows = listing.add_late(epoch_micros(then), history.cuts[then][target])
                history.rows += rows
        if index < 5 or dice.random() < 0.02:
            listing, missed = CutListing(), {}
        cut = {target: rows_of(target, version, time) for target, version in versions.items() if target not in absent}
        listing, rows = listing.add(
            epoch_micros(time), [row for target_rows in cut.values() for row in target_rows], ends_at(time)
        )
        if dice.random() < 0.03:
            listing = listing.lost()
            continue
        history.rows += rows
        history.cuts[time] = cut
        missed |= {target: (time, versions[target]) for target in sorted(absent - missed.keys()) if dice.random() < 0.5}
    return history
