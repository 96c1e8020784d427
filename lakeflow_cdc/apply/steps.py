"""A step, and the kinds of work that a step can hold. The planner makes steps, and every later part takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from lakeflow_cdc.model.log.bounds import Bounds
from lakeflow_cdc.model.log.cascades import Cause
from lakeflow_cdc.model.log.schema_change import SchemaChange
from lakeflow_cdc.model.log.segment import Lacking
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.progress import Applied, written_to
from lakeflow_cdc.topic.messages import ValueHeader


@dataclass(frozen=True)
class MessageRefs:
    """The Kafka messages whose values a step reads."""

    offsets: tuple[int, ...]
    bytes: int
    in_pieces: bool = False  # whether some value is spread over several messages
    row_count: int = 0  # the row images in those messages

    @classmethod
    def of(cls, messages: Sequence[tuple[int, ValueHeader]]) -> "MessageRefs":
        offsets, headers = tuple(offset for offset, _ in messages), [header for _, header in messages]
        size, in_pieces = sum(header.bytes for header in headers), any(header.pieces > 1 for header in headers)
        return cls(offsets, size, in_pieces, sum(header.rows for header in headers if not header.piece))

    @classmethod
    def joined(cls, several: Sequence["MessageRefs"]) -> "MessageRefs":
        offsets = tuple(sorted(offset for values in several for offset in values.offsets))
        size, in_pieces = sum(values.bytes for values in several), any(values.in_pieces for values in several)
        return cls(offsets, size, in_pieces, sum(values.row_count for values in several))


@dataclass(frozen=True)
class Merge:
    """The work of merging row changes, and the cascades of parent changes, into a table."""

    rows: MessageRefs
    bounds: Bounds  # of the rows' keys
    parent_changes: Mapping[Cause, MessageRefs] = field(
        default_factory=dict
    )  # the logged changes to the table's parents
    # The parents that a cascade may have changed on its way to this table, each with the id of its copy.
    through: Mapping[TableName, str] = field(default_factory=dict)
    lacking: frozenset[Lacking] = frozenset()  # the images, old or new, from which a feed has left values out
    # The TRUNCATEs of the one transaction that `rows` are then of. Each deletes the rows that the table has before it.
    truncates: tuple[SchemaChange, ...] = ()

    @property
    def cascades(self) -> bool:
        return bool(self.parent_changes or self.through)


@dataclass(frozen=True)
class Swap:
    """The work of replacing a route's rows in its target with the rows of its staging table."""

    kind: ClassVar[str] = "swap"


@dataclass(frozen=True)
class Removal(Swap):
    """The work of taking a route's rows out of its target, which is a swap with no new rows."""

    kind = "remove"


@dataclass(frozen=True)
class Rewriting(Swap):
    """The work of bringing the rows in a target under edited rules, which is a swap of those rows for themselves."""

    kind = "rewrite"


@dataclass(frozen=True)
class Step:
    """One piece of work for one route, with the route's progress before and after it.

    A step with no `work` writes nothing to the lake. It only moves or halts the route.
    """

    copy: Copy
    before: Applied
    after: Applied
    work: Merge | SchemaChange | Swap | None = None

    @property
    def merge(self) -> Merge | None:
        return self.work if isinstance(self.work, Merge) else None

    @property
    def truncates(self) -> tuple[SchemaChange, ...]:
        """The TRUNCATEs that the step merges together with rows."""
        return self.merge.truncates if self.merge else ()

    @property
    def kind(self) -> str | None:
        if isinstance(self.work, Swap):
            return self.work.kind
        return "merge" if self.merge else "alter" if self.work else None

    @property
    def stored_copy(self) -> Copy:
        """The copy as the table that the step writes stores it."""
        return self.copy if isinstance(self.work, Swap) else as_stored(self.copy, self.before)

    @property
    def destination(self) -> TableName:
        """The table that the step writes, which is the route's target or its staging table."""
        return self.copy.route.target if isinstance(self.work, Swap) else written_to(self.copy, self.before)


def as_stored(copy: Copy, applied: Applied) -> Copy:
    """Return the copy as its staging table stores it while it catches up there, and otherwise unchanged."""
    return copy.as_staged if applied.replaces else copy
