"""Decides where capture resumes, and records which tables it has captured since when."""

from lakeflow_cdc.model.log.position import Cursor, Position
from lakeflow_cdc.model.names import Selection
from lakeflow_cdc.sources.protocol import ResumePoint
from lakeflow_cdc.topic.messages import CapturePeriod, Checkpoint, compressed
from lakeflow_cdc.topic.positions import Positions

_PERIODS_KEPT, _MAX_BYTES = 16, 300_000


def first_needed(saved: Positions) -> Checkpoint:
    """Return the saved checkpoint, or a checkpoint at the earliest start if capture has never committed."""
    return saved.checkpoint or Checkpoint(
        epoch=saved.epoch, cursor=saved.cursor, periods=(), after=saved.cursor.position
    )


def resume(checkpoint: Checkpoint, resume_point: ResumePoint, oldest: Position, selection: Selection) -> Checkpoint:
    """Return the checkpoint to continue from. `oldest` is the log's oldest position in the resume point's epoch."""
    cursor = resume_point.cursor if resume_point.cursor.position >= oldest else Cursor(oldest)
    update: dict[str, object] = {"epoch": resume_point.epoch, "cursor": cursor}
    if cursor != checkpoint.cursor:
        update["index"] = 0  # so that a transaction which was partly sent shows as a break
    if resume_point.break_reason or cursor != resume_point.cursor:
        # The break in positions tells apply which tables needed what is missing.
        update |= {"periods": (), "after": cursor.position}
    checkpoint = checkpoint.model_copy(update=update)
    if checkpoint.periods and checkpoint.periods[-1].selection == selection:
        return checkpoint
    # A transaction that was partly sent lacks the new tables, so they start just past its beginning.
    since = Position(cursor.position.major, cursor.position.minor + bool(cursor.delivered))
    periods = (*checkpoint.periods, CapturePeriod(since=since, selection=selection))
    return checkpoint.model_copy(update={"periods": _latest(periods)})


def _latest(periods: tuple[CapturePeriod, ...]) -> tuple[CapturePeriod, ...]:
    """Return the latest periods that fit in a heartbeat. A table that is still in an earlier period gets a new copy."""
    kept = periods[-_PERIODS_KEPT:]
    while len(kept) > 2 and len(compressed(kept) or "") > _MAX_BYTES:  # a subscriber compares the last two
        kept = kept[1:]
    return kept
