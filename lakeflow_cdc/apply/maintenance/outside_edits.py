"""Finds the targets whose rows someone else has changed. They have more row-changing commits than apply has made."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from math import inf

from lakeflow_cdc.apply.steps import Step
from lakeflow_cdc.control.checked_versions import CheckedVersion, CheckedVersions
from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.state.progress import Halt
from lakeflow_cdc.model.state.route_queries import contents, live_targets
from lakeflow_cdc.model.state.route_state import RouteStates
from lakeflow_cdc.telemetry.outages import log_table_error_and_continue

_EDITED = Halt(
    "recopy", "Someone else has changed its rows in the lake. Make changes in the source, and let only this write."
)


class OutsideEdits:
    """Compares each target's commits since its last check with the writes that apply has counted.

    `has_counted` says that every write of apply since the last check is passed to `count`.
    """

    def __init__(self, lake: Lake, versions: CheckedVersions, feeds: Collection[str], has_counted: bool) -> None:
        self._lake, self._versions, self._feeds, self._has_counted = lake, versions, feeds, has_counted
        self._commits: dict[TableName, float] = defaultdict(int)  # the most that apply can have made

    def count(self, steps: Sequence[Step]) -> None:
        """Count a write. Call this before each attempt to write the steps."""
        self._commits[steps[0].destination] += 1 if steps[0].merge else inf

    @cached_property
    def _checked(self) -> dict[TableName, CheckedVersion]:
        return {checked.target: checked for checked in self._versions.read()}

    def save(self, targets: Collection[TableName]) -> None:
        """Store the checked versions of those targets, for the next job."""
        versions = [checked for target, checked in self._checked.items() if target in targets]
        if set(versions) != set(self._versions.read()):
            self._versions.write(versions)

    def check(self, route_states: RouteStates, busy: Collection[TableName] = ()) -> list[Step]:
        """Return the steps that halt edited targets.

        Call this between batches, when no `erase` or repair is running.
        """
        targets = {route.target for route in route_states}.difference(busy)
        earlier = {target: self._checked.pop(target, None) for target in targets}
        digests = contents(route_states)
        copy_digests = contents(
            {route: replace(route_state, applied=None) for route, route_state in route_states.items()}
        )
        halts = []
        for target, routes in live_targets(route_states).items():
            # A feed has no table to read again, so an edit may be the only way to repair its target.
            if target in busy or any(
                applied.merging_to or route.table.source in self._feeds for route, applied in routes.items()
            ):
                continue
            commits = self._commits.pop(target, 0)
            with log_table_error_and_continue(f"Looking for edits to {target}"):
                table = self._lake.table(target)
                if not table.exists():
                    continue
                now = CheckedVersion(target, table.version(), digests[target], copy_digests[target])
                if (last := earlier.get(target)) and self._is_edited(last, now, commits):
                    now = last  # until the halts are recorded
                    copies = ((route_states[route].copy, applied) for route, applied in routes.items())
                    halts += [Step(copy, applied, replace(applied, halt=_EDITED)) for copy, applied in copies if copy]
                self._checked[target] = now
        return halts

    def _is_edited(self, last: CheckedVersion, now: CheckedVersion, commits: float) -> bool:
        is_comparable = now.content == last.content or (self._has_counted and now.lineage == last.lineage)
        if now.version == last.version or not is_comparable or commits == inf:
            return False
        return self._lake.table(now.target).has_more_row_commits(last.version, now.version, int(commits))
