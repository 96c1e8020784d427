"""Where the tables of a source come from. The snapshot job may find a new table before capture has read its DDL."""

from dataclasses import dataclass
from functools import cached_property

from lakeflow_cdc.model.log.derivations import Derivation, Provenance, extended
from lakeflow_cdc.model.names import Route, SourceTable
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.route_state import RouteState, RouteStates
from lakeflow_cdc.rules.inheritance import SourceRules
from lakeflow_cdc.sources.protocol import ChangeSource, Session, TableSource
from lakeflow_cdc.topic.positions import Positions


@dataclass(frozen=True)
class Origins:
    """Make it after the source's tables were listed, so that the log has the DDL of them all."""

    rules: SourceRules
    source: ChangeSource
    session: Session
    saved: Positions

    def require_as_hidden(self, copy: Copy, rule: TableRule) -> None:
        masked_columns = {one.table: one for one in self.saved.masked_columns}
        for origin in self._provenance.get(copy.table.name, ()):
            self.rules.require_as_hidden(origin, rule, copy.schema, masked_columns)

    def earlier_names(self, route: Route, route_states: RouteStates) -> list[RouteState]:
        """The routes that have put the table's rows into the same merged target, under names that it had before."""
        found = []
        for step in self._provenance.get(route.table.name, ()):
            one = (
                route_states.get(Route(SourceTable(route.table.source, step.origin), route.target))
                if step.origin
                else None
            )
            if step.is_rename and one and one.copy and one.copy.spec.merged and one.has_target_rows:
                # A copy that was read after the rename is of another table, which has taken the name since.
                found += [one] if all(copied.low <= step.position for copied in one.copy.chunks[:1]) else []
        return found

    @cached_property
    def _provenance(self) -> Provenance:
        config, known = self.rules.config, self.saved.provenance
        if not (config.rules or config.sources[self.rules.source].exclude):
            return {}
        start, oldest = self.saved.cursor.position, self.session.oldest_position()
        unseen = (
            [name for name in self.session.tables() if name not in self.saved.definitions] if start < oldest else []
        )
        derivations = [
            *(Derivation(oldest, name, None) for name in unseen),
            *(self.source.derivations(max(start, oldest)) if isinstance(self.source, TableSource) else ()),
        ]
        return {**known, **extended(known, derivations, self.rules.speak_of)}
