"""Removes values of rows from the pipeline's own records: control tables, errors, `_cdc_status`, cascades and logs."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from threading import Event, Timer
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError
from pyspark.sql import functions as F

from lakeflow_cdc.apply.cascades.store import EffectStore
from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.context import Context
from lakeflow_cdc.control.control import Control
from lakeflow_cdc.control.retries.attempts import AttemptRecord
from lakeflow_cdc.control.runs import RunLog
from lakeflow_cdc.control.tables.names import catalog_table
from lakeflow_cdc.control.tables.old_versions import EarlierVersions
from lakeflow_cdc.lake.delta.table import DeltaSqlTable
from lakeflow_cdc.lake.leftover_files import every_row
from lakeflow_cdc.lake.locations import FolderAt
from lakeflow_cdc.lake.metadata.tables import STATUS, MetadataTables
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.schema.table import Column
from lakeflow_cdc.model.state.chunks import Chunk, CopiedChunk
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.progress import Halt
from lakeflow_cdc.model.state.route_state import RouteStates
from lakeflow_cdc.model.state.runs import Run
from lakeflow_cdc.model.text.spark_sql import text
from lakeflow_cdc.ops.erase.reach import ancestors
from lakeflow_cdc.storage.folder import Folder

# From where a reason may quote a row: its key, a value in one of Spark's errors, or the cause of a failed attempt.
# Spark SQL reads it too.
_QUOTATION = r"(?s)(?: on the row with |(?<=[A-Z]\]) [^']*'|(?<=keeps failing): |(?<=tried again): ).*"
_IN_ITS_PLACE = " (the rest may have quoted a row, and was erased)."
_PATIENCE_SECONDS = 30  # `run` takes the snapshot's turn every few seconds, to look for tables
_JOBS = ("snapshot", "apply")
_Record = TypeVar("_Record")


def unquoted(reason: str) -> str:
    return re.sub(_QUOTATION, _IN_ITS_PLACE, reason)


def unquoted_error(error: str) -> str:
    """An error that is not ours may say anything after the name of its class."""
    return re.sub(r"(?s): .*", _IN_ITS_PLACE, unquoted(error))


def without_edges(copy: Copy) -> Copy:
    """A finished copy as one chunk. The stream then replays from its earliest watermark, which converges."""
    if len(copy.chunks) < 2 or not copy.finished:
        return copy
    low = min(one.low for one in copy.chunks)
    whole = CopiedChunk(Chunk(0, None, None), copy.rows, low, copy.high, copy.replay_after, copy.read_at)
    return replace(copy, chunks=(whole,))


def needed_by_children(copy: Copy, route_states: RouteStates) -> Position | None:
    """From where on a child has yet to follow what cascades did to this copy. None if all have."""
    own = route_states[copy.route].applied
    if own and own.position < copy.high:  # until then its own steps read them all
        return Position(0, 0)
    places = [
        one.applied.position if one.applied else Position(0, 0)
        for one in route_states.values()
        # One that is stopped may resume.
        if one.rule and one.copy and copy.table in ancestors(one.copy) and (not one.halt or one.halt.kind == "stop")
    ]
    return min(places) if own and places and min(places) < own.position else None


def cascades_left(control: Control, copy: Copy, route_states: RouteStates) -> list[str]:
    folder = control.cascades / copy.id
    if folder.names() and needed_by_children(copy, route_states):
        return [f"{folder.location} keeps rows that a cascade removed, for a table that is behind. Erase again later."]
    return []


def forget_cascades(control: Control, copies: Sequence[Copy], route_states: RouteStates) -> None:
    kept = control.cascades.names()  # listed first, so that a copy which begins now is not taken for an old one
    for copy_id in set(kept) - control.copy_ids():
        (control.cascades / copy_id).remove()
    for copy in copies:
        if needed := needed_by_children(copy, route_states):
            EffectStore(control.cascades, copy).trim(needed)
        else:
            (control.cascades / copy.id).remove()


def control_limits(config: PipelineConfig) -> list[str]:
    kept = "The logs of the control tables may have keys at the edges of chunks for a day or two."
    return [kept] if config.control_database else []


@contextmanager
def control_cleared(context: Context, routes: Collection[Route]) -> Iterator[list[str]]:
    """Rewrites the records, and removes their earlier versions after the block. Gives what it had to leave.

    Apply must be held off.
    """
    config, control = context.config, context.control
    earlier, left = [], control_limits(config)
    with _snapshots_turn(control) as has_turn:
        if has_turn:
            _rewrite_copies(control, routes)
        else:
            left.append(
                "A copy is being made, so the control table keeps the keys at the edges of chunks. Erase again."
            )
        _rewrite_applied(control, routes)
        _rewrite_files(control.locks.state / "attempts", TypeAdapter(AttemptRecord), _unquoted_attempts)
        _rewrite_files(RunLog.of(config).folder, TypeAdapter(Run), _unquoted_run)
        for job in _JOBS if has_turn else _JOBS[1:]:
            if not (name := catalog_table(config, job)):
                earlier.append(EarlierVersions.of(config, job))
            elif (table := DeltaSqlTable(spark=context.lake.session, sql_name=name, place=name)).exists():
                table.purge()
    yield left
    for versions in earlier:
        versions.remove()


@contextmanager
def _snapshots_turn(control: Control) -> Iterator[bool]:
    give_up = Event()
    timer = Timer(_PATIENCE_SECONDS, give_up.set)
    timer.start()
    with ExitStack() as stack:
        try:
            held = stack.enter_context(control.locks.job("snapshot", give_up))
        finally:
            timer.cancel()
        yield held


def _rewrite_copies(control: Control, routes: Collection[Route]) -> None:
    """A copy that is recorded again takes the place of its earlier records."""
    known = {route: one for route, one in control.copies.read().items() if route in routes}
    copies = [without_edges(one.copy) for one in known.values() if one.copy]
    control.copies.record(
        begun=[_unquoted_copy(copy) for copy in copies],
        chunks=[(copy, copied) for copy in copies for copied in copy.chunks],
        halted=[(route, _unquoted_halt(one.halt)) for route, one in known.items() if one.halt],
        refused=[(route, unquoted(one.refused)) for route, one in known.items() if one.refused],
        partial=[one.copy for one in known.values() if one.copy and one.is_partial],
    )
    control.copies.trim()


def _rewrite_applied(control: Control, routes: Collection[Route]) -> None:
    """Also if no route is halted now, since a row that has been superseded may hold an earlier halt."""
    if recorded := dict(control.applied.read()):
        for route, applied in recorded.items():
            if route in routes and applied.halt:
                recorded[route] = replace(applied, halt=_unquoted_halt(applied.halt))
        control.applied.write(recorded)


def _rewrite_files(folder: Folder, kind: TypeAdapter[_Record], convert: Callable[[_Record], _Record]) -> None:
    for name in folder.names():
        with suppress(FileNotFoundError, ValidationError):  # a draft that a job is writing
            with folder.open_file(name) as file:
                record = kind.validate_json(file.read())
            if (converted := convert(record)) != record:
                folder.replace_file(name, kind.dump_json(converted))


def _unquoted_attempts(record: AttemptRecord) -> AttemptRecord:
    """Of all tables and views. One that still fails gets its cause back at its next attempt."""
    failures = record.failures.items()
    return replace(
        record, failures={key: replace(one, cause=one.cause and unquoted_error(one.cause)) for key, one in failures}
    )


def _unquoted_run(run: Run) -> Run:
    return replace(run, error=run.error and unquoted_error(run.error))


def _unquoted_halt(halt: Halt) -> Halt:
    return replace(halt, reason=unquoted(halt.reason))


def _unquoted_copy(copy: Copy) -> Copy:
    reason = copy.recopy_history.reason
    return replace(copy, recopy_history=replace(copy.recopy_history, reason=reason and unquoted(reason)))


def clear_status(context: Context, targets: Collection[TableName], folder_at: FolderAt) -> list[str]:
    """Other pipelines may write that table too, so it is touched only if a version of it may quote a row."""
    table = MetadataTables(context.config, context.lake).table(STATUS)
    if not table.exists():
        return []
    names = ", ".join(text(str(name)) for name in targets)
    quotes = f"pipeline = {text(context.config.name)} AND target IN ({names}) AND reason RLIKE {text(_QUOTATION)}"
    columns = [Column(name, "string") for name in ("pipeline", "target", "reason")]
    with context.control.locks.named("ledger"):
        rows = every_row(table, columns, folder_at)
        if (table.read() if rows is None else rows).where(F.expr(quotes)).isEmpty():
            return []
        table.update({"reason": f"REGEXP_REPLACE(reason, {text(_QUOTATION)}, {text(_IN_ITS_PLACE)})"}, quotes)
        return [f"{STATUS}: {note}" for note in table.purge()]


def clear_logs(config: PipelineConfig) -> list[str]:
    """Spark's errors quote values. A log that a job has open is appended to, so it goes on from nothing."""
    left = []
    for log in sorted((config.local_folder / "logs").glob("spark.*")):
        try:
            log.write_bytes(b"") if log.suffix == ".log" else log.unlink()
        except OSError as error:
            left.append(f"{log} may quote rows, and cannot be emptied: {error.strerror}. Empty it.")
    return left
