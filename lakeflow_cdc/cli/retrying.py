"""Shows the result of `retry`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lakeflow_cdc.cli.render import grid
from lakeflow_cdc.model.text.printable import lines

if TYPE_CHECKING:
    from lakeflow_cdc.ops.retry import Retried

_STILL_FAILING = "The rule in the pipeline file fails on the rows that are left. See _cdc_rejects."


def retried(results: Sequence["Retried"]) -> str:
    named = [(row.table if row.table == row.target else f"{row.table} -> {row.target}", row) for row in results]
    notes = [f"{name}: {row.reason or _STILL_FAILING}" for name, row in named if not row.ok]
    cells = [(name, row.before, row.rejected) for name, row in named]
    return lines(grid(("table", "rejected before", "rejected now"), cells), *[""] * bool(notes), *notes)
