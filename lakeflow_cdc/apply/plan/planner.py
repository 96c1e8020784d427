"""Decides, from headers alone, what a route does next and where that leaves the route."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lakeflow_cdc.apply.plan.faults import MISSING, fault_at
from lakeflow_cdc.apply.plan.foreign_keys import ForeignKeyGraph, Span
from lakeflow_cdc.apply.read.header_index import HeaderIndex, Visit
from lakeflow_cdc.apply.schema.policy import altered, halt_for_approval, halt_for_schema_change
from lakeflow_cdc.apply.steps import Merge, MessageRefs, Step, Swap, as_stored
from lakeflow_cdc.model.log.bounds import Bounds, reaches_an_end, widest
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.log.schema_change import SchemaChange
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.schema.table import TableSchema
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.progress import Applied, Halt, as_applied
from lakeflow_cdc.topic.messages import Heartbeat, ParentChangesHeader, RowsHeader, SchemaChangeHeader

_PARENT_CHANGES_PER_STEP = 100_000  # One task holds them all, with the rows that they reach.

_Wanted = tuple[int, RowsHeader | ParentChangesHeader]  # a message's offset and header
_Rows = tuple[int, RowsHeader]


@dataclass(frozen=True)
class _MessageGroup:
    """What one group of messages holds for one table, with the heartbeat that ends the group and its offset."""

    wanted: Sequence[_Wanted]
    schema_change: SchemaChange | None
    offset: int
    heartbeat: Heartbeat
    # If the group is a transaction that empties the table, each TRUNCATE, by how many of `wanted` come before it.
    truncates: Mapping[int, SchemaChange] = field(default_factory=dict)

    def ending_at(self, position: Position, applied: Applied) -> "_MessageGroup":
        """Return the group with an earlier end. No heartbeat lies there, so reading resumes where it did before."""
        heartbeat = self.heartbeat.model_copy(update={"position": position})
        return replace(self, offset=applied.topic_offset, heartbeat=heartbeat)


@dataclass(frozen=True)
class _StepLoad:
    """The totals of the messages that a step has taken so far."""

    bytes: int = 0
    parent_changes: int = 0
    through: frozenset[TableName] = frozenset()  # the parents that must already have reached the step's end
    may_collide: bool = False

    def adding(self, wanted: Sequence[_Wanted], schema: TableSchema, graph: ForeignKeyGraph) -> "_StepLoad":
        if not wanted:
            return self
        rows = [header for _, header in wanted if isinstance(header, RowsHeader)]
        parent_changes = [header for _, header in wanted if isinstance(header, ParentChangesHeader)]
        return _StepLoad(
            self.bytes + sum(header.bytes for _, header in wanted),
            self.parent_changes + sum(header.rows for header in parent_changes),
            self.through.union(*(graph.passes_through(header.cause) for header in parent_changes)),
            self.may_collide or any(keys_may_collide(schema, header.bounds) for header in rows),
        )


@dataclass(frozen=True)
class _StepLimits:
    """The limits on where a table's next step may end."""

    earliest: Position
    copied_to: Position  # the copy's largest high watermark
    is_repeated: bool  # whether an earlier attempt at the step has fixed its end
    limit: Position | None  # where pacing or a missed cut stops the route
    history_from: Position | None  # Each change from here on belongs to the target's history, and not to the copy.
    max_bytes: int
    parents: Mapping[TableName, Position]  # how far each ancestor has come

    @property
    def marks(self) -> list[Position]:
        """The positions around which the walk must keep the heartbeats."""
        return [*filter(None, (self.earliest, self.copied_to, self.limit, self.history_from)), *self.parents.values()]

    def clipped(self, group: _MessageGroup, applied: Applied) -> _MessageGroup:
        """Return the group, made to end at `history_from` if it would pass that position."""
        if not self.history_from or group.heartbeat.position <= self.history_from:
            return group
        return group.ending_at(self.history_from, applied)

    def is_too_early(self, end: Position, load: _StepLoad) -> bool:
        """Return whether the step may not end at `end` yet.

        If keys may collide, the step needs all the changes from the time of the copy. Only with all of them can it
        distinguish a second row with some key from the copied row.
        """
        return end < self.earliest or (load.may_collide and not self.is_repeated and end < self.copied_to)

    def is_full(self, load: _StepLoad) -> bool:
        return load.bytes > self.max_bytes or load.parent_changes > _PARENT_CHANGES_PER_STEP

    def passes_a_parent(self, end: Position, load: _StepLoad) -> bool:
        return any(end > self.parents[name] for name in load.through)


