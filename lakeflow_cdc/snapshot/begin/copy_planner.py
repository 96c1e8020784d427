"""Finds the tables that need a copy and begins one for each."""

import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control.control import Control
from lakeflow_cdc.control.retries.attempts import Attempts
from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.model.error_policy import blame, is_retryable
from lakeflow_cdc.model.errors import LakeflowError, PassingError, TableError, TransientError
from lakeflow_cdc.model.log.position import Epoch, Position
from lakeflow_cdc.model.names import Route, SourceTable, TableName
from lakeflow_cdc.model.round_robin import RoundRobin
from lakeflow_cdc.model.rules.masks import Mask
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.spark_errors import error_summary
from lakeflow_cdc.model.state.chunks import Chunk, CopiedChunk
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.failures import Failures, Work
from lakeflow_cdc.model.state.progress import Halt
from lakeflow_cdc.model.state.recopy_policy import REPLACED, START_OVER, successor_of
from lakeflow_cdc.model.state.route_state import RouteState, RouteStates, live_targets
from lakeflow_cdc.rules.inheritance import SourceRules
from lakeflow_cdc.rules.routing import layout_of, routes_of
from lakeflow_cdc.snapshot.begin.lost_tables import LostTables
from lakeflow_cdc.snapshot.begin.origins import Origins
from lakeflow_cdc.snapshot.begin.target_assignment import TargetAssigner
from lakeflow_cdc.snapshot.faults import reading_from
from lakeflow_cdc.snapshot.plan import rows_per_chunk
from lakeflow_cdc.sources.protocol import ChangeSource, Replay, ReplaySession, Session, TableSession, TableSize
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log, warn_of_stop
from lakeflow_cdc.topic.client import Topic

_REMOVED, _CROWDED = "Its table in the lake was removed.", "Another table is to share its target."

_SHOWS_GENERATED = "One of its columns is generated from a hidden one, and is to be left out."
_BEGINNING = "beginning "
LIVE_TARGETS_A_LOOK = 20  # for which the lake is asked whether they are still there


class _NoReplayError(TableError):
    pass


def _require_replayable(replay: Replay, earlier: Copy | None) -> None:
    """A copy that lacked rows must not take the place of one that has them."""
    if not replay.is_kept or (earlier and earlier.high != replay.position and not replay.is_whole):
        raise _NoReplayError(
            "It needs a new copy, but a feed has no table to read, and Kafka no longer keeps all its changes. "
            "If its rules changed, put them back. Else land a new snapshot of the connector's under a new source name."
        )


def _can_go_on(route_state: RouteState, assigner: TargetAssigner, route: Route) -> bool:
    unrefused = replace(route_state, refused=None)
    is_lost = assigner.has_lost_its_target(route) or assigner.must_share_target(route) or route_state.is_staged
    return bool(route_state.refused) and not (unrefused.needs_copy or is_lost)


def _key(route: Route) -> str:
    return f"{_BEGINNING}{route.table.source}:{route.table.name.quoted} {route.target.quoted}"


def _is_due(failures: Failures, now: datetime) -> bool:
    """A table that errors have stopped is refused, and so is tried at each look."""
    return failures.is_due(now) or (failures.is_stopped and not failures.is_suspect)


def _is_news(copy: Copy, route_state: RouteState) -> bool:
    """Whether it follows an earlier copy, for a cause that no job has warned of."""
    earlier, halt, reason = route_state.copy, route_state.halt, copy.recopy_history.reason
    if not earlier or (halt and halt.kind in ("recopy", "replaced") and reason in (halt.reason, REPLACED)):
        return False
    was_never_made = not earlier.chunks or not (earlier.number or route_state.shown_through)
    return not (reason == _REMOVED and was_never_made)


def _superseding(copy: Copy, renamed: Iterable[RouteState]) -> Copy:
    ids = tuple(one.copy.id for one in renamed if one.copy and one.copy.owner == copy.owner)
    return replace(copy, recopy_history=replace(copy.recopy_history, supersedes=ids))


@dataclass(frozen=True)
class _Beginning:
    """What the copies of one source that begin together have in common."""

    topic_offset: int
    retention_seconds: int | None
    empty_at: Position | None  # where they begin with no rows, if `start` says so
    origins: Origins


