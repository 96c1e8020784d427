"""`verify --repair`: apply confirms the suspects that the command has found, and corrects their rows.

A source's row may be written only if the log has no change to it that apply has already passed. So the log is searched
once more while the target is held. A row whose updates leave values out is read again then, and gets only those values.
"""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from lakeflow_cdc.apply.merge import keyless, modes
from lakeflow_cdc.apply.plan.log_search import Searched
from lakeflow_cdc.apply.requests.protocol import Access, Request
from lakeflow_cdc.apply.write.executor import JobEndingError
from lakeflow_cdc.lake.equality import having
from lakeflow_cdc.lake.metadata.tables import epoch_micros
from lakeflow_cdc.lake.text_columns import add_text_columns
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.position import Epoch
from lakeflow_cdc.model.log.segment import DELETE
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.schema.table import OP, TableSchema
from lakeflow_cdc.model.schema.target import SOURCE
from lakeflow_cdc.model.schema.text_columns import text_column, texts_among
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.progress import as_applied
from lakeflow_cdc.model.state.states import Live
from lakeflow_cdc.model.stored import stored
from lakeflow_cdc.model.text.spark_sql import quote
from lakeflow_cdc.ops.rejected_rows import repair_rejected
from lakeflow_cdc.ops.requests import require_copied
from lakeflow_cdc.ops.verify import in_flight
from lakeflow_cdc.ops.verify.checksums import IN_LAKE
from lakeflow_cdc.ops.verify.results import Verified
from lakeflow_cdc.ops.verify.route import CHANGED, FirstReading, RouteVerifier, Suspects
from lakeflow_cdc.ops.verify.source_side import CHUNK
from lakeflow_cdc.rules.expressions import FAILING
from lakeflow_cdc.snapshot.faults import reading_from
from lakeflow_cdc.sources.protocol import TableSource
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.failpoints import failpoint


@stored("route copy_id schema epoch reading")
@dataclass(frozen=True)
class RepairRequest(Request[Verified]):
    """The request to repair one route. Its files have the tallies of the suspects."""

    kind, result_type = "repair", Verified

    route: Route
    copy_id: str
    schema: TableSchema
    epoch: Epoch
    reading: FirstReading

    def carry_out(self, apply: Access) -> Verified:
        route_state = apply.context.control.route_states().get(self.route)
        state, source = route_state.current if route_state else None, apply.sources.get(self.route.table.source)
        if not (isinstance(state, Live) and isinstance(source, TableSource)):
            raise TableError(CHANGED)
        now = state.copy.id, state.copy.schema, state.applied.position.epoch
        if now != (self.copy_id, self.schema, self.epoch.number):
            raise TableError(CHANGED)
        source, topic = source.for_epoch(self.epoch), apply.topics[self.route.table.source]

        def require_running() -> None:
            if apply.stop.is_set():
                raise JobEndingError

        with source.connect() as session, reading_from(source, session):
            return _Repairer(apply.context, source, state.copy, topic, require_running).repair(apply, self.reading)


class _Repairer(RouteVerifier):
    def repair(self, apply: Access, reading: FirstReading) -> Verified:
        copy, control = self._copy, self._context.control
        suspects = self._handed_over(apply.files, reading) or self.find_suspects()
        both, images_show_all = self._confirmed(suspects)
        if both.isEmpty():
            return self._result(suspects.reading, None)
        failpoint("verify.confirmed", table=copy.route)
        with apply.holding([copy.route.target]):
            route_states = control.all_route_states().items()
            require_copied(state for route, state in route_states if route.target == copy.route.target)
            if images_show_all:
                both, images_show_all = self._untouched(both)
            # A cascade, or an update of a row's other values, may have landed since the last reading.
            if not images_show_all or in_flight.partly_written(both) is not None:
                both, _ = self._confirmed(replace(suspects, tallies=in_flight.narrowed(suspects.tallies, both)))
            self._applied()
            if has_rows := not both.isEmpty():
                control.requests.record([(copy, "repair")])
                with apply.writing(copy.route.target):
                    self._write(apply, both)
        return replace(self._result(suspects.reading, both), repaired=has_rows)

    def _handed_over(self, files: Folder, reading: FirstReading) -> Suspects | None:
        """Return the command's suspects, or None if Spark's tasks do not share the state's folder."""
        if not any(name.endswith(".parquet") for name in files.names()):
            return None
        tallies = self._context.lake.session().read.option("ignoreMissingFiles", True).parquet(files.location)
        if (tallies := tallies.localCheckpoint()).count() != reading.suspects:
            return None
        self._searched = Searched(reading.searched_to, reading.topic_offset)
        return Suspects(tallies, reading)

    def _write(self, apply: Access, both: DataFrame) -> None:
        self._require_distinct_keys(both.where(~F.col(IN_LAKE)))
        self._shape = modes.shape_in(self._table, [self._widened(apply, both.where(~F.col(IN_LAKE)))])
        shape, applied, copy = self._shape, self._applied(), self._copy
        both = both.withColumn(SOURCE, F.lit(copy.label))
        sides = both.where(~F.col(IN_LAKE)), both.where(F.col(IN_LAKE))
        source, lake = (modes.aligned(side.where(F.col(FAILING).isNull()), shape.rows) for side in sides)
        if shape.key:
            self._remove_duplicates(lake)
            lake = modes.aligned(having(modes.current(self._stored(), shape), lake, shape.rows.key_names), shape.rows)
        # This position sorts after all that has been applied, after the copy, and before the next change.
        position = f"{applied.position.sortable}:{copy.number:010}:{epoch_micros(datetime.now(UTC))}"
        repair_rejected(self._context, as_applied(copy, applied), *sides, position)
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

    def _widened(self, apply: Access, source: DataFrame) -> Copy:
        """Add the text columns that these rows need to the target, and record them for the batches."""
        applied, names = self._applied(), texts_among(source.columns)
        copy = as_applied(self._copy, applied)
        [counts] = (
            source.select(*(F.count(quote(text_column(name).name)) for name in names)).collect() if names else [()]
        )
        wider = copy.with_texts(name for name, count in zip(names, counts, strict=True) if count)
        if wider.schema.texts != copy.schema.texts:
            add_text_columns(self._table, wider.masked)
            with apply.between_batches():
                applied_log = self._context.control.applied
                applied_log.write({**applied_log.read(), copy.route: replace(applied, schema=wider.schema)})
        return wider

    def _remove_duplicates(self, keys: DataFrame) -> None:
        """Keep one row of each key. A MERGE cannot remove one of two rows with one key, so both go and one returns."""
        stored, names = self._shape.stored, self._shape.stored.key_names
        rows = modes.aligned(having(self._stored(), keys, self._shape.rows.key_names), stored)
        doubled = rows.groupBy(*map(quote, names)).agg(F.count("*").alias("_cdc_count")).where("_cdc_count > 1")
        if not (kept := having(rows, doubled, names).dropDuplicates(names).localCheckpoint()).isEmpty():
            self._table.merge(kept.withColumn(OP, F.lit(DELETE)), stored, {})
            self._table.merge(kept, stored, {}, deletes=False)
