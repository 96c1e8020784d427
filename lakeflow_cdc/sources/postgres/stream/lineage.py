"""Finds where a table with a new name came from, so that what the rules hide stays hidden there.

An OID shows a rename, and a partition that was attached or detached. Nothing shows `CREATE TABLE AS` or `LIKE`, so any
other table that has got its name since the slot was made may be a copy of any table.
"""

from collections.abc import Iterable, Mapping

from lakeflow_cdc.model.log.derivations import Derivation
from lakeflow_cdc.model.log.position import Position, SourceState
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.postgres.client.connection import Connection
from lakeflow_cdc.sources.postgres.schema.definition import PgTable

FIRST_XID = "first_xid"  # in a cursor's state: every transaction before this one had ended when the slot was made
_XIDS = 1 << 32
# A table's row type is updated only when the table gets another name, schema or owner.
_NAMED_BY = """
SELECT typrelid, xmin::text::bigint, pg_snapshot_xmax(pg_current_snapshot())::text::bigint
FROM pg_type WHERE typrelid = ANY ($1::oid[])
"""


def first_state(connection: Connection) -> SourceState:
    return {FIRST_XID: connection.value("SELECT pg_snapshot_xmin(pg_current_snapshot())::text::bigint")}


class Lineage:
    def __init__(self, connection: Connection, state: SourceState) -> None:
        self._connection, self._first_xid = connection, state.get(FIRST_XID)

    def derivations(self, tables: Iterable[PgTable], known: Iterable[PgTable], at: Position) -> list[Derivation]:
        """Return where the tables that the catalog now shows came from, given the definitions that were known."""
        holders: dict[int, list[PgTable]] = {}
        for table in known:
            for oid in _oids(table):
                holders.setdefault(oid, []).append(table)
        found, unexplained = list[Derivation](), dict[int, TableName]()
        for table in tables:
            origins = {each.name: each.oid for oid in _oids(table) for each in holders.get(oid, ())}
            origins.pop(table.name, None)
            found += [Derivation(at, table.name, name, oid == table.oid) for name, oid in sorted(origins.items())]
            unexplained |= {} if table.oid in holders else {table.oid: table.name}
        old = self._named_before_the_slot(unexplained)
        return found + [Derivation(at, name, None) for oid, name in unexplained.items() if oid not in old]

    def _named_before_the_slot(self, tables: Mapping[int, TableName]) -> set[int]:
        """Return their OIDs. A row has only 32 bits of its transaction's id, so an old table may be taken for new."""
        if not tables or not isinstance(first := self._first_xid, int):
            return set()
        rows = self._connection.query(_NAMED_BY, list(tables))
        return {oid for oid, xid, next_xid in rows if (xid - first) % _XIDS >= next_xid - first}


def _oids(table: PgTable) -> list[int]:
    return [table.oid, *(partition.oid for partition in table.partitions)]
