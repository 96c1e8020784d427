"""Reads the columns' types from the catalog, through domains, arrays, ranges and composite types."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from lakeflow_cdc.sources.postgres.client.connection import Connection
from lakeflow_cdc.sources.postgres.schema.definition import PgType

_LABEL, _COMPOSITE = "label ", "composite "
_KINDS = {"e": "enum", "c": "composite", "r": "range", "m": "range"}
# A user's base type counts by its name only if an extension has made it, so that none is taken for a built-in type.
_TYPES = """
SELECT t.oid, typtype::text,
  CASE WHEN typnamespace = 'pg_catalog'::regnamespace OR EXISTS (
    SELECT FROM pg_depend WHERE classid = 'pg_type'::regclass AND objid = t.oid AND deptype = 'e'
  ) THEN typname::text ELSE 'other' END,
  typdelim::text, typbasetype, typtypmod, typndims, CASE WHEN typoutput = 'array_out'::regproc THEN typelem ELSE 0 END,
  ARRAY(SELECT ARRAY[e.oid::text, e.xmin::text, enumlabel::text] FROM pg_enum e WHERE enumtypid = t.oid
        ORDER BY enumsortorder),
  typrelid,
  ARRAY(SELECT ARRAY[attnum, atttypid::bigint] FROM pg_attribute
        WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
  ARRAY(SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, {multirange}))
FROM pg_type t WHERE t.oid = ANY ($1::oid[])
"""
_VERSION = """
SELECT concat((SELECT sum(xmin::text::bigint) FROM pg_enum), ':',
              (SELECT sum(xmin::text::bigint) FROM pg_attribute WHERE attrelid = ANY ($1::oid[])))
"""


@dataclass(frozen=True)
class _TypeRow:
    category: str
    name: str
    delimiter: str
    base: int
    base_modifier: int
    base_dimensions: int
    element: int
    labels: list[list[str]]  # the OID, the `xmin` and the text of each
    relation: int
    fields: list[list[int]]  # the number and the type of each
    subtypes: list[int]

    @property
    def parts(self) -> list[int]:
        return [oid for oid in (self.base, self.element, *(oid for _, oid in self.fields), *self.subtypes) if oid]


class CatalogTypes:
    """Some types, and all the types that those are made of."""

    def __init__(self, connection: Connection, type_ids: Iterable[int]) -> None:
        sql = _TYPES.format(multirange="rngmultitypid" if connection.version >= 14 else "rngtypid")
        self._rows: dict[int, _TypeRow] = {}
        wanted = set(type_ids)
        while wanted:
            found = {oid: _TypeRow(*row) for oid, *row in connection.query(sql, list(wanted))}
            self._rows |= found
            wanted = {part for row in found.values() for part in row.parts} - self._rows.keys()

    def resolved(self, type_id: int, modifier: int, dimensions: int = 0) -> PgType:
        row = self._rows[type_id]
        if row.base:
            return replace(self.resolved(row.base, row.base_modifier, row.base_dimensions), delimiter=row.delimiter)
        if row.element:
            return PgType("array", modifier, self.resolved(row.element, modifier), dimensions, row.delimiter)
        labels = tuple(label for _, _, label in row.labels)
        return PgType(_KINDS.get(row.category, row.name), modifier, delimiter=row.delimiter, labels=labels)

    def printing(self, type_id: int) -> dict[str, str]:
        """Return a version of all that DDL can change in the text of the type's values.

        A label's version is its `xmin`, which also shows a rename that has been undone.
        """
        row = self._rows[type_id]
        found = {_LABEL + oid: version for oid, version, _ in row.labels}
        found |= {f"{_COMPOSITE}{row.relation}": str(row.fields)} if row.relation else {}
        return found | {key: version for part in row.parts for key, version in self.printing(part).items()}


def printing_version(connection: Connection, keys: Iterable[str]) -> str:
    """Return a text that changes with any enum, and with the composite types among these keys of `printing`."""
    relations = {int(key.removeprefix(_COMPOSITE)) for key in keys if key.startswith(_COMPOSITE)}
    return str(connection.value(_VERSION, sorted(relations)))
