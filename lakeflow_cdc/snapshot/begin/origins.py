"""Finds the tables that a table came from. The snapshot job may see a new table before capture has read its DDL."""

from dataclasses import dataclass
from functools import cached_property

from lakeflow_cdc.model.log.derivations import Derivation, Provenance, extended
from lakeflow_cdc.model.names import Route, SourceTable
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.route_state import RouteState, RouteStates
from lakeflow_cdc.rules.inheritance import SourceRules
from lakeflow_cdc.sources.protocol import ChangeSource, RereadableSource, Session
from lakeflow_cdc.topic.positions import Positions


@dataclass(frozen=True)
class Origins:
    """The origins of one source's tables. Create it after listing the tables, so that the log has all of their DDL."""

    rules: SourceRules
    source: ChangeSource
    session: Session
    saved: Positions

    def require_as_hidden(self, copy: Copy, rule: TableRule) -> None:
        """Raise TableError if the copy would show what the rules hide in a table that it came from."""
        masked_columns = {entry.table: entry for entry in self.saved.masked_columns}
        for origin in self._provenance.get(copy.table.name, ()):
            self.rules.require_as_hidden(origin, rule, copy.schema, masked_columns)

    def earlier_names(self, route: Route, route_states: RouteStates) -> list[RouteState]:
        """Return the routes that put this table's rows into the same merged target, under the table's earlier names."""
        earlier = []
        for step in self._provenance.get(route.table.name, ()):
            if not (step.is_rename and step.origin):
                continue
            state = route_states.get(Route(SourceTable(route.table.source, step.origin), route.target))
            if state and state.copy and state.copy.spec.merged and state.has_target_rows:
                # A copy that was read after the rename is of another table, which has taken the name since.
                earlier += [state] if all(copied.low <= step.position for copied in state.copy.chunks[:1]) else []
        return earlier

    @cached_property
    def _provenance(self) -> Provenance:
        """The provenance that capture has stored, extended by the DDL that capture has not read yet."""
        config, stored = self.rules.config, self.saved.provenance
        if not (config.rules or config.sources[self.rules.source].exclude):
            return {}
        start, oldest = self.saved.cursor.position, self.session.oldest_position()
        # If part of the log is purged, a table that capture has no definition for may have come from any table.
        unexplained = (
            [name for name in self.session.tables() if name not in self.saved.definitions] if start < oldest else []
        )
        derivations = [
            *(Derivation(oldest, name, None) for name in unexplained),
            *(self.source.derivations(max(start, oldest)) if isinstance(self.source, RereadableSource) else ()),
        ]
        return {**stored, **extended(stored, derivations, self.rules.mention)}
