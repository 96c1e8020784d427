"""What a MySQL source keeps in a cursor, besides the position."""

from dataclasses import dataclass

from pydantic import TypeAdapter

from lakeflow_cdc.model.log.position import Cursor, Position
from lakeflow_cdc.model.stored import stored


@stored("file_created prepared last executed")
@dataclass(frozen=True)
class BinlogState:
    # When the binlog file was made, if known. It tells a file from a later one with the same number.
    file_created: int | None = None
    # The XA transactions that are prepared and undecided, each with the position of its rows.
    prepared: tuple[tuple[str, Position], ...] = ()
    # Where the file's last transaction before the cursor starts, and a checksum of that start. With
    # `file_created`, it tells this log from one that a restore has written again.
    last: tuple[int, int] | None = None
    # The GTIDs of the transactions before the cursor. None if they are not known.
    executed: str | None = None

    @classmethod
    def of(cls, cursor: Cursor) -> "BinlogState":
        return _STATE.validate_python(cursor.state)

    def cursor_at(self, position: Position, delivered: int = 0) -> Cursor:
        return Cursor(position, delivered, _STATE.dump_python(self, mode="json", exclude_defaults=True))


_STATE = TypeAdapter(BinlogState)
