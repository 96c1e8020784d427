"""Finds a cut in `_cdc_commits`, and reads only the rows around its time. `cut_rows` explains the rows."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from lakeflow_cdc.compute.spark_frames import collected
from lakeflow_cdc.model.text.spark_sql import text
from lakeflow_cdc.storage.folder import Folder

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

UNLISTED_TARGETS = "*"  # as a row's target, it stands for every target that a short cut does not list
LAST_CUT = "last_cut"  # a file in the state folder, which holds `last_cut_number` in decimal
_LOOK_BACK_MICROS = [minutes * 60_000_000 for minutes in (15, 4 * 60, 48 * 60)]


def last_cut_number(state: Folder) -> int:
    """Return a number that no row's cut exceeds, or 0 if that is not known."""
    with suppress(FileNotFoundError, ValueError):
        return int(state.read_file(LAST_CUT))
    return 0


def find_cut(
    rows: "DataFrame",
    targets: Sequence[str],
    since: int,
    as_of: int | None,
    near: int,
    kept: Mapping[str, Collection[int]],
) -> list[dict[str, Any]]:
    """Return the targets' rows in the newest cut that has all of the targets.

    The cut must be from `since` or later, and complete no later than `as_of`. `near` is a guess at its time. All times
    are in microseconds. For a target in `kept`, only the versions listed there count.

    Recent rows are searched first. A cut that is found among them is also the answer for the whole table, since a later
    cut needs no earlier row.
    """
    rows = rows.where(f"target IN ({', '.join(map(text, [UNLISTED_TARGETS, *targets]))})")
    for first in [*(near - back for back in _LOOK_BACK_MICROS if near - back > since), 0]:
        recent = rows.where(f"cut >= {first}")
        if as_of is not None:
            [(last,)] = recent.where(f"complete_through <= TIMESTAMP_MICROS({as_of})").selectExpr("MAX(cut)").collect()
            if last is None:
                continue
            recent = recent.where(f"cut <= {last}")
        candidates = written_out(recent, targets).where(f"cut >= {since}")
        for target, versions in kept.items():
            candidates = candidates.where(f"target <> {text(target)} OR version IN ({', '.join(map(str, versions))})")
        if cut_rows := _newest(candidates, len(targets), as_of):
            return cut_rows
    return []


def _newest(rows: "DataFrame", target_count: int, as_of: int | None) -> list[dict[str, Any]]:
    from pyspark.sql import functions as F

    cuts = rows.groupBy("cut").agg(F.collect_set(F.struct(*rows.columns)).alias("rows"))
    cuts = cuts.where(F.size(F.array_distinct("rows.target")) == target_count)
    if as_of is not None:
        cuts = cuts.where(F.unix_micros(F.array_max("rows.complete_through")) <= as_of)
    return list(collected(cuts.orderBy(F.desc("cut")).limit(1).select(F.inline("rows"))).to_pylist())


def written_out(rows: "DataFrame", targets: Sequence[str]) -> "DataFrame":
    """Return the rows that the targets would have if every cut were full."""
    is_short, listed = f"target = {text(UNLISTED_TARGETS)}", ", ".join(map(text, targets))
    points = rows.selectExpr(
        "cut",
        "source",
        "position",
        "complete_through",
        f"IF({is_short}, version, cut) AS last_full",
        f"IF({is_short}, NULL, STRUCT(cut, version, content)) AS listed",
        f"EXPLODE(IF({is_short}, ARRAY({listed}), ARRAY(target))) AS name",
    )
    with_latest = points.selectExpr("*", "LAST(listed, TRUE) OVER (PARTITION BY name, source ORDER BY cut) AS held")
    return with_latest.where("held.cut >= last_full AND held.version IS NOT NULL").selectExpr(
        "cut", "name AS target", "held.version", "source", "position", "complete_through", "held.content"
    )