def next_step(
    copy: Copy,
    applied: Applied,
    index: HeaderIndex,
    max_bytes: int,
    spans: Mapping[TableName, Span],
    limit: Position | None = None,
    approvals: Container[str] = (),
) -> Step | None:
    """Return the route's next step, or None if there is nothing to do.

    A step ends at a heartbeat, so it never holds part of a transaction. It does not pass `limit`, unless it is being
    repeated. `index` must reach as far back as the topic has any message for this table. `approvals` are those of
    the copy's schema changes.
    """
    swap_at = applied.replaces and max(copy.high, applied.replaces)
    if swap_at and applied.position >= swap_at and not applied.merging_to:
        return Step(copy, applied, replace(applied, replaces=None, changed=applied.position), Swap())
    start = index.entry(applied.position)
    if start is None:
        return Step(copy, applied, replace(applied, halt=MISSING))
    graph = ForeignKeyGraph(as_stored(copy, applied), applied.position, spans)
    limits = _StepLimits(
        earliest=_earliest_end(copy, applied),
        copied_to=copy.high,
        is_repeated=bool(applied.merging_to),
        limit=None if applied.merging_to else limit,
        history_from=swap_at if copy.rule.keeps_history else None,
        max_bytes=max_bytes,
        parents={name: spans[name].end for name in copy.schema.ancestors if name in spans},
    )
    visits = index.walk(start, [copy.table.name, *graph.causes], limits.marks)
    groups = _message_groups(copy, applied, visits, graph)
    if swap_at and (copy.spec.staging_id or copy.recopy_history.compares or copy.rule.keeps_history):
        groups = _before_later_ddl(groups, swap_at, applied)
    return _longest_step(copy, applied, groups, limits, graph, approvals)


def _before_later_ddl(
    groups: Iterable[_MessageGroup | Halt], swap_at: Position, applied: Applied
) -> Iterator[_MessageGroup | Halt]:
    """End the groups short of a schema change that can wait for the swap.

    Not every staging table can follow one, and none keeps the history of one.
    """
    reached = applied.position
    for group in groups:
        if isinstance(group, _MessageGroup):
            if group.schema_change and group.schema_change.position >= swap_at:
                if reached < swap_at:
                    earlier = () if group.truncates else group.wanted  # A TRUNCATE's rows are at its own position.
                    yield _MessageGroup(earlier, None, group.offset, group.heartbeat).ending_at(swap_at, applied)
                return
            reached = group.heartbeat.position
        yield group


def _earliest_end(copy: Copy, applied: Applied) -> Position:
    """Return the earliest position at which the step may end.

    A merge may have been committed just before a crash, so an unfinished merge is repeated to the same end.
    """
    # A cascade may make two keys equal, so the reason in `is_too_early` holds for cascades too.
    is_judged_whole = bool(copy.schema.foreign_keys) and keys_may_collide(copy.schema, {})
    return applied.merging_to or (max(applied.position, copy.high) if is_judged_whole else applied.position)


