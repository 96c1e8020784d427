"""Checks each named table, readies it, and gives it the owner that asks for its comparison."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.context import Context
from lakeflow_cdc.control.neighbours import neighbour_owning
from lakeflow_cdc.lake.adoption.consent import CONSENTS, Consent
from lakeflow_cdc.lake.adoption.mark import adoption_mark
from lakeflow_cdc.lake.adoption.plan import plan_for
from lakeflow_cdc.lake.formats import format_of
from lakeflow_cdc.lake.metadata.tables import STATUS, MetadataTables
from lakeflow_cdc.lake.ownership import pipeline_in
from lakeflow_cdc.lake.protocol import FOREIGN, LakeTable
from lakeflow_cdc.model.error_policy import blame, cause_of
from lakeflow_cdc.model.errors import ConfigError, TableError
from lakeflow_cdc.model.names import Route, SourceTable
from lakeflow_cdc.model.schema.source_types import MYSQL
from lakeflow_cdc.model.schema.text_columns import texts_among
from lakeflow_cdc.model.state.comparison import is_being_adopted
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.text.spark_sql import SparkSource, text
from lakeflow_cdc.ops.adopt.results import AdoptedTable, Adoption
from lakeflow_cdc.ops.resnapshot import named
from lakeflow_cdc.rules.routing import layout_of, routes_of
from lakeflow_cdc.snapshot.begin.target_assignment import TargetAssigner
from lakeflow_cdc.snapshot.faults import reading_from
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log


def adopt(
    config: PipelineConfig,
    sources: Mapping[str, ChangeSource],
    spark: SparkSource,
    names: Sequence[str],
    allow: str | Iterable[str],
    dry_run: bool,
) -> Adoption:
    allowed, context = _consents(allow), Context.open(config, spark)
    with ExitStack() as stack:
        sessions = {name: stack.enter_context(source.connect()) for name, source in sources.items()}
        tables = [SourceTable(source, name) for source, session in sessions.items() for name in session.tables()]
        routes = [route for table in tables for route in routes_of(config, table)]
        job = _Job(context, sources, routes, allowed, dry_run)
        chosen = named(names, routes)
    return Adoption(tuple(map(job.outcome_of, chosen)), dry_run)


def _consents(allow: str | Iterable[str]) -> frozenset[Consent]:
    given = {allow} if isinstance(allow, str) else set(allow)
    if unknown := sorted(map(str, given.difference(CONSENTS))):
        raise ConfigError(f"There is no `{unknown[0]}` to allow. Choose from: {', '.join(CONSENTS)}.")
    return frozenset(consent for consent in CONSENTS if consent in given)


@dataclass(frozen=True)
class _Job:
    """One call of `adopt`."""

    context: Context
    sources: Mapping[str, ChangeSource]
    routes: Sequence[Route]  # all that the sources have
    allowed: frozenset[Consent]
    dry_run: bool

    def outcome_of(self, route: Route) -> AdoptedTable:
        """Adopt the route's target. An error of one table does not keep the others from their turn."""
        table = self.context.lake.table(route.target)
        result = AdoptedTable(str(route.table), str(route.target), table.display_name, "refused")
        try:
            with self.context.control.locks.table(route.target):
                return self._adopt(route, table, result)
        except Exception as error:
            return replace(result, reasons=(self._reason(route, error, "It cannot be looked at"),))

    def _adopt(self, route: Route, table: LakeTable, refused: AdoptedTable) -> AdoptedTable:
        config = self.context.config
        owner, mark = table.owner(), adoption_mark(config.first_name)
        assigner = TargetAssigner(config, self.context.lake, self.routes, self.context.control.all_route_states())
        route_state = assigner.route_state(route)
        is_ours = bool(route_state.copy and owner in route_state.copy.owners)
        # A comparison that was voided after it took the table may be refused, and then needs this command again.
        if owner != mark and is_ours and not (is_being_adopted(route_state) and route_state.refused):
            return replace(refused, outcome="owned")
        if owner != mark and not is_ours:
            self._require_unowned(route, owner, assigner)
        copy, layout, adopter = self._copy(route, assigner), layout_of(config, route), format_of(config).adopter(table)
        found = adopter.inspect(layout)
        if self.sources[route.table.source].dialect != MYSQL:  # Only MySQL takes the spaces off a CHAR.
            found = replace(found, columns=tuple(replace(old, is_padded_in_source=True) for old in found.columns))
        schema = copy.with_texts(texts_among(column.name for column in found.columns)).shape.stored
        hidden = [column.name for column in found.columns if copy.rule.mask.hiding(column.name)]
        if (plan := plan_for(found, schema, layout, self.allowed, hidden)).obstacles:
            return replace(refused, reasons=plan.obstacles)
        if damage := table.damage(with_spark=True):
            raise TableError(f"It cannot be read. {damage} Restore that, or move the table away to have it copied.")
        if problems := table.write_problems():
            return replace(refused, reasons=tuple(map(str, problems)))
        warnings = (*plan.warnings, *_on_earlier_versions(config, copy, hidden))
        ready = replace(refused, outcome="ready", changes=plan.changes, warnings=warnings)
        if self.dry_run:
            return ready
        try:
            adopter.ready(found, plan, schema, layout, self.allowed)
            failpoint("adopt.readied", table=route)
            if owner != mark:  # A job may have taken the marked table since.
                table.set_owner(mark)
        except Exception as error:
            reason = self._reason(route, error, "A change to it failed")
            return replace(ready, outcome="failed", reasons=(f"{reason} Remove the cause, and run `adopt` again.",))
        if why_spark := table.why_spark(schema, layout, merges=True):
            return replace(ready, warnings=(*warnings, f"Its merges take Spark's path. {why_spark}"))
        return ready

    def _copy(self, route: Route, assigner: TargetAssigner) -> Copy:
        """Return the copy that the snapshot job would begin for the marked table, or raise its TableError."""
        config, source = self.context.config, self.sources[route.table.source]
        if route.table.source in config.feeds:
            raise TableError(
                "It comes from a feed, which has no table to compare it with. Read its database as a source."
            )
        with source.connect() as session, reading_from(source, session):  # A rewrite would outlast a shared session.
            schema = session.table(route.table.name).schema
        return assigner.assign(Copy(route, "", 1, schema, "", 0, 0), adoption_mark(config.first_name))

    def _require_unowned(self, route: Route, owner: str | None, assigner: TargetAssigner) -> None:
        """Raise TableError unless another tool has written the table, or a pipeline that is no more."""
        if owner is None:
            raise TableError(
                "No table is there, so the next run would copy it from the source. If the table is elsewhere, "
                "correct the sink, or give its rule a `target`."
            )
        if owner == FOREIGN:
            return
        for other_route, state in assigner.route_states.items():
            if state.copy and owner in state.copy.owners:
                raise TableError(f"It holds the rows of {other_route.label}. Give this table another `target`.")
        config, lake = self.context.config, self.context.lake
        if pipeline := pipeline_in(owner) or neighbour_owning(config, lake.session, owner) or self._reporter_of(route):
            raise TableError(
                f"It belongs to the pipeline {pipeline}. Run `teardown` on that pipeline, or choose another target."
            )

    def _reporter_of(self, route: Route) -> str | None:
        """Return another pipeline that lists the target in `_cdc_status`. Its state may be anywhere."""
        config = self.context.config
        if not (status := MetadataTables(config, self.context.lake).table(STATUS)).exists():
            return None
        rows = status.read().where(f"target = {text(str(route.target))}").select("pipeline").distinct().collect()
        return min((row.pipeline for row in rows if row.pipeline not in config.all_names), default=None)

    def _reason(self, route: Route, error: Exception, otherwise: str) -> str:
        """Return the error as a reason. Raise the error if the table is not to blame."""
        if isinstance(error, ConfigError) or blame(error) != "table":
            raise error
        if isinstance(error, TableError):
            return str(error)
        log.debug("Cannot adopt %s:", route, exc_info=error)
        return f"{otherwise}: {self.context.config.redacted(cause_of(error))}"


def _on_earlier_versions(config: PipelineConfig, copy: Copy, hidden: Sequence[str]) -> Iterator[str]:
    hours = config.maintain.retain.total_seconds() / 3600
    kept = f"{hours / 24:g} days" if hours >= 48 else f"{hours:.3g} h"
    yield (
        f"Once it is live, maintenance removes the versions that were replaced more than {kept} ago. To keep "
        "them, raise `maintain.retain` before you run the pipeline."
    )
    if shown := [*hidden, *["the rows that `where` leaves out"] * bool(copy.rule.where)]:
        yield (
            f"Its files hold what its rules hide: {', '.join(shown)}. That stays in each file until the file has been "
            "rewritten, and the versions that use it are removed."
        )
