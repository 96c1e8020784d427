"""Formats the result of `adopt`."""

from typing import TYPE_CHECKING

from lakeflow_cdc.cli.render import as_json
from lakeflow_cdc.model.text.printable import lines

if TYPE_CHECKING:
    from lakeflow_cdc.ops.adopt.results import AdoptedTable, Adoption

_OUTCOMES = {
    "ready": "is ready for its comparison.",
    "owned": "is this pipeline's already.",
    "refused": "cannot be adopted, and is left as it is.",
    "failed": "is not adopted yet.",
}
_NEXT = "A running `run`, or the next one, compares each ready table with its source, and the table then goes live."


def adoption(result: "Adoption", json_wanted: bool) -> str:
    if json_wanted:
        return as_json({"ok": result.ok, "dry_run": result.dry_run, "tables": list(map(vars, result.tables))})
    texts = ["This is a dry run, and nothing is changed."] * result.dry_run
    texts += [line for table in result.tables for line in _of_table(table, result.dry_run)]
    if not result.dry_run and any(table.outcome == "ready" for table in result.tables):
        texts.append(_NEXT)
    return lines(*texts)


def _of_table(table: "AdoptedTable", is_dry_run: bool) -> list[str]:
    outcome = "can be adopted." if is_dry_run and table.outcome == "ready" else _OUTCOMES[table.outcome]
    details = table.reasons or (*table.changes, *(f"Warning: {warning}" for warning in table.warnings))
    return [f"{table.table}: {table.location} {outcome}", *(f"  {detail}" for detail in details)]
