"""What capture stores of each included table, together with its position."""

import zlib
from base64 import b64decode, b64encode
from dataclasses import dataclass

from pydantic import TypeAdapter

from lakeflow_cdc.model.stored import stored
from lakeflow_cdc.sources.postgres.schema.comparison import Recopy
from lakeflow_cdc.sources.postgres.schema.definition import PgTable

_MAX_PLAIN_BYTES = 16_000  # A longer entry is compressed, so that thousands of partitions fit in one message.


@stored("table since earlier until recopy")
@dataclass(frozen=True)
class Entry:
    """The definition in whose columns a table's rows are sent."""

    table: PgTable
    since: int | None = None  # the LSN from which its changes are sent in these columns. None while they are not.
    # The definition was read from the catalog. So a commit before the LSN `until` may have the columns of the `earlier`
    # definition, or of one between the two.
    earlier: PgTable | None = None
    until: int = 0
    # Set if a gap came before the DDL that it tells of, and so must be repeated after it. A table with no key is
    # copied at the WAL's end, which may lie between the two.
    recopy: Recopy | None = None

    @property
    def is_carried(self) -> bool:
        return self.since is not None

    def oldest_at(self, lsn: int) -> PgTable:
        """Return the oldest definition that a commit at this LSN or later can have."""
        return self.earlier if self.earlier and lsn < self.until else self.table

    def encode(self) -> str:
        text = _ADAPTER.dump_json(self, exclude_defaults=True)
        return (text if len(text) <= _MAX_PLAIN_BYTES else b64encode(zlib.compress(text))).decode()

    @classmethod
    def decode(cls, text: str) -> "Entry":
        return _ADAPTER.validate_json(text if text.startswith("{") else zlib.decompress(b64decode(text)))


_ADAPTER = TypeAdapter(Entry)
