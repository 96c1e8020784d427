"""The step that swaps a new copy into its target."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache, cached_property, reduce
from itertools import product
from typing import NoReturn

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from lakeflow_cdc.apply.merge import modes
from lakeflow_cdc.apply.merge.evaluation import Evaluation
from lakeflow_cdc.apply.merge.rejects import Rejects
from lakeflow_cdc.apply.read.decode import union
from lakeflow_cdc.apply.schema import shared_target
from lakeflow_cdc.apply.steps import Step
from lakeflow_cdc.apply.write.difference import merge_difference
from lakeflow_cdc.apply.write.kept_values import with_kept_values
from lakeflow_cdc.apply.write.rejects import end_swap
from lakeflow_cdc.apply.write.target import TargetWriter
from lakeflow_cdc.lake.files.edits import NeedsSparkError
from lakeflow_cdc.lake.move import move, staged_files
from lakeflow_cdc.lake.ownership import require_free, require_owner
from lakeflow_cdc.model.errors import OutdatedError, TableError
from lakeflow_cdc.model.schema.table import Column
from lakeflow_cdc.model.schema.target import (
    DROPPED_PREFIX,
    SOURCE,
    Shape,
    clashes,
    find,
    key_mismatch,
    type_mismatch,
    united,
)
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.states import Dropped
from lakeflow_cdc.model.text.spark_sql import quote
from lakeflow_cdc.telemetry.logs import log


class Swapper(TargetWriter):
    """Takes the rows of finished copies from their staging tables into one target."""

    def swap(self) -> None:
        """Replace the routes' rows in the target with the rows of their staging tables."""
        self._rejects.attempt(self._swap)
        end_swap(self.context, self.steps, self._rejects)

    @cached_property
    def _rejects(self) -> Rejects:
        return Rejects(self.context, self.steps)

    def _swap(self) -> None:
        copy, table, copies = self._copy, self._table, [step.copy for step in self.steps]
        require_free(table, *(owner for new in copies for owner in new.owners))
        for name, owner in {new.chunk_table: new.chunk_owner for new in copies}.items():
            require_owner(self.context.lake.table(name), owner)
        if copy.recopy_history.compares:
            with Evaluation() as evaluation:
                merge_difference(table, copy, self._staged(evaluation, copy.shape))
            return
        self._require_mergeable(copies)
        is_ours = table.owner() == copy.owner
        has_rows = any(state.has_target_rows for state in self._siblings) or any(
            new.recopy_history.continues for new in copies
        )
        if has_rows and not is_ours:
            raise OutdatedError("Its table in the lake was removed.")
        if is_ours and copy.spec.target_id and (damage := table.damage(with_spark=True)):
            self._give_up(damage)
        if (has_rows or not table.exists()) and self._move(copies, self._stored_shape().values if has_rows else ()):
            log.debug("%s has taken its staged rows by the fast path", copy.route.target)
        elif is_ours and copy.spec.target_id and (has_rows or not table.read().isEmpty()):
            self._add_difference(copies)
        else:
            self._create(copies, self._stored_shape().values if is_ours and copy.spec.target_id else ())
        if any(new.recopy_history.purges for new in copies):
            log.info("%s hides more than it did, so its earlier versions are removed", copy.route.target)
            for left in table.purge():
                log.warning("%s: %s", copy.route.target, left)

    def _give_up(self, damage: str) -> NoReturn:
        """Drop a target that cannot be read, so that each route is copied again, unless that would lose rows."""
        copies = [*(step.copy for step in self.steps), *(state.copy for state in self._siblings if state.copy)]
        is_only_here = any(copy.rule.keeps_history or copy.table.source in self.context.config.feeds for copy in copies)
        if is_only_here or any(isinstance(state.current, Dropped) for state in self._siblings):
            raise TableError(
                f"Its target cannot be read, and has rows that no copy can bring back. {damage} "
                f"Restore that, or remove {self._table.display_name} to start over without them, and run `resume`."
            )
        self._table.drop()
        raise OutdatedError(f"Its table in the lake was damaged. {damage}")

    def _require_mergeable(self, copies: Sequence[Copy]) -> None:
        """Raise unless the copies can share a target. DDL may have changed one of them in its staging table."""
        shapes = {
            copy.landed.columns: copy for copy in (*copies, *(state.copy for state in self._siblings if state.copy))
        }
        for new, sibling in product(copies, shapes.values()):
            if mismatch := key_mismatch(new.landed, sibling.landed) or type_mismatch(
                new.landed.columns, sibling.landed.columns
            ):
                raise TableError(
                    f"It cannot be merged with {sibling.route.label}: {mismatch}. Make them agree, and run `resume`."
                )

    def _move(self, copies: Sequence[Copy], stored: Sequence[Column]) -> bool:
        """Add the staged rows by the fast path, and create the target if it is missing. Return whether that worked."""
        keeps_history = self._copy.rule.keeps_history
        if any(clashes(copy.landed.columns, stored) for copy in copies) or (keeps_history and stored):
            return False
        marked = [
            (step.copy, modes.begun_values(*_mark_of_copy(step), step.copy) if keeps_history else ())
            for step in self.steps
        ]
        schema, table = self._united(copies, stored).stored, self._table
        try:
            staged = staged_files(self.context.lake, marked, schema)
            if reason := table.why_spark(schema, self._layout, merges=True):
                raise NeedsSparkError(reason)
            if not stored:
                table.create(schema, self._copy.owner, self._layout)
            elif not table.is_arranged_as(self._layout):
                raise NeedsSparkError("Its target is to be arranged anew.")
            move(self.context.lake, staged, table, schema)
        except NeedsSparkError as error:
            log.debug("%s takes its staged rows through Spark. %s", self._copy.route.target, error)
            return False
        return True

    def _create(self, copies: Sequence[Copy], stored: Sequence[Column]) -> None:
        """Fill the target from the staging tables. `stored` are the columns that it has for routes with no rows."""
        shape = self._united(
            copies,
            [
                column
                for column in stored
                if find(self._used_by_others, column.name) and not clashes([column], self._used_by_others)
            ],
        )
        with Evaluation() as evaluation:
            rows = self._staged(evaluation, shape)
            size = sum(self.context.lake.table(name).size() or 0 for name in {copy.chunk_table for copy in copies})
            self._table.replace_with(
                modes.begun(rows, shape, copies), shape.stored, self._copy.owner, self._layout, size
            )

    def _add_difference(self, copies: Sequence[Copy]) -> None:
        """Give the target the copies' columns, and merge in the difference between its rows and the staged rows."""
        table, new_columns = self._table, [column for copy in copies for column in copy.landed.columns]
        self._reshape(shared_target.making_way(self._stored_shape(), new_columns))
        shape = self._united(copies, self._stored_shape().values)
        self._reshape(shared_target.conforming(self._stored_shape(), shape))
        for copy in (copy for copy in copies if copy.rule.keeps_history and copy.recopy_history.continues):
            shape = shape.holding(table.columns())
            self._update_rows(
                shape, copy, shared_target.row_update(shape.values, shape.values, {}, {}, self._lost(copy, shape))
            )
        shape = shape.holding(table.columns())
        with Evaluation() as evaluation:
            self._merge_difference(self._staged(evaluation, shape), shape, [_mark_of_copy(step) for step in self.steps])
        self._prune(shape, new_columns)
        if not table.is_arranged_as(self._layout):
            shape = shape.holding(table.columns())
            rows = table.read(table.version())
            table.replace_with(rows, shape.stored, self._copy.owner, self._layout, table.size() or 0)
        table.settle(shape.holding(table.columns()).stored, self._layout)

    def _staged(self, evaluation: Evaluation, shape: Shape) -> DataFrame:
        """Return the rows of the staging tables, with their rules applied, in the target's columns."""
        read, frames = cache(lambda name: self.context.lake.table(name).read()), []
        alike: dict[object, list[Step]] = {}  # The shards of one staging table have the same rule.
        for step in self.steps:
            mark = _mark_of_copy(step) if step.copy.rule.keeps_history else None
            alike.setdefault((step.copy.chunk_table, mark), []).append(step)
        for steps in alike.values():
            copy = steps[0].copy
            rows = modes.rows_of(read(copy.chunk_table), *(step.copy.as_staged for step in steps))
            rows = self._rejects.sift_copy(evaluation, rows, steps)
            if copy.rule.keeps_history:
                rows = modes.marked(rows, *_mark_of_copy(steps[0]))
            labelled = rows if copy.spec.staging_id else rows.withColumn(SOURCE, F.lit(copy.label))
            frames.append(with_kept_values(modes.aligned(labelled, shape.rows), self._table, copy, shape))
        return union(frames)

    def _united(self, copies: Sequence[Copy], stored: Sequence[Column]) -> Shape:
        values = reduce(lambda columns, copy: united(copy.landed.columns, columns), copies, tuple(stored))
        return modes.keyed_for(replace(self._copy.shape, values=values), copies)

    def _lost(self, copy: Copy, shape: Shape) -> list[str]:
        """Return the columns that the copy no longer has, in which its stored rows hold values."""
        unused = (column.name for column in shape.values if not shared_target.is_used(column.name, copy.landed.columns))
        if not (names := [name for name in unused if not name.startswith(DROPPED_PREFIX)]):
            return []
        [counts] = modes.rows_of(self._table.read(), copy).select(*(F.count(quote(name)) for name in names)).collect()
        return [name for name, count in zip(names, counts, strict=True) if count]


def _mark_of_copy(step: Step) -> tuple[str, datetime | None]:
    """Return the position and time of a copy's rows. Two copies can share a position, so the copy's number is added."""
    times = filter(None, (step.copy.read_at, step.before.complete_through))
    return f"{step.before.position.sortable}:{step.copy.number:010}", max(times, default=step.copy.began_at)