@dataclass
class Remembered:
    """What a job keeps from one look to the next."""

    examined: set[str] = field(default_factory=set)  # the copies that `_shows_generated` has found no fault with
    warned: dict[Route, str] = field(default_factory=dict)  # the reasons that it has warned of
    round_robin: RoundRobin[TableName] | None = None  # of the live targets. With none, the next look is at all of them.


@dataclass(frozen=True)
class CopyPlanner:
    config: PipelineConfig
    sessions: Mapping[str, Session]
    epochs: Mapping[str, Epoch]
    topics: Mapping[str, Topic]
    lake: Lake
    control: Control
    sources: Mapping[str, ChangeSource]
    remembered: Remembered

    @property
    def _lost_tables(self) -> LostTables:
        return LostTables(self.sessions, self.lake, self.control)

    @property
    def _attempts(self) -> Attempts:
        return self.control.attempts["snapshot"]

    def keys(self) -> set[str]:
        """Under which its attempts are counted."""
        return set(map(_key, self._routes()))

    def begin_copies(self) -> dict[Route, Failures]:
        """Return the failures of those that could not begin."""
        # Read before the source's list, so that a table which is dropped and made again is never taken for gone.
        route_states = self.control.all_route_states()
        self.control.copies.record(forgotten=self.control.copies.read().keys() - route_states.keys())  # the superseded
        routes = self._routes()
        route_states = self._lost_tables.settle(route_states, routes)
        assigner, starts = TargetAssigner(self.config, self.lake, routes, route_states), cache(self._start_topic)
        trusted = self._trusted_targets(route_states)
        causes = ((route, self._look_at(route, assigner, route.target in trusted)) for route in assigner.in_order())
        wanted = {route: cause for route, cause in causes if cause}
        for route in list(wanted):
            if any(one.is_active for one in starts(route.table.source).origins.earlier_names(route, route_states)):
                del wanted[route]  # the changes up to its rename come first
        failures, now = self._failures(wanted), datetime.now(UTC)
        due = [route for route in wanted if route not in failures or _is_due(failures[route], now)]
        suspects = [route for route in due if route in failures and failures[route].is_suspect]
        present = (route_states[route] for route in routes if route in route_states)
        unmarked = [one.copy for one in present if one.copy and not one.is_partial]
        self.control.copies.record(partial=filter(self._is_partial, unmarked))
        self._begin({route: wanted[route] for route in due if route not in suspects}, assigner, starts)
        for route in suspects:
            with self._attempts.alone():
                self._begin({route: wanted[route]}, assigner, starts)
        failures = self._failures(wanted) if wanted else {}
        self._refuse_stopped(failures)
        return failures

    def _routes(self) -> list[Route]:
        tables = [SourceTable(source, name) for source, one in self.sessions.items() for name in one.tables()]
        return [route for table in tables for route in routes_of(self.config, table)]

    def _trusted_targets(self, route_states: RouteStates) -> set[TableName]:
        """The live targets that this look takes to be in the lake, so that its requests do not follow their number."""
        if not self.remembered.round_robin:
            self.remembered.round_robin = RoundRobin(LIVE_TARGETS_A_LOOK, 0, 0)
            return set()
        failing = {route.target for route, route_state in route_states.items() if route_state.failures}
        live = live_targets(route_states).keys() - failing
        return live - self.remembered.round_robin.take(0, lambda: live)

    def _look_at(self, route: Route, assigner: TargetAssigner, is_trusted: bool) -> str | None:
        """Return why it needs a copy now, if it does."""
        route_state = assigner.route_state(route)
        try:
            if cause := self._cause(route, assigner, is_trusted):
                return cause
        except Exception as error:  # the job that works on the table meets the same, and reports it
            if blame(error) != "table":
                raise
            log.debug("Cannot look at %s:", route, exc_info=True)
            return None
        if route_state.has_left and not (
            route_state.refused or route_state.is_leaving
        ):  # its new copy must be allowed first
            self.control.copies.record(halted=[(route, Halt("replaced", REPLACED))])
        # The job that halts a table reports the stop, if that brings one.
        obstacle = route_state.recopy_obstacle
        reason = obstacle.reason if obstacle and (route_state.rule_change or route_state.has_left) else None
        if reason and reason != self.remembered.warned.get(route):
            warn_of_stop(route, reason)
        self.remembered.warned[route] = reason or ""
        return None

    def _failures(self, wanted: Iterable[Route]) -> dict[Route, Failures]:
        """Those of a table that no longer needs a copy are forgotten."""
        known, routes = self._attempts.failures(), {_key(route): route for route in wanted}
        self._attempts.end({key: None for key in known if key.startswith(_BEGINNING) and key not in routes})
        return {route: known[key] for key, route in routes.items() if key in known}

    def _begin(
        self, causes: Mapping[Route, str], assigner: TargetAssigner, starts: Callable[[str], _Beginning]
    ) -> None:
        self._attempts.begin({_key(route): Work(str(route), is_resumable=False) for route in causes})
        errors: dict[Route, Exception] = {}
        begun, refused = [], []
        for route, cause in causes.items():
            route_state, start = assigner.route_state(route), starts(route.table.source)
            renamed = start.origins.earlier_names(route, assigner.route_states)
            try:
                copy = self._new_copy(route, assigner, cause, start)
                begun.append(_superseding(copy, [one for one in renamed if not one.is_leaving]))
            except TableError as error:
                if isinstance(error, _NoReplayError) and _can_go_on(route_state, assigner, route):
                    refused.append((route, ""))  # its rules were put back
                elif str(error) != route_state.refused:
                    warn_of_stop(route, str(error))
                    refused.append((route, str(error)))
            except Exception as error:
                if blame(error) != "table":
                    raise
                errors[route] = error
        # Recorded first: a target that no record names would look like someone else's.
        chunks = [(copy, copied) for copy in begun for copied in copy.chunks]
        self.control.copies.record(begun=begun, chunks=chunks, refused=refused, partial=filter(self._is_partial, begun))
        for copy in begun:
            if _is_news(copy, assigner.route_state(copy.route)):
                log.warning("%s is copied again. %s", copy.route, copy.recopy_history.reason)
            if failure := self._create(copy):
                errors[copy.route] = failure
                self.control.copies.record(refused=[(copy.route, str(failure))])
        self._attempts.end({_key(route): errors.get(route) for route in causes})

    def _refuse_stopped(self, failures: Mapping[Route, Failures]) -> None:
        """So that `status` tells of them. Their attempts have warned."""
        if stopped := {route: one.reason for route, one in failures.items() if one.is_stopped}:
            told = {route: known.refused for route, known in self.control.copies.read().items()}
            self.control.copies.record(refused=[one for one in stopped.items() if one[1] != told.get(one[0])])

    def _cause(self, route: Route, assigner: TargetAssigner, is_trusted: bool) -> str | None:
        """None if it needs no copy now."""
        route_state = assigner.route_state(route)
        if route_state.is_leaving:  # a new table of its name begins once the old rows are out
            return None
        if route_state.needs_copy or (not is_trusted and assigner.has_lost_its_target(route)):
            return _REMOVED
        if route_state.recopy_obstacle:
            return None
        if self._has_lost_its_staging(route_state):
            return _REMOVED
        if route_state.copy and route_state.is_active and self._shows_generated(route_state.copy):
            return _SHOWS_GENERATED
        return _CROWDED if assigner.must_share_target(route) or assigner.shares_its_label(route) else None

    def _is_partial(self, copy: Copy) -> bool:
        session = self.sessions[copy.table.source]
        return not (
            copy.number or (isinstance(session, ReplaySession) and session.changes_hold_all_of(copy.table.name))
        )

    def _shows_generated(self, copy: Copy) -> bool:
        """A copy that does not record what is generated from what may show a hidden column through another."""
        if copy.schema.generated is not None or copy.rule.mask == Mask() or copy.id in self.remembered.examined:
            return False
        with suppress(TableError):  # which apply or the next copy reports
            schema = self.sessions[copy.table.source].table(copy.table.name).schema
            if copy.rule.for_table(schema).hides_more_than(copy.rule, copy.schema):
                return True
        self.remembered.examined.add(copy.id)
        return False

    def _has_lost_its_staging(self, route_state: RouteState) -> bool:
        copy = route_state.copy
        if not copy or not route_state.is_staged or self.lake.table(copy.filled).exists():
            return False
        if not self.control.route_states()[copy.route].is_staged:  # it has just gone into the target
            return False
        # Or the record of that is lost. Apply will ask for a copy then, and one is enough.
        return not (copy.finished and self.control.apply_tokens.names() and not self.control.applied.was_found)

    def _new_copy(self, route: Route, assigner: TargetAssigner, cause: str, start: _Beginning) -> Copy:
        failpoint("snapshot.begin", table=route)
        session, route_state, now = self.sessions[route.table.source], assigner.route_state(route), datetime.now(UTC)
        source, earlier = route.table.source, route_state.copy
        with reading_from(self.sources[source], session):
            schema = session.table(route.table.name).schema
            size = session.size(route.table.name) if isinstance(session, TableSession) else TableSize(0, 0)
        chunks = size.rows // rows_per_chunk(self.config, size) + 1
        epoch, (number, recopy_history) = (
            self.epochs[route.table.source],
            successor_of(earlier, route_state.halt, route_state.recopy_request, cause, now),
        )
        reached = route_state.applied.position if route_state.applied else None
        if (reached and reached > session.position()) or (
            earlier and earlier.recopy_history.renumbered and route_state.is_staged
        ):
            recopy_history = replace(recopy_history, renumbered=True)
        copy = Copy(route, str(uuid.uuid4()), number, schema, epoch.timeline, start.topic_offset, chunks)
        assert route_state.rule
        start.origins.require_as_hidden(copy, route_state.rule)
        copy = assigner.assign(
            replace(copy, recopy_history=recopy_history, began_at=now, retention_seconds=start.retention_seconds)
        )
        if copy.recopy_history.renumbered and copy.recopy_history.continues and copy.rule.keeps_history:
            raise TableError(
                f"The topics were lost after a failover, so new changes would sort before its past. {START_OVER}"
            )
        if replay := session.replay(route.table.name) if isinstance(session, ReplaySession) else None:
            _require_replayable(replay, earlier)
        self._lost_tables.drop_staging(route_state)
        # An empty one that a crash kept from being made is begun again.
        unmade = earlier and not (earlier.number or route_state.asked or route_state.halt or route_state.shown_through)
        if mark := replay.position if replay else earlier.high if earlier and unmade else start.empty_at:
            nothing = CopiedChunk(Chunk(0, None, None), 0, mark, mark, mark)
            return replace(copy, number=0, topic_offset=0, chunks=(nothing,))
        return copy

    def _create(self, copy: Copy) -> LakeflowError | None:
        """Return why it failed. With no table, the copy is begun again the next time."""
        table = self.lake.table(copy.filled)
        try:
            failpoint("snapshot.create", table=copy.route)
            if copy.spec.staged_in and self.config.sink.path:
                (Folder.of(self.config, self.config.sink.path) / copy.spec.staged_in).make_private()
            with self.control.locks.table(copy.filled):
                table.create(
                    copy.masked, copy.id, layout_of(self.config, copy.route) if copy.spec.is_plain else Layout()
                )
            failpoint("snapshot.created", table=copy.route)
        except Exception as error:  # Spark's, the catalog's or the store's
            if blame(error) != "table":
                raise
            log.debug("Cannot make %s:", table.place, exc_info=True)
            with suppress(Exception):  # the next copy may replace it
                if table.owner() == copy.id:
                    table.drop()
            # A staging table has another name at each try. No row has been read, so the message quotes none.
            place, cause = self.lake.table(copy.route.target).place, self.config.redacted(error_summary(str(error)))
            return (PassingError if is_retryable(error) else LakeflowError)(
                f"It cannot be made at {place}: {cause.rstrip('.')}. Check its rules, and the sink."
            )
        return None

    def _start_topic(self, source: str) -> _Beginning:
        topic = self.topics[source]
        saved = topic.positions()
        if not saved.has_begun or saved.epoch != self.epochs[source]:
            raise TransientError("Capture has gone over to another log, or its topics were lost.")
        is_first = not any(route.table.source == source for route in self.control.copies.read())
        empty = is_first and not self.config.sources[source].starts_with_snapshot
        # Capture begins at the earliest of the starts that it has seen, which is not after the latest.
        empty_at = max((start.position for start in saved.starts), default=None) if empty else None
        origins = Origins(SourceRules(self.config, source), self.sources[source], self.sessions[source], saved)
        offset = saved.checkpoint.heartbeat_offset if saved.checkpoint else 0
        return _Beginning(offset, topic.retention_seconds(), empty_at, origins)
