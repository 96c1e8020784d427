"""`Control`: the control tables, locks and other state of one pipeline."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control.checked_versions import CheckedVersions
from lakeflow_cdc.control.hurry import HurryRequests
from lakeflow_cdc.control.locking.locks import Locks
from lakeflow_cdc.control.locking.open_writes import OpenWrites
from lakeflow_cdc.control.locking.turns import SnapshotTurns
from lakeflow_cdc.control.open_requests import OpenRequests
from lakeflow_cdc.control.retries.attempts import Attempts
from lakeflow_cdc.control.route_states import Records, RouteStateJoiner, RuleOf
from lakeflow_cdc.control.tables import applied, copies, requests
from lakeflow_cdc.control.tables.applied import AppliedLog
from lakeflow_cdc.control.tables.catalog_store import CatalogStore
from lakeflow_cdc.control.tables.copies import CopyLog
from lakeflow_cdc.control.tables.names import table_name
from lakeflow_cdc.control.tables.requests import RequestLog
from lakeflow_cdc.control.tables.stamps import Stamp
from lakeflow_cdc.control.tables.store import Fields, FolderStore, Store
from lakeflow_cdc.model.names import Route
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.progress import Halt
from lakeflow_cdc.model.state.route_state import RouteState
from lakeflow_cdc.model.text.spark_sql import SparkSource, quote
from lakeflow_cdc.storage.folder import Folder

_JOBS_WITH_ATTEMPTS = ("snapshot", "apply", "compaction", "maintain", "views")


@dataclass(frozen=True)
class Control:
    """One job's access to the state. It holds that job's leases and fence, so two jobs must not share an instance."""

    copies: CopyLog
    applied: AppliedLog
    requests: RequestLog
    locks: Locks
    checkpoints: Folder
    cascades: Folder
    apply_tokens: Folder
    rule_of: RuleOf
    stores: Mapping[str, Store]  # the control tables, by the job that writes each
    open_writes: OpenWrites
    attempts: Mapping[str, Attempts]  # by job
    _joiner: RouteStateJoiner = field(default_factory=RouteStateJoiner, init=False, compare=False, repr=False)

    @property
    def versions(self) -> CheckedVersions:
        return CheckedVersions(self.locks.state / "versions")

    @property
    def hurry(self) -> HurryRequests:
        return HurryRequests(self.locks.state)

    @property
    def capture_requests(self) -> HurryRequests:
        return HurryRequests(self.locks.state, "capture_wanted")

    @property
    def open_requests(self) -> OpenRequests:
        return OpenRequests(self.locks.state / "open_requests")

    @property
    def snapshot_turns(self) -> SnapshotTurns:
        return SnapshotTurns(self.locks.state)

    def tokens_of(self, job: str) -> Folder:
        """Return the folder of the job's fencing token."""
        return self.apply_tokens if job == "apply" else self.locks.state / "tenures" / job

    def route_states(self) -> dict[Route, RouteState]:
        """Return the state of each route that the pipeline file has."""
        return self.joined(self.records())

    def all_route_states(self) -> dict[Route, RouteState]:
        """Return the state of each recorded route, even if the pipeline file no longer has the route."""
        return self._joiner.join(self.records(), self.rule_of)

    def records(self) -> Records:
        """Read all control tables, and the failure counts."""
        # Apply's table is read first, so that a record is never of a later copy than the one that it is paired with.
        applied_routes, user_requests = self.applied.read(), self.requests.read()
        copies = self.copies.read()
        return Records(
            copies, applied_routes, user_requests, *(self.attempts[job].failures() for job in ("snapshot", "apply"))
        )

    def joined(self, records: Records, without: Set[Route] = frozenset()) -> dict[Route, RouteState]:
        """Return the states that `records` give the pipeline file's routes. The routes in `without` cost nothing."""
        route_states = self._joiner.join(records, self.rule_of, without)
        return {route: route_state for route, route_state in route_states.items() if route_state.rule}

    def copy_ids(self) -> set[str]:
        return {copied.copy.id for copied in self.copies.read().values() if copied.copy}

    def stamped(self, copy: Copy, halt: Halt) -> Halt:
        """Return the halt with the current time, and with the number of `resume` requests for the copy so far."""
        return replace(halt, at=datetime.now(UTC), resumes=self.requests.read().resumes.get(copy.id, 0))


def open_control(
    config: PipelineConfig, spark: SparkSource, rule_of: Callable[[PipelineConfig, Route], TableRule | None]
) -> Control:
    """Return the pipeline's `Control` without reading anything. Only control tables in a catalog need `spark`."""
    state = Folder.of(config, config.state_location)

    def store(job: str, fields: Fields) -> Store:
        if config.control_database is None:
            return FolderStore(state / "control" / job, fields)
        database = ".".join(map(quote, config.control_database))
        return CatalogStore(database, table_name(config.first_name, job), fields, spark, Stamp(state / "stamps", job))

    stores = {"snapshot": store("snapshot", copies.FIELDS), "apply": store("apply", applied.FIELDS)}
    request_log = RequestLog(store("requests", requests.FIELDS))
    locks = Locks(config.local_folder / "locks", state, cover_every_job=config.state_is_on_a_disk)
    return Control(
        copies=CopyLog(stores["snapshot"]),
        applied=AppliedLog(stores["apply"]),
        requests=request_log,
        locks=locks,
        checkpoints=state / "checkpoints",
        cascades=state / "cascades",
        apply_tokens=state / "tenure",
        rule_of=cache(lambda route: rule_of(config, route)),
        stores=stores,
        open_writes=OpenWrites(state / "writes"),
        attempts={job: Attempts(job, locks, request_log) for job in _JOBS_WITH_ATTEMPTS},
    )
