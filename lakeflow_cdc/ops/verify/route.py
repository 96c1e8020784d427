"""Verifies one route.

The lake is at or past the applied position, and each chunk is read some time later. A key that the log has not touched
in between must be equal on both sides. The other keys are skipped, since apply writes their rows whole anyway.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from threading import Event

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from lakeflow_cdc.apply.merge import keyless, modes
from lakeflow_cdc.apply.merge.evaluation import Evaluation
from lakeflow_cdc.context import Context
from lakeflow_cdc.lake.metadata.tables import epoch_micros
from lakeflow_cdc.lake.ownership import require_owner
from lakeflow_cdc.lake.text_columns import add_text_columns
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.segment import DELETE
from lakeflow_cdc.model.schema.table import OP
from lakeflow_cdc.model.schema.target import DROPPED_PREFIX, SOURCE, find
from lakeflow_cdc.model.schema.text_columns import text_column, texts_among, with_every_text
from lakeflow_cdc.model.state.chunks import Chunk
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.progress import Applied, as_applied
from lakeflow_cdc.model.state.states import Live
from lakeflow_cdc.model.text.spark_sql import quote
from lakeflow_cdc.ops.exclusive import between_batches
from lakeflow_cdc.ops.verify import checksums
from lakeflow_cdc.ops.verify.checksums import ID, IN_LAKE, TALLY
from lakeflow_cdc.ops.verify.results import Verified
from lakeflow_cdc.ops.verify.source_side import CHUNK, SourceSide
from lakeflow_cdc.snapshot import plan
from lakeflow_cdc.snapshot.read.chunk_reader import unchanged_table
from lakeflow_cdc.sources.protocol import TableSource
from lakeflow_cdc.waiting import wait_until

CATCH_UP_SECONDS = 300.0


class RouteVerifier:
    def __init__(self, context: Context, source: TableSource, copy: Copy) -> None:
        self._context, self._source, self._copy = context, source, copy
        # The source may have values that need a text column which the target does not have yet.
        source_copy = replace(copy, schema=with_every_text(copy.schema, copy.rule.mask))
        self._side, self._table = (
            SourceSide(source, source_copy, context.config.hash_key),
            context.lake.table(copy.route.target),
        )
        self._searched_to = self._applied().position
        require_owner(self._table, copy.owner)
        self._shape = modes.shape_in(self._table, [copy])
        values = tuple(column for column in self._shape.values if not column.name.startswith(DROPPED_PREFIX))
        values += tuple(
            column for column in map(text_column, source_copy.schema.texts) if not find(values, column.name)
        )
        self._compared = replace(self._shape, values=values, merged=False).rows
        source_names = {column.name.casefold() for column in copy.rule.mask.schema(copy.schema).columns}
        self._key_names = self._compared.key_names or [
            column.name for column in values if column.name.casefold() in source_names
        ]

    def verify(self, repair: bool) -> Verified:
        """Compare all keys, rule out those that were changing, and read the rest again to confirm them."""
        copy, chunks = self._copy, self._chunks()
        with Evaluation() as evaluation:
            tallies = checksums.tallies(self._both_sides(evaluation, chunks), self._compared).localCheckpoint()
        [(rows,)] = tallies.select(F.sum(TALLY[1])).collect()
        result = Verified(copy.table.source, str(copy.table), str(copy.route.target), rows or 0)
        if not (unequal := (suspects := tallies.where(checksums.differs())).count()):
            return result
        suspects, images_show_all = self._untouched(suspects)
        if suspects.isEmpty():
            return replace(result, in_flight=unequal)
        if not images_show_all:
            self._wait_for_apply()
        if not repair:
            return self._with_differences(result, self._confirmed(suspects, chunks), unequal)
        with between_batches(self._context, [copy.route.target]):
            both = self._confirmed(suspects, chunks)
            if (result := self._with_differences(result, both, unequal)).differing:
                self._context.control.requests.record([(copy, "repair")])
                with self._context.control.locks.table(copy.route.target):
                    self._repair(both)
        return replace(result, repaired=bool(result.differing))

    def _applied(self) -> Applied:
        """Return apply's progress on the route. Raise TableError if the route is not the live copy that it was."""
        route_state, copy = self._context.control.route_states().get(self._copy.route), self._copy
        state = route_state.current if route_state else None
        if not isinstance(state, Live) or (state.copy.id, state.copy.schema) != (copy.id, copy.schema):
            raise TableError("It was altered, stopped or copied again meanwhile. Verify it again.")
        return state.applied

    def _chunks(self) -> list[Chunk]:
        name = self._copy.table.name
        with self._source.connect() as session:
            rows = plan.rows_per_chunk(self._context.config, session.size(name))
            boundaries = unchanged_table(session, name, self._copy.schema).boundaries(None, rows)
            return list(plan.remaining_chunks(replace(self._copy, chunks=()), boundaries))

    def _stored(self) -> DataFrame:
        """Return the route's rows in the target's current version, which is pinned for a day."""
        self._context.pins.add([version := self._table.version()], timedelta(days=1))
        return modes.rows_of(self._table.read(version), self._copy)

    def _both_sides(self, evaluation: Evaluation, chunks: Sequence[Chunk]) -> DataFrame:
        """Return the source's rows of those chunks together with the lake's current rows, each with its key's hash."""
        readers = max(min(plan.readers_of(self._context.config), len(chunks)), 1)
        share = plan.share_of_rate(self._context.config, readers)
        source = evaluation.of(self._side.rows(self._context.lake.session(), chunks, readers, share), self._copy)
        lake = modes.current(self._stored(), self._shape).withColumn(CHUNK, F.lit(None).cast("long"))
        sides = (
            modes.aligned(rows, self._compared, CHUNK).withColumn(IN_LAKE, F.lit(rows is lake))
            for rows in (source, lake)
        )
        return self._identified(next(sides).union(next(sides)))

    def _identified(self, rows: DataFrame) -> DataFrame:
        return rows.withColumn(ID, checksums.checksum(self._compared, self._key_names))

    def _untouched(self, suspects: DataFrame) -> tuple[DataFrame, bool]:
        """Return the suspects that the log has not changed so far, and whether row images show all its changes."""
        with self._source.connect() as session:
            start, self._searched_to = self._searched_to, session.position()
            if start < session.oldest_position():
                raise TableError("It is further behind than the source's log reaches. Let the pipeline catch up first.")
        changes = modes.aligned(
            self._side.changes(self._context.lake.session(), start, self._searched_to), self._compared
        )
        touched = (
            self._identified(changes)
            .select(F.when(F.col(OP).isNotNull(), F.col(ID)).alias(ID))
            .distinct()
            .localCheckpoint()
        )
        return suspects.join(touched, ID, "left_anti").localCheckpoint(), touched.where(F.col(ID).isNull()).isEmpty()

    def _wait_for_apply(self) -> None:
        """Wait until apply has passed the searched part of the log.

        A cascade names no row. But once it has landed, a row that it changed no longer matches its first reading.
        """
        control = self._context.control
        behind = TableError("The log holds DDL or cascades that have not landed. Let the pipeline catch up first.")

        def has_caught_up() -> bool:
            if self._applied().position >= self._searched_to:
                return True
            with control.locks.job("apply", Event(), wait=False) as apply_is_idle:
                if apply_is_idle:
                    raise behind
            control.hurry.ask()
            return False

        if not wait_until(has_caught_up, every=1, timeout=CATCH_UP_SECONDS):
            raise behind

    def _confirmed(self, suspects: DataFrame, chunks: Sequence[Chunk]) -> DataFrame:
        """Return both sides' rows of the keys that still match their first reading.

        Only their chunks are read again.
        """
        numbers = [number for (number,) in suspects.select(CHUNK).distinct().collect() if number is not None]
        with Evaluation() as evaluation:
            both = self._both_sides(evaluation, [chunks[number] for number in sorted(numbers)])
            both = both.join(suspects.select(ID), ID, "left_semi").localCheckpoint()
        same, _ = self._untouched(checksums.tallies(both, self._compared).join(suspects, list(TALLY), "left_semi"))
        self._applied()
        return both.join(same.select(ID), ID, "left_semi").localCheckpoint()

    def _with_differences(self, result: Verified, both: DataFrame, unequal: int) -> Verified:
        differing = both.select(ID).distinct().count()
        examples = checksums.examples(both, self._compared, self._key_names)
        return replace(result, differing=differing, examples=examples, in_flight=unequal - differing)

    def _repair(self, both: DataFrame) -> None:
        self._require_distinct_keys(both.where(~F.col(IN_LAKE)))
        self._shape = modes.shape_in(self._table, [self._widened(both.where(~F.col(IN_LAKE)))])
        shape, applied, copy = self._shape, self._applied(), self._copy
        both = both.withColumn(SOURCE, F.lit(copy.label))
        source, lake = (modes.aligned(both.where(F.col(IN_LAKE) == side), shape.rows) for side in (False, True))
        if shape.key:
            self._remove_duplicates(lake)
            lake = modes.aligned(
                keyless.having(modes.current(self._stored(), shape), lake, shape.rows.key_names), shape.rows
            )
        # This position sorts after all that has been applied, after the copy, and before the next change.
        position = f"{applied.position.sortable}:{copy.number:010}:{epoch_micros(datetime.now(UTC))}"
        changes = modes.marked(modes.difference(lake, source, shape), position, applied.complete_through)
        rows = modes.rows_to_merge(
            changes.localCheckpoint(), modes.aligned(self._stored(), shape.stored), shape, whole=True
        )
        self._table.merge(rows, shape.stored, {}, deletes=shape.mode == "mirror")

    def _require_distinct_keys(self, source: DataFrame) -> None:
        names = self._compared.key_names
        if (
            names
            and not source.groupBy(*map(quote, names)).agg(F.count("*").alias(CHUNK)).where(f"{CHUNK} > 1").isEmpty()
        ):
            raise keyless.doubled_key(names)

    def _widened(self, source: DataFrame) -> Copy:
        """Add the text columns that these rows need to the target, and record them for apply, which is waiting."""
        applied, names = self._applied(), texts_among(source.columns)
        copy = as_applied(self._copy, applied)
        [counts] = (
            source.select(*(F.count(quote(text_column(name).name)) for name in names)).collect() if names else [()]
        )
        wider = copy.with_texts(name for name, count in zip(names, counts, strict=True) if count)
        if wider.schema.texts != copy.schema.texts:
            add_text_columns(self._table, wider.masked)
            applied_log = self._context.control.applied
            applied_log.write({**applied_log.read(), copy.route: replace(applied, schema=wider.schema)})
        return wider

    def _remove_duplicates(self, keys: DataFrame) -> None:
        """Keep one row of each key. A MERGE cannot remove one of two rows with one key, so both go and one returns."""
        stored, names = self._shape.stored, self._shape.stored.key_names
        rows = modes.aligned(keyless.having(self._stored(), keys, self._shape.rows.key_names), stored)
        doubled = rows.groupBy(*map(quote, names)).agg(F.count("*").alias("_cdc_count")).where("_cdc_count > 1")
        if not (kept := keyless.having(rows, doubled, names).dropDuplicates(names).localCheckpoint()).isEmpty():
            self._table.merge(kept.withColumn(OP, F.lit(DELETE)), stored, {})
            self._table.merge(kept, stored, {}, deletes=False)
