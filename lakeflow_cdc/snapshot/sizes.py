"""Finds out how large each copy is, for the progress display."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.state.route_state import RouteStates
from lakeflow_cdc.snapshot.plan import resume_key
from lakeflow_cdc.sources.protocol import TableSession, TableSize
from lakeflow_cdc.telemetry.time_left import CopySize, Sizes, rows_left


class CopySizes:
    """The sizes of the copies that this run has found unfinished. The source is asked only about those that move."""

    def __init__(self, sessions: Mapping[str, TableSession]) -> None:
        self._sessions = sessions
        self._sizes: dict[str, CopySize] = {}  # by copy id
        self._keys: dict[str, range | None] = {}

    def read(self, route_states: RouteStates, moved: Collection[str] = ()) -> Sizes:
        """Return the sizes, without the copies that have been halted. `moved` has the ids of the last wave's copies."""
        earlier, self._sizes = self._sizes, {}
        for state in route_states.values():
            if state.is_active and (copy := state.copy) and (copy.id in earlier or not copy.finished):
                size = earlier.get(copy.id)
                self._sizes[copy.id] = size if size and copy.id not in moved else self._measure(copy, size)
        return self._sizes

    def _measure(self, copy: Copy, earlier: CopySize | None) -> CopySize:
        is_small = copy.estimated_chunks <= 1 and len(copy.chunks) <= copy.finished
        if copy.finished:
            return CopySize(copy.rows, 0, earlier.row_bytes if earlier else 0, is_small, is_finished=True)
        session, counted, next_key = self._sessions[copy.table.source], TableSize(0, 0), None
        with suppress(Exception):  # Only the display needs this, and planning meets the same error.
            counted = session.size(copy.table.name)  # asked again, since the server updates it after a bulk load
            if key := resume_key(copy):
                if copy.id not in self._keys:
                    self._keys[copy.id] = session.table(copy.table.name).integer_keys()
                next_key = int(key[0]) if self._keys[copy.id] else None
        left = rows_left(copy.rows, counted.rows, self._keys.get(copy.id), next_key)
        return CopySize(copy.rows, left, (earlier.row_bytes if earlier else 0) or counted.row_bytes, is_small)
