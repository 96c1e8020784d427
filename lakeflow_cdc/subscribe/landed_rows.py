"""The rows that a consumer with `start="snapshot"` gets first: one version of each landed table."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.context import Context
from lakeflow_cdc.lake.metadata.tables import CommitRow, MetadataTables
from lakeflow_cdc.model.errors import FellBehindError, LakeflowError
from lakeflow_cdc.model.log.position import Position
from lakeflow_cdc.model.names import Route, TableName
from lakeflow_cdc.model.rules.masks import least_hidden
from lakeflow_cdc.model.schema.kept_columns import without_kept
from lakeflow_cdc.model.schema.table import RESERVED_PREFIX, TEXT_PREFIX, Column, TableSchema, arrow_schema
from lakeflow_cdc.model.spark_errors import error_summary
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.route_queries import contents
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.model.state.states import Dropped, Live
from lakeflow_cdc.model.text.spark_sql import SparkSource, quote
from lakeflow_cdc.rules.routing import masks_of
from lakeflow_cdc.subscribe.decoding import ChangeDecoder
from lakeflow_cdc.topic.messages import PinnedVersion

_ROWS_PER_TASK = 100_000  # the driver holds one task's rows at a time


@dataclass(frozen=True)
class LandedRows:
    """Chooses a version of each target, and reads the rows of those versions through Spark."""

    config: PipelineConfig
    spark: SparkSource

    @cached_property
    def _context(self) -> Context:
        return Context.open(self.config, self.spark)

    def pin(self, decoder: ChangeDecoder) -> tuple[Position | None, tuple[PinnedVersion, ...]]:
        """Pin the newest versions that are all at one position of the source, and return that position with them.

        The position is None if the source has no wanted table.
        """
        route_states, routes = self._context.control.route_states(), dict[TableName, list[RouteState]]()
        for route, state in sorted(route_states.items()):
            is_wanted = route.table.source == decoder.source and decoder.wants(route.table.name)
            if is_wanted and not isinstance(state.current, Dropped):
                routes.setdefault(route.table.name, []).append(state)
        if not routes:
            return None, ()
        copies = [self._complete_copy(name, states) for name, states in routes.items()]
        targets = {copy.route.target for copy in copies}
        cut = MetadataTables(self.config, self._context.lake).latest_cut(targets, None) or {}
        rows = [row for copy in copies for row in cut.get(str(copy.route.target), ()) if row.source == decoder.source]
        if len(rows) < len(copies) or not all(map(self._has_columns_of, copies, rows)):
            raise LakeflowError("The tables have not yet stood at one position together. Let apply run, and try again.")
        position, digests = Position.of_sortable(rows[0].position), contents(route_states)
        # No cut is recorded while nothing changes, so the newest may lie further back than Kafka keeps.
        if all(digests[copy.route.target] == row.content for copy, row in zip(copies, rows, strict=True)):
            position = max(
                position, min(applied.position for copy in copies if (applied := route_states[copy.route].applied))
            )
        self._context.pins.add([row.version for row in rows], self.config.maintain.retain)
        return position, tuple(
            PinnedVersion(
                route=copy.route, version=row.version, shape=without_kept(copy.masked), time=row.complete_through
            )
            for copy, row in zip(copies, rows, strict=True)
        )

    def rows(self, pinned: PinnedVersion, skipped: int) -> Iterator[pa.RecordBatch]:
        """Yield the version's rows after the first `skipped`.

        The order is fixed, so that a count says where to resume.
        """
        try:
            for (stream,) in self._streams(pinned):
                for batch in pa.ipc.open_stream(bytes(stream)):
                    if skipped < batch.num_rows:
                        yield batch.slice(skipped)
                    skipped = max(skipped - batch.num_rows, 0)
        except LakeflowError:
            raise
        except Exception as error:  # Spark's or the store's
            cause = error_summary(str(error)).rstrip(".")
            raise FellBehindError(
                f"Version {pinned.version} of {pinned.route.target} cannot be read: {cause}. "
                "If it is older than `maintain.retain`, begin again with `restart`."
            ) from error

    def _streams(self, pinned: PinnedVersion) -> Iterable[tuple[bytes]]:
        """Return the version's current rows in order, as Arrow IPC streams."""
        from lakeflow_cdc.apply.merge import modes

        self._context.lake.session()
        copy, table = self._copy(pinned.route, pinned.shape), self._context.lake.table(pinned.route.target)
        stored = modes.rows_of(table.read(pinned.version), copy)
        # The version may have text columns that the shape does not list.
        listed = {column.name.casefold() for column in pinned.shape.columns}
        unlisted = {name.casefold(): name for name in stored.columns if name.casefold() not in listed}
        texts = [TEXT_PREFIX + column.name for column in pinned.shape.columns]
        texts = [name for name in texts if name.casefold() in unlisted]
        kept = {f"{RESERVED_PREFIX}_{index}": quote(unlisted[name.casefold()]) for index, name in enumerate(texts)}
        names = [*(quote(column.name) for column in pinned.shape.columns), *kept]
        more = (f"{column} AS {alias}" for alias, column in kept.items())
        rows = modes.aligned(modes.current(stored, copy.shape), pinned.shape, *more).select(*names)
        order = [*map(quote, pinned.shape.key_names), *kept] if pinned.shape.key else names
        rows = rows.repartitionByRange(rows.count() // _ROWS_PER_TASK + 1, *order).sortWithinPartitions(*order)
        schema = arrow_schema([*pinned.shape.columns, *(Column(name, "string") for name in texts)])

        def as_streams(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in batches:
                with pa.ipc.new_stream(sink := pa.BufferOutputStream(), schema) as writer:
                    writer.write_batch(batch.rename_columns(schema.names).cast(schema))
                yield pa.record_batch({"stream": [sink.getvalue().to_pybytes()]})

        numbered = rows.toDF(*(f"c{index}" for index in range(len(names))))
        return ((row[0],) for row in numbered.mapInArrow(as_streams, "stream binary").toLocalIterator())

    def _has_columns_of(self, copy: Copy, row: CommitRow) -> bool:
        """Return whether the version has the copy's columns, which DDL may have changed since the cut.

        A target that outlives its copies may have more columns, or wider ones.
        """
        self._context.lake.session()
        stored = self._context.lake.table(copy.route.target).read(row.version).dtypes
        present = {name.casefold(): kind for name, kind in stored if not name.startswith(RESERVED_PREFIX)}
        wanted = {
            column.name.casefold(): column.lake_type
            for column in copy.landed.columns
            if not column.name.startswith(RESERVED_PREFIX)
        }
        return wanted.keys() <= present.keys() if copy.spec.target_id else wanted == present

    def _copy(self, route: Route, schema: TableSchema) -> Copy:
        route_state = self._context.control.route_states().get(route)
        if not (route_state and route_state.copy):
            raise FellBehindError(f"The pipeline no longer has {route}. Begin again with `restart`.")
        return replace(route_state.copy, schema=schema)

    def _complete_copy(self, name: TableName, route_states: list[RouteState]) -> Copy:
        """Return the copy whose target has all of the table's rows, with columns in the same form as in its changes."""
        live = [state.copy for state in route_states if state.copy and isinstance(state.current, Live)]
        if not live:
            raise LakeflowError(
                f"{name} is {route_states[0].current.name}. Wait until it is live, or leave it out of `include`."
            )
        generated = live[0].schema.generated
        masks = [mask.with_generated(generated) for mask in masks_of(self.config, live[0].table.source, name)]
        for copy in live:
            if not copy.rule.where and all(
                copy.rule.mask.hiding(column.name) == least_hidden(masks, column.name) for column in copy.schema.columns
            ):
                return copy
        raise LakeflowError(
            f"No target of {name} has all the rows and columns that its changes have. "
            "Give it one with no `where`, or leave it out of `include`."
        )
