"""Chooses the steps that compact one table, and brings them to an end."""

from dataclasses import dataclass, field

from lakeflow_cdc.lake.compaction.plan import Piece
from lakeflow_cdc.lake.compaction.run import STEP_BYTES, Compaction
from lakeflow_cdc.lake.files.edits import NeedsSparkError
from lakeflow_cdc.lake.protocol import LostRaceError

MAX_LOST_RACES = 3  # Each one leaves a step's files behind until they expire.
_MAX_REWRITES = 8  # times the bytes of the first plan. Each round of sorting leaves a quarter of the overlap.


@dataclass
class CompactionProgress:
    """The progress of one table's compaction.

    Each step is planned afresh. The steps end even if the table keeps changing, or if Spark leaves a piece as it is.
    """

    is_behind: bool = False  # whether the last step has left work to do
    needs_spark: bool = False  # because a task could not read one of the files
    _tried: set[frozenset[str]] = field(default_factory=set)
    _bytes_left: int | None = None
    _lost_races: int = 0
    _spark_has_sorted: bool = False

    def plan(self, compaction: Compaction) -> Compaction:
        return compaction.planned_for_spark() if self.needs_spark else compaction.planned()

    def next_step(self, planned: Compaction, max_bytes: int = STEP_BYTES, may_sort: bool = True) -> Compaction:
        """Return the next step of the plan. The step has no pieces if nothing is left to do."""
        if self._bytes_left is None:
            self._bytes_left = _MAX_REWRITES * max(planned.size, STEP_BYTES)
        may_go_on = self._bytes_left > 0 and self._lost_races < MAX_LOST_RACES
        may_sort &= not self._spark_has_sorted

        def is_wanted(piece: Piece) -> bool:
            return may_go_on and piece.names not in self._tried and (may_sort or piece.reason != "sort")

        wanted = planned.keeping(is_wanted)
        step = wanted.step(max_bytes)
        self.is_behind = len(step.pieces) < len(wanted.pieces)
        self._tried.update(piece.names for piece in step.pieces)
        self._bytes_left -= step.size
        self._spark_has_sorted |= not step.version and step.sorted_bytes > 0
        return step

    def absorb(self, step: Compaction, error: Exception | None) -> Exception | None:
        """Return the step's error, unless the next step can make up for it."""
        if isinstance(error, LostRaceError):
            self._lost_races += 1
        elif isinstance(error, NeedsSparkError):
            self.needs_spark = True
        else:
            return error
        self._tried.difference_update(piece.names for piece in step.pieces)
        self.is_behind = True
        return None
