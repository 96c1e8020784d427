"""Verifies one route.

The lake is at or past the applied position, and each chunk is read some time later. A key that the log has not touched
in between must be equal on both sides. The other keys are skipped, since apply writes their rows anyway, but for the
values that their updates leave out. Those are compared too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from threading import Event

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from lakeflow_cdc.apply.merge import modes
from lakeflow_cdc.apply.merge.evaluation import Evaluation
from lakeflow_cdc.apply.plan.log_search import Searched, log_search
from lakeflow_cdc.context import Context
from lakeflow_cdc.lake.ownership import require_owner
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.schema.kept_columns import is_kept
from lakeflow_cdc.model.schema.target import DROPPED_PREFIX, find
from lakeflow_cdc.model.schema.text_columns import text_column, with_every_text
from lakeflow_cdc.model.state.chunks import Chunk
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.progress import Applied
from lakeflow_cdc.model.state.states import Live
from lakeflow_cdc.model.stored import stored
from lakeflow_cdc.model.text.spark_sql import quote
from lakeflow_cdc.ops.rejected_rows import count_rejected, with_rejected
from lakeflow_cdc.ops.verify import checksums, in_flight
from lakeflow_cdc.ops.verify.checksums import ID, IN_LAKE, TALLY
from lakeflow_cdc.ops.verify.results import Verified
from lakeflow_cdc.ops.verify.source_side import CHUNK, SourceSide
from lakeflow_cdc.rules.expressions import FAILING
from lakeflow_cdc.snapshot import plan
from lakeflow_cdc.snapshot.read.chunk_reader import unchanged_table
from lakeflow_cdc.sources.protocol import TableSource
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.waiting import wait_until

CATCH_UP_SECONDS = 300.0
CHANGED = "It was altered, stopped or copied again meanwhile. Verify it again."


@stored("rows unequal suspects chunks searched_to topic_offset")
@dataclass(frozen=True)
class FirstReading:
    """What the comparison of all keys has found."""

    rows: int  # in the source
    unequal: int  # keys
    suspects: int  # those of the unequal keys that the log has not wholly written up to `searched_to`
    chunks: tuple[Chunk, ...]
    searched_to: Position
    topic_offset: int = 0  # of a heartbeat at or before `searched_to`


@dataclass(frozen=True)
class Suspects:
    tallies: DataFrame  # It has checksums, and no value of a row.
    reading: FirstReading


class RouteVerifier:
    def __init__(
        self, context: Context, source: TableSource, copy: Copy, topic: Topic, while_waiting: Callable[[], None]
    ) -> None:
        """`while_waiting` is called again and again during a wait for capture."""
        self._context, self._source, self._copy = context, source, copy
        # The source may have values that need a text column which the target does not have yet.
        source_copy = replace(copy, schema=with_every_text(copy.schema, copy.rule.mask))
        self._side, self._table = (
            SourceSide(source, source_copy, context.config.hash_key),
            context.lake.table(copy.route.target),
        )
        self._log = log_search(source, source_copy, context.config.hash_key, topic, while_waiting)
        applied = self._applied()
        self._searched = Searched(applied.position, applied.topic_offset)
        require_owner(self._table, copy.owner)
        self._shape = modes.shape_in(self._table, [copy])
        values = tuple(
            column
            for column in self._shape.values
            if not column.name.startswith(DROPPED_PREFIX) and not is_kept(copy.schema, column.name)
        )
        values += tuple(
            column for column in map(text_column, source_copy.schema.texts) if not find(values, column.name)
        )
        self._compared = replace(self._shape, values=values, merged=False).rows
        source_names = {column.name.casefold() for column in copy.rule.mask.schema(copy.schema).columns}
        self._key_names = self._compared.key_names or [
            column.name for column in values if column.name.casefold() in source_names
        ]

    def find_suspects(self) -> Suspects:
        """Compare all keys, and rule out those that were changing."""
        chunks = self._chunks()
        with Evaluation() as evaluation:
            tallies = checksums.tallies(self._both_sides(evaluation, chunks), self._compared).localCheckpoint()
        [(rows,)] = tallies.select(F.sum(TALLY[1])).collect()
        count, images_show_all = 0, True
        if unequal := (suspects := tallies.where(checksums.differs())).count():
            suspects, images_show_all = self._untouched(suspects)
            count = suspects.count()
        if count and not images_show_all:
            self._wait_for_apply()
        return Suspects(
            suspects,
            FirstReading(
                rows or 0, unequal, count, tuple(chunks), self._searched.position, self._searched.topic_offset
            ),
        )

    def confirm(self, suspects: Suspects) -> Verified:
        """Read the suspects again, and report those that still differ."""
        if not suspects.reading.suspects:
            return self._result(suspects.reading, None)
        return self._result(suspects.reading, self._confirmed(suspects)[0])

    def _applied(self) -> Applied:
        """Return apply's progress on the route. Raise TableError if the route is not the live copy that it was."""
        route_state, copy = self._context.control.route_states().get(self._copy.route), self._copy
        state = route_state.current if route_state else None
        if not isinstance(state, Live) or (state.copy.id, state.copy.schema) != (copy.id, copy.schema):
            raise TableError(CHANGED)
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
        source = self._side.rows(self._context.lake.session(), chunks, readers, share)
        landed = modes.aligned(modes.current(self._stored(), self._shape), self._compared)
        source, lake = with_rejected(self._context, self._copy, evaluation, source, landed)
        lake = lake.withColumn(CHUNK, F.lit(None).cast("long"))
        sides = (
            modes.aligned(rows, self._compared, CHUNK, FAILING).withColumn(IN_LAKE, F.lit(rows is lake))
            for rows in (source, lake)
        )
        return self._identified(next(sides).union(next(sides)))

    def _identified(self, rows: DataFrame) -> DataFrame:
        return rows.withColumn(ID, checksums.checksum(self._compared, self._key_names))

    def _untouched(self, suspects: DataFrame) -> tuple[DataFrame, bool]:
        """Return the suspects that the log has not wholly written so far, and whether images show all its changes."""
        found = self._log.until_now(self._context.lake.session(), self._searched)
        self._searched, listed = found.end, in_flight.unchanged_column(found.images)
        images = self._identified(modes.aligned(found.images, self._compared, *listed))
        return in_flight.untouched(suspects, images, replace(self._shape, values=self._compared.columns, merged=False))

    def _wait_for_apply(self) -> None:
        """Wait until apply has passed the searched part of the log.

        A cascade names no row. But once it has landed, a row that it changed no longer matches its first reading.
        """
        control = self._context.control
        behind = TableError("The log holds DDL or cascades that have not landed. Let the pipeline catch up first.")

        def has_caught_up() -> bool:
            if self._applied().position >= self._searched.position:
                return True
            with control.locks.job("apply", Event(), wait=False) as apply_is_idle:
                if apply_is_idle:
                    raise behind
            control.hurry.ask()
            return False

        if not wait_until(has_caught_up, every=1, timeout=CATCH_UP_SECONDS):
            raise behind

    def _confirmed(self, suspects: Suspects) -> tuple[DataFrame, bool]:
        """Return both sides' rows of the keys that still match their first reading, reading only their chunks.

        Also return whether row images show all that the log has changed since it was last searched.
        """
        first, chunks = suspects.tallies, suspects.reading.chunks
        numbers = [number for (number,) in first.select(CHUNK).distinct().collect() if number is not None]
        with Evaluation() as evaluation:
            both = self._both_sides(evaluation, [chunks[number] for number in sorted(numbers)])
            both = both.join(first.select(ID), ID, "left_semi").localCheckpoint()
        untouched, images_show_all = self._untouched(first)
        self._applied()
        same = in_flight.at_rest(untouched).join(checksums.tallies(both, self._compared), list(TALLY), "left_semi")
        confirmed = both.join(same.select(ID), ID, "left_semi")
        if (partly := in_flight.partly_written(untouched)) is not None:
            confirmed = confirmed.unionByName(self._differing_in(partly, both), allowMissingColumns=True)
        return confirmed.localCheckpoint(), images_show_all

    def _differing_in(self, partly: DataFrame, both: DataFrame) -> DataFrame:
        """Return both sides' rows of the keys that differ in a value which their updates have left out.

        The source's row is then the lake's own with those values corrected, so that writing it moves no other value.
        """
        both = both.join(partly, ID).where(F.col(FAILING).isNull())
        corrected = modes.aligned(in_flight.corrected(both, self._compared), self._side.copy.masked, ID, CHUNK)
        with Evaluation() as evaluation:
            source, _ = with_rejected(self._context, self._copy, evaluation, corrected, corrected)
            source = modes.aligned(source, self._compared, ID, CHUNK, FAILING).withColumn(IN_LAKE, F.lit(False))
            lake = (
                both.where(F.col(IN_LAKE))
                .join(corrected.select(ID), ID, "left_semi")
                .select(*map(quote, source.columns))
            )
            sides = source.union(lake).localCheckpoint()
        differing = checksums.tallies(sides, self._compared).where(checksums.differs()).select(ID)
        return sides.join(differing, ID, "left_semi").join(partly, ID)

    def _result(self, reading: FirstReading, both: DataFrame | None) -> Verified:
        """Return the result, given both sides' rows of the keys that differ."""
        copy, differing = self._copy, 0 if both is None else both.select(ID).distinct().count()
        examples = checksums.examples(both, self._compared, self._key_names) if both is not None and differing else ()
        names = copy.table.source, str(copy.table), str(copy.route.target)
        skipped, rejected = reading.unequal - differing, count_rejected(self._context, copy)
        return Verified(*names, reading.rows, differing, examples, skipped, rejected=rejected)
