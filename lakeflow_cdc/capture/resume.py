"""Where capture goes on from, and which tables it has carried since when."""

from lakeflow_cdc.model.errors import SourceError
from lakeflow_cdc.model.position import Cursor, Position
from lakeflow_cdc.model.tables import Selection
from lakeflow_cdc.topic.client import Positions
from lakeflow_cdc.topic.messages import Carried, Checkpoint

_PERIODS_KEPT = 16


def first_needed(saved: Positions) -> Checkpoint:
    if saved.checkpoint:
        return saved.checkpoint
    first = min(saved.starts, key=lambda start: start.position)
    return Checkpoint(server=first.server, cursor=Cursor(first.position), carried=(), after=first.position)


def resume(saved: Positions, server: str, oldest: Position, selection: Selection) -> Checkpoint:
    checkpoint = first_needed(saved)
    if checkpoint.server != server:
        raise SourceError(
            f"The pipeline was following the server {checkpoint.server}, but {server} answers now. Failover is not "
            "supported yet. Point it at the first server, or start a pipeline with a new name and sink."
        )
    if checkpoint.cursor.position < oldest:
        # The break in positions tells apply which tables needed the purged files.
        update = {"cursor": Cursor(oldest), "carried": (), "after": oldest, "index": 0}
        checkpoint = checkpoint.model_copy(update=update)
    if checkpoint.carried and checkpoint.carried[-1].selection == selection:
        return checkpoint
    cursor = checkpoint.cursor
    # A transaction that was partly sent lacks the new tables, so they start just past its beginning.
    since = Position(cursor.position.file, cursor.position.offset + bool(cursor.delivered))
    carried = (*checkpoint.carried, Carried(since=since, selection=selection))
    return checkpoint.model_copy(update={"carried": carried[-_PERIODS_KEPT:]})