def _message_groups(
    copy: Copy, applied: Applied, visits: Iterable[Visit], graph: ForeignKeyGraph
) -> Iterator[_MessageGroup | Halt]:
    """Yield what each group of messages holds for the table. At a fault, yield its halt and end."""
    reached, wanted, schema_change = applied.position, list[_Wanted](), None
    truncates: dict[int, SchemaChange] = {}
    for message, passed, follows in visits:
        header, reached = message.header, max(reached, passed) if passed else reached
        if fault := fault_at(header, follows, copy, reached) or graph.fault(header):
            yield fault
            return
        if isinstance(header, Heartbeat):
            yield _MessageGroup(wanted, schema_change, message.offset, header, truncates)
            reached, wanted, schema_change, truncates = max(reached, header.position), [], None, {}
        elif isinstance(header, SchemaChangeHeader) and _is_due(header.schema_change, copy, reached):
            schema_change = header.schema_change
            if schema_change.empties:
                truncates.setdefault(len(wanted), schema_change)  # Another that follows at once finds no row.
        elif isinstance(header, RowsHeader | ParentChangesHeader) and _is_wanted(header, copy, applied, graph):
            wanted.append((message.offset, header))


def _longest_step(
    copy: Copy,
    applied: Applied,
    groups: Iterable[_MessageGroup | Halt],
    limits: _StepLimits,
    graph: ForeignKeyGraph,
    approvals: Container[str],
) -> Step | None:
    """Return the longest step that the limits allow.

    The changes before a fault or a schema change are a step of their own. The next step then starts at that fault or
    schema change.
    """
    wanted, load = list[_Wanted](), _StepLoad()
    last, taken = None, 0  # the last group at which the step may end, and the length of `wanted` there
    for group in groups:
        if isinstance(group, Halt):
            if taken:
                break
            return Step(copy, applied, replace(applied, halt=group))
        if (group.schema_change and taken) or (limits.limit and group.heartbeat.position > limits.limit):
            break
        if group.schema_change and wanted and not group.schema_change.empties:  # No step may end between the two.
            return Step(copy, applied, replace(applied, halt=Halt("recopy", "DDL changed it during its copy.")))
        if group.schema_change:
            return _schema_change_step(copy, applied, group, group.schema_change, approvals)
        load = load.adding(group.wanted, copy.schema, graph)
        group = limits.clipped(group, applied)
        wanted += group.wanted
        if limits.is_too_early(end := group.heartbeat.position, load):
            continue
        if not taken and (pause_id := graph.pause_before(end, load.through)):
            return Step(copy, applied, replace(applied, waits_for=pause_id))
        if (taken and limits.is_full(load)) or limits.passes_a_parent(end, load):
            break
        last, taken = group, len(wanted)
        if limits.is_repeated or end == limits.history_from:
            break
    if not last:
        return None
    del wanted[taken:]
    return _step_to(*_widened(copy, applied, wanted), last.offset, last.heartbeat, _merge_of(wanted, graph))


def _widened(copy: Copy, applied: Applied, wanted: Sequence[_Wanted]) -> tuple[Copy, Applied]:
    """Return the copy and its progress with the text columns that the rows need.

    Those columns are recorded with the step's intent, and the merge adds them to the table.
    """
    texts = [name for _, header in wanted if isinstance(header, RowsHeader) for name in header.texts]
    wider = copy.with_texts(texts) if texts else copy
    return (
        (copy, applied) if wider.schema.texts == copy.schema.texts else (wider, replace(applied, schema=wider.schema))
    )


def keys_may_collide(schema: TableSchema, bounds: Bounds) -> bool:
    """Return whether two rows may have the same key. A key column that holds NULL has no bounds."""
    nulls = any(part.nullable and part.name not in bounds for part in schema.key)
    endless = (part.name for part in schema.key if part.has_infinities and part.name in bounds)
    infinities = any(reaches_an_end(bounds[name], schema.lake_type(name)) for name in endless)
    return bool(schema.key) and (nulls or infinities or not schema.key_is_enforced)


def _is_wanted(header: RowsHeader | ParentChangesHeader, copy: Copy, applied: Applied, graph: ForeignKeyGraph) -> bool:
    concerns = header.table == copy.table.name if isinstance(header, RowsHeader) else graph.concerns(header.cause)
    return concerns and header.last >= applied.position


def _is_due(schema_change: SchemaChange, copy: Copy, reached: Position) -> bool:
    return (
        schema_change.table == copy.table.name
        and schema_change.position >= reached
        and schema_change.affects(copy.schema)
    )


