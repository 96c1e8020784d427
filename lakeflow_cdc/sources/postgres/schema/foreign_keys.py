"""Reads the foreign keys that change rows. The stream has those changes, so only `erase` needs the keys."""

from lakeflow_cdc.model.log.cascades import Comparison, ForeignKey, Reaction
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.postgres.client.connection import Connection

# SET DEFAULT counts as SET NULL, since the row stays and loses its reference.
_REACTIONS: dict[str, Reaction] = {"c": "cascade", "n": "set null", "d": "set null"}
# A partition's own key counts as its root's. The keys that partitions inherit are left out.
_KEYS = """
SELECT child_schema.nspname::text, child.relname::text, parent_schema.nspname::text, parent.relname::text,
  confdeltype::text, confupdtype::text,
  ARRAY(SELECT ARRAY[own.attname::text, referred.attname::text, typname::text]
        FROM unnest(conkey, confkey) WITH ORDINALITY pairs (own_number, referred_number, place)
        JOIN pg_attribute own ON (own.attrelid, own.attnum) = (conrelid, own_number)
        JOIN pg_attribute referred ON (referred.attrelid, referred.attnum) = (confrelid, referred_number)
        JOIN pg_type ON pg_type.oid = referred.atttypid ORDER BY place)
FROM pg_constraint
JOIN pg_class child ON child.oid = coalesce(pg_partition_root(conrelid)::oid, conrelid)
JOIN pg_class parent ON parent.oid = coalesce(pg_partition_root(confrelid)::oid, confrelid)
JOIN pg_namespace child_schema ON child_schema.oid = child.relnamespace
JOIN pg_namespace parent_schema ON parent_schema.oid = parent.relnamespace
WHERE contype = 'f' AND conparentid = 0 AND (confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd'))
ORDER BY pg_constraint.oid
"""


def read_foreign_keys(connection: Connection) -> tuple[ForeignKey, ...]:
    """Return those of all the database's tables, since a cascade may pass through one that is not included."""
    keys = (
        ForeignKey(
            TableName(schema, table),
            tuple(own for own, _, _ in columns),
            TableName(parent_schema, parent),
            tuple(referred.lower() for _, referred, _ in columns),
            _REACTIONS.get(on_delete),
            _REACTIONS.get(on_update),
            tuple(Comparison(pads=kind == "bpchar", ignores_case=kind == "citext") for _, _, kind in columns),
        )
        for schema, table, parent_schema, parent, on_delete, on_update, columns in connection.query(_KEYS)
    )
    return tuple(dict.fromkeys(keys))
