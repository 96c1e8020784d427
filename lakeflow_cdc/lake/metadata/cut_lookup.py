"""Finds a cut among the rows of `_cdc_commits`, and reads only those around its time. `cut_rows` explains them."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from lakeflow_cdc.compute.spark_frames import collected
from lakeflow_cdc.model.text.spark_sql import text
from lakeflow_cdc.storage.folder import Folder

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

THE_OTHERS = "*"  # the target that stands for all that a short cut does not list
LAST_CUT = "last_cut"  # a file in the state, which holds that number in decimal
_LOOK_BACK_MICROS = [minutes * 60_000_000 for minutes in (15, 4 * 60, 48 * 60)]


def last_cut_number(state: Folder) -> int:
    """Returns a number that no row's cut exceeds, or 0 if that is not known."""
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
    """Returns the targets' rows in the newest cut that has them all. Times are in microseconds; `near` is a guess.

    A target that is in `kept` has only those versions.
    What is found among the rows from some cut on is also the answer among all, since a later cut needs no earlier row.
    """
    rows = rows.where(f"target IN ({', '.join(map(text, [THE_OTHERS, *targets]))})")
    for first in [*(near - back for back in _LOOK_BACK_MICROS if near - back > since), 0]:
        recent = rows.where(f"cut >= {first}")
        if as_of is not None:
            [(last,)] = recent.where(f"complete_through <= TIMESTAMP_MICROS({as_of})").selectExpr("MAX(cut)").collect()
            if last is None:
                continue
            recent = recent.where(f"cut <= {last}")
        held = written_out(recent, targets).where(f"cut >= {since}")
        for target, versions in kept.items():
            held = held.where(f"target <> {text(target)} OR version IN ({', '.join(map(str, versions))})")
        if found := _newest(held, len(targets), as_of):
            return found
    return []


def _newest(rows: "DataFrame", targets: int, as_of: int | None) -> list[dict[str, Any]]:
    from pyspark.sql import functions as F

    cuts = rows.groupBy("cut").agg(F.collect_set(F.struct(*rows.columns)).alias("rows"))
    cuts = cuts.where(F.size(F.array_distinct("rows.target")) == targets)
    if as_of is not None:
        cuts = cuts.where(F.unix_micros(F.array_max("rows.complete_through")) <= as_of)
    return list(collected(cuts.orderBy(F.desc("cut")).limit(1).select(F.inline("rows"))).to_pylist())


def written_out(rows: "DataFrame", targets: Sequence[str]) -> "DataFrame":
    """Returns the rows that those targets would have if every cut were full."""
    is_short, listed = f"target = {text(THE_OTHERS)}", ", ".join(map(text, targets))
    points = rows.selectExpr(
        "cut",
        "source",
        "position",
        "complete_through",
        f"IF({is_short}, version, cut) AS last_full",
        f"IF({is_short}, NULL, STRUCT(cut, version, content)) AS listed",
        f"EXPLODE(IF({is_short}, ARRAY({listed}), ARRAY(target))) AS name",
    )
    held = points.selectExpr("*", "LAST(listed, TRUE) OVER (PARTITION BY name, source ORDER BY cut) AS held")
    return held.where("held.cut >= last_full AND held.version IS NOT NULL").selectExpr(
        "cut", "name AS target", "held.version", "source", "position", "complete_through", "held.content"
    )
