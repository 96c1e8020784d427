"""One copy of a source table, and how it relates to the earlier ones."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Literal

from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Route, SourceTable, TableName
from lakeflow_cdc.model.rules.masks import Mask
from lakeflow_cdc.model.rules.table_rule import TableRule, TargetSpec
from lakeflow_cdc.model.schema.table import RESERVED_PREFIX, TableSchema
from lakeflow_cdc.model.schema.target import Shape
from lakeflow_cdc.model.schema.text_columns import as_landed, with_every_text, with_texts
from lakeflow_cdc.model.state.chunks import CopiedChunk
from lakeflow_cdc.model.stored import stored

STAGING_DATABASE = f"{RESERVED_PREFIX}_staging"
# What the staging table of a comparing copy gets. lake/comparison.py describes each.
Staged = Literal["differences", "keys", "rows"]


@stored("reason replaces recopies restarts continues renumbered supersedes purges compares compared_version adopts")
@dataclass(frozen=True)
class RecopyHistory:
    """How a copy relates to the earlier ones of its table."""

    reason: str | None = None
    replaces: tuple[str, ...] = ()  # the owners whose target it may replace
    recopies: tuple[datetime, ...] = ()  # when the last few new copies began that nobody asked for
    restarts: int = 0  # how many copies in a row were voided before their end
    continues: bool = False  # the target stays, and holds the rows of an earlier copy
    renumbered: bool = False  # its positions do not compare with earlier ones: the epochs were lost with the topics
    supersedes: tuple[str, ...] = ()  # the ids of the same table's copies under its earlier names
    purges: bool = False  # it hides more than the target's earlier versions do, so those are removed
    compares: Staged | None = None  # set if the target stays, and gets only the rows that differ
    compared_version: int | None = None  # of the target, whose rows must stay as they are until the swap
    adopts: bool = False  # another tool has loaded the target, so only a comparing copy may follow this one

    @property
    def compares_waves(self) -> bool:
        return self.compares in ("differences", "keys")

    @property
    def has_earlier_rows(self) -> bool:
        return bool(self.replaces) or self.continues


@dataclass(frozen=True)
class Copy:
    """One reading of a whole table."""

    route: Route
    id: str  # also a property of the landed table, which shows that it is ours
    number: int  # 1 for the first; 0 for one that began empty, because `start` asked for no reading
    schema: TableSchema  # the source table's schema, before any rule
    timeline: str  # of its watermarks' epochs
    topic_offset: int  # no change that the copy needs lies before it
    estimated_chunks: int
    chunks: tuple[CopiedChunk, ...] = ()  # in key order, with no hole
    recopy_history: RecopyHistory = RecopyHistory()
    began_at: datetime | None = None
    retention_seconds: int | None = None  # the topic's retention when the copy began
    spec: TargetSpec = TargetSpec()
    read_to: Position | None = None  # as in `Applied`. Only `as_applied` sets it.

    @property
    def table(self) -> SourceTable:
        return self.route.table

    @property
    def label(self) -> str:
        """The value of `_cdc_source` in the copy's rows."""
        return self.spec.label or self.route.label

    @property
    def rule(self) -> TableRule:
        return self.spec.rule

    def with_rule(self, rule: TableRule) -> "Copy":
        return self if rule == self.rule else replace(self, spec=replace(self.spec, rule=rule))

    def with_mask(self, mask: Mask) -> "Copy":
        return self if mask == self.rule.mask else self.with_rule(replace(self.rule, mask=mask))

    def with_texts(self, names: Iterable[str]) -> "Copy":
        return replace(self, schema=with_texts(self.schema, names, self.rule.mask))

    @property
    def without_texts(self) -> "Copy":
        return replace(self, schema=replace(self.schema, texts=()))

    @cached_property
    def masked(self) -> TableSchema:
        """The schema of the chunks as they are written: masked, and with the text columns."""
        return as_landed(self.schema, self.rule.mask)

    @cached_property
    def landed(self) -> TableSchema:
        """The masked schema with the derived columns."""
        masked = self.masked
        return replace(masked, columns=masked.columns + self.spec.derived)

    @cached_property
    def shape(self) -> Shape:
        """The shape of the target, if it contains no other table."""
        return Shape(self.landed.columns, self.schema.key, self.rule.mode, self.spec.merged)

    @property
    def staging(self) -> TableName | None:
        """The staging table, which a copy has if its target already has rows or cannot take the chunks as they are."""
        if self.spec.takes_chunks_directly and not self.recopy_history.replaces:
            return None
        database = self.spec.staged_in or self.route.target.database
        # A release that does not know `compares` must not find the differences, and take them for the whole table.
        suffix = "_diff" if self.recopy_history.compares else ""
        return TableName(database, f"{RESERVED_PREFIX}_staging_{self.chunk_owner.replace('-', '')}{suffix}")

    @property
    def as_staged(self) -> "Copy":
        """The copy as its staging table has it: a mirror of the columns that the mask leaves, with no other rule.

        A staging table that shards share is like a merged target.
        """
        shared = self.spec.staging_id
        spec = TargetSpec(TableRule(mask=self.rule.mask), merged=bool(shared), target_id=shared, label=self.spec.label)
        return replace(self, spec=spec)

    @property
    def chunk_table(self) -> TableName:
        """The table that the chunks go into: the staging table if there is one, and otherwise the target."""
        return self.staging or self.route.target

    @property
    def chunk_owner(self) -> str:
        """The owner of `chunk_table`."""
        return self.spec.staging_id or self.id

    @cached_property
    def chunk_schema(self) -> TableSchema:
        """The schema of `chunk_table`. A shared one has every text column, so that no shard has to change it."""
        if not self.spec.staging_id:
            return self.masked
        return replace(self, schema=with_every_text(self.schema, self.rule.mask)).as_staged.shape.stored

    @property
    def owner(self) -> str:
        """The owner that the target has once this copy is in it."""
        return self.spec.target_id or self.id

    @property
    def owners(self) -> tuple[str, ...]:
        """The owners that the target may have, before or after this copy goes into it."""
        return (self.owner, *self.recopy_history.replaces)

    @property
    def finished(self) -> bool:
        return bool(self.chunks) and self.chunks[-1].chunk.end is None

    @property
    def rows(self) -> int:
        return sum(copied.rows for copied in self.chunks)

    @cached_property
    def replay_after(self) -> Position:
        return min(copied.replay_after for copied in self.chunks)

    @cached_property
    def chunks_high(self) -> Position:
        return max(copied.high for copied in self.chunks)

    @cached_property
    def high(self) -> Position:
        """The last high watermark, of a chunk or of rows that were read again."""
        return max(self.chunks_high, self.read_to) if self.read_to else self.chunks_high

    @property
    def read_at(self) -> datetime | None:
        return max((copied.read_at for copied in self.chunks if copied.read_at), default=None)
