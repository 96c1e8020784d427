"""Decides what a table's error means for its step: repeat it now, halt the table, or try it again later."""

import re
from collections.abc import Callable

from lakeflow_cdc.apply.steps import Removal, Rewriting, Step, Swap
from lakeflow_cdc.apply.write import removal
from lakeflow_cdc.lake.formats import FORMATS
from lakeflow_cdc.lake.protocol import LostRaceError
from lakeflow_cdc.model.error_policy import cause_of, is_denial
from lakeflow_cdc.model.state.progress import Halt
from lakeflow_cdc.model.state.rewrite_policy import CANNOT_REWRITE

# A compaction got in first, or the commit's outcome is unknown. A MERGE may be run twice.
_WORTH_REPEATING = re.compile("|".join(table_format.conflict_errors for table_format in FORMATS.values()))
# Someone has changed or damaged the table in the lake, and a new copy repairs that.
_DAMAGED = re.compile(
    r"UNRESOLVED_COLUMN|FAILED_READ_FILE\.FILE_NOT_EXIST|"
    + "|".join(table_format.damage_errors for table_format in FORMATS.values())
)
# The format refuses the statement itself, so repeating it cannot help.
_REFUSED = re.compile(r"AnalysisException|UnsupportedOperationException|IllegalArgumentException|ParseException")


def is_worth_repeating(error: BaseException) -> bool:
    return isinstance(error, LostRaceError) or bool(_WORTH_REPEATING.search(str(error)))


def halt_for(step: Step, error: Exception, is_table_gone: Callable[[], bool]) -> Halt | None:
    """Return the halt that the error calls for, or None if the same step may yet succeed."""
    cause = cause_of(error)
    is_damaged, is_refused = _DAMAGED.search(str(error)), _REFUSED.search(f"{type(error).__name__} {error}")
    if is_denial(cause):
        return None
    if isinstance(step.work, Removal):
        return removal.failure(cause) if is_damaged or is_refused else None
    if isinstance(step.work, Rewriting):  # No new copy can take its place.
        is_lasting = is_damaged or is_refused or is_table_gone()
        otherwise = "" if step.copy.spec.target_id else " Or remove its table from the lake, to have it copied again."
        reason = f"{CANNOT_REWRITE} {cause} Repair that, and run `resume`.{otherwise}"
        return Halt("stop", reason) if is_lasting else None
    if is_damaged or is_table_gone():
        return Halt("recopy", f"Its table in the lake has been changed or damaged: {cause}")
    if step.merge or not is_refused:
        return None
    if isinstance(step.work, Swap):
        return Halt("stop", f"Its new copy cannot replace it: {cause} Repair that, and run `resume`.")
    return Halt("recopy", f"Its table in the lake cannot be altered: {cause}")