def _schema_change_step(
    copy: Copy, applied: Applied, group: _MessageGroup, schema_change: SchemaChange, approvals: Container[str]
) -> Step | None:
    """Return the step that follows a schema change, or that halts the route if it cannot follow."""
    if halt := halt_for_schema_change(copy, schema_change):
        return Step(copy, applied, replace(applied, halt=halt))
    if not applied.merging_to and (halt := halt_for_approval(copy, schema_change, approvals)):
        return Step(copy, applied, replace(applied, halt=halt))
    # Once the table is emptied, every later change counts, whatever the chunks held.
    emptied_at = (
        schema_change.position if schema_change.empties and schema_change.position < copy.high else applied.emptied_at
    )
    offset, end = group.offset, group.heartbeat
    rows, truncates = _with_truncates(as_stored(copy, applied), group)
    if rows:
        copy, applied = _widened(copy, applied, rows)
        after = replace(applied, emptied_at=emptied_at, changed=end.position)
        copy = as_applied(copy, after)
        return Step(copy, applied, _moved(copy, after, offset, end), replace(_merge_of_rows(rows), truncates=truncates))
    after = replace(
        applied,
        schema=altered(copy, schema_change).schema if schema_change.schema else applied.schema,
        emptied_at=emptied_at,
        changed=end.position,
        mask=copy.rule.mask,
    )
    return Step(copy, applied, _moved(as_applied(copy, after), after, offset, end), schema_change)


def _with_truncates(stored: Copy, group: _MessageGroup) -> tuple[list[_Rows], tuple[SchemaChange, ...]]:
    """Return the rows that must be merged in one commit with the group's TRUNCATEs, and those TRUNCATEs.

    What came before the last TRUNCATE counts only where the table shows rows that no commit of the source had.
    """
    if not group.truncates:
        return [], ()
    start = 0 if stored.rule.keeps_every_row else max(group.truncates)
    rows = [(offset, header) for offset, header in group.wanted[start:] if isinstance(header, RowsHeader)]
    return rows, tuple(truncate for count, truncate in group.truncates.items() if count >= start)


def _merge_of_rows(rows: Sequence[_Rows]) -> Merge:
    lacking = frozenset(header.lacking for _, header in rows if header.lacking)
    return Merge(MessageRefs.of(rows), widest(header.bounds for _, header in rows), lacking=lacking)


def _moved(copy: Copy, applied: Applied, offset: int, end: Heartbeat) -> Applied:
    """Return the route's progress once it has reached the heartbeat `end`."""
    through = applied.complete_through
    held_back = next((reason for reason, names in end.held_back.items() if copy.table.name in names), None)
    if end.position >= copy.high and not applied.replaces and not held_back:
        through = max(end.complete_through, through or end.complete_through)
    moved = replace(applied, position=end.position, topic_offset=offset, complete_through=through)
    return replace(
        moved, merging_to=None, merging_from=None, postponed=0, halt=None, waits_for=None, held_back=held_back
    )


def _step_to(copy: Copy, applied: Applied, offset: int, end: Heartbeat, merge: Merge | None) -> Step | None:
    after = _moved(copy, replace(applied, changed=end.position) if merge else applied, offset, end)
    return None if after == applied and not merge else Step(copy, applied, after, merge)


def _merge_of(wanted: Sequence[_Wanted], graph: ForeignKeyGraph) -> Merge | None:
    rows = [(offset, header) for offset, header in wanted if isinstance(header, RowsHeader)]
    parent_changes = [(offset, header) for offset, header in wanted if isinstance(header, ParentChangesHeader)]
    if not parent_changes:
        return _merge_of_rows(rows) if rows else None
    causes = {header.cause for _, header in parent_changes}
    direct = {
        cause: MessageRefs.of([pair for pair in parent_changes if pair[1].cause == cause])
        for cause in causes & graph.direct
    }
    return Merge(MessageRefs.of(rows), {}, direct, graph.copies_passed(causes))
