"""What a MySQL source keeps in a cursor, besides the position."""

from dataclasses import dataclass

from pydantic import TypeAdapter

from lakeflow_cdc.model.log.position import Cursor, Position
from lakeflow_cdc.model.stored import stored


@stored("file_created prepared last executed")
@dataclass(frozen=True)
class BinlogState:
    """The typed form of `Cursor.state` for MySQL."""

    # When the binlog file was created, if known. A later file with the same number has another time.
    file_created: int | None = None
    # The XA transactions that are prepared and undecided, each with the position of its rows.
    prepared: tuple[tuple[str, Position], ...] = ()
    # The offset of the file's last transaction before the cursor, and a checksum of that transaction's first event.
    # With `file_created`, these distinguish this log from a log that was written again after a restore.
    last: tuple[int, int] | None = None
    # The GTIDs of the transactions before the cursor. None if they are not known.
    executed: str | None = None

    @classmethod
    def of(cls, cursor: Cursor) -> "BinlogState":
        return _STATE.validate_python(cursor.state)

    def cursor_at(self, position: Position, delivered: int = 0) -> Cursor:
        return Cursor(position, delivered, _STATE.dump_python(self, mode="json", exclude_defaults=True))


_STATE = TypeAdapter(BinlogState)
