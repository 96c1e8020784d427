"""What capture keeps of a feed. It is committed with the messages that it counts; docs/formats.md describes it."""

from typing import Literal, Self

from pydantic import BaseModel, Field

from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.schema.source_types import Declared, SqlType
from lakeflow_cdc.model.schema.table import TableSchema
from lakeflow_cdc.model.stored import stored
from lakeflow_cdc.sources.feed.message import Stamp

Offsets = dict[str, dict[int, int]]  # by topic and partition


@stored("version")
class _Kept(BaseModel):
    version: Literal[1] = 1

    def encode(self) -> str:
        return self.model_dump_json()

    @classmethod
    def decode(cls, text: str | None) -> Self:
        return cls.model_validate_json(text or "{}")


@stored("has_begun offsets lacking")
class Progress(_Kept):
    has_begun: bool = False
    offsets: Offsets = Field(default_factory=dict)  # of the next messages
    lacking: list[str] = Field(default_factory=list)  # the topics that were not read from their first message


@stored("mark digests")
class PartitionProgress(BaseModel):
    """What one server has sent of a table through one partition."""

    mark: Stamp  # the last place, with the greatest clocks
    digests: dict[str, str] = Field(default_factory=dict)  # for each key that changed there, of its last message


@stored(
    "origin topics first is_whole columns types shaped gone fills defaults renamed added "
    "maybe_unsigned lanes emptied emptied_through moved deleted behind",
    paused="held",
)
class TableState(_Kept):
    origin: str | None = None
    topics: list[str] = Field(default_factory=list)
    first: tuple[Position, TableSchema] | None = None
    is_whole: bool = True  # its topics were read from their first messages
    columns: TableSchema | None = None
    types: dict[str, str] = Field(default_factory=dict)
    shaped: Stamp | None = None  # when the columns last changed
    gone: dict[str, str | None] = Field(default_factory=dict)  # columns that it has had, each with its new name
    fills: dict[str, str] = Field(default_factory=dict)  # what rows from before a column hold in it
    defaults: dict[str, str | None] = Field(default_factory=dict)  # as in `Hints`
    renamed: dict[str, str | None] = Field(default_factory=dict)
    added: list[str] = Field(default_factory=list)
    maybe_unsigned: list[str] = Field(default_factory=list)  # the columns of which the feed does not tell
    lanes: dict[str, PartitionProgress] = Field(default_factory=dict)
    emptied: Stamp | None = None
    emptied_through: str = ""  # the partition
    moved: dict[str, Stamp] = Field(default_factory=dict)  # the last keys that rows have left
    deleted: dict[str, str] = Field(default_factory=dict)  # by partition, the key of a delete that was its last message
    behind: Offsets = Field(default_factory=dict)  # its first messages that were passed over
    paused: str | None = None

    @property
    def declared(self) -> Declared:
        key = tuple(self.columns.key_names) if self.columns else ()
        names = [column.name for column in self.columns.columns] if self.columns else []
        return Declared(key, {name: SqlType.parse(self.types[name]) for name in names})
