"""Reads tables' definitions from the catalog. No query here locks a table, so none waits for DDL or holds it up."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from lakeflow_cdc.model.errors import OutdatedError
from lakeflow_cdc.model.names import Selection, TableName
from lakeflow_cdc.model.text.globs import is_exact
from lakeflow_cdc.sources.postgres.client.connection import Connection
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.schema.catalog_types import CatalogTypes
from lakeflow_cdc.sources.postgres.schema.definition import Partition, PgColumn, PgTable, ReplicaIdentity
from lakeflow_cdc.sources.postgres.schema.membership import FIRST_WITH_GENERATED, Publication, read_publication

ONE_MOMENT = "ISOLATION LEVEL REPEATABLE READ, READ ONLY"
_TABLES = """
SELECT nspname::text, relname::text, c.oid,
  c.oid IN (SELECT objid FROM pg_depend WHERE refclassid = 'pg_extension'::regclass AND deptype = 'e'
                                          AND classid = 'pg_class'::regclass)
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'p') AND NOT relispartition AND relpersistence <> 't'
  AND nspname NOT IN ('pg_catalog', 'information_schema')
"""
_TREE = """
WITH RECURSIVE tree (root, oid, link) AS (
  SELECT oid, oid, 0::bigint FROM unnest($1::oid[]) oid
  UNION ALL
  SELECT root, inhrelid, i.xmin::text::bigint FROM tree JOIN pg_inherits i ON inhparent = tree.oid
  JOIN pg_class ON pg_class.oid = inhrelid AND relispartition
)
"""
_ACCESS = """
coalesce(pg_has_role(relowner, 'USAGE'), false),
coalesce(has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(c.oid, 'SELECT'), false),
relrowsecurity AND row_security_active(c.oid)
"""
_VERSIONS = f"""{_TREE}
SELECT root, md5(string_agg(concat_ws(' ', c.oid, c.xmin, link, relnamespace, {_ACCESS},
  (SELECT sum(xmin::text::bigint) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0),
  (SELECT sum(xmin::text::bigint) FROM pg_index WHERE indrelid = c.oid)), ',' ORDER BY c.oid))
FROM tree JOIN pg_class c USING (oid) GROUP BY root
"""
_RELATIONS = f"""{_TREE}
SELECT root, c.oid, nspname::text, relname::text, relnamespace, relkind::text, relpersistence = 'p', relfilenode,
  reltoastrelid, relnatts, relreplident::text, link,
  (SELECT max(xmin::text) FROM pg_depend
   WHERE classid = c.tableoid AND objid = c.oid AND objsubid = 0 AND refclassid = n.tableoid),
  (SELECT indkey[0:indnkeyatts - 1] FROM pg_index WHERE indrelid = c.oid AND indisreplident AND indisvalid),
  (SELECT indkey[0:indnkeyatts - 1] FROM pg_index WHERE indrelid = c.oid AND indisprimary AND indimmediate),
  EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND NOT indimmediate),
  relispartition AND EXISTS (
    SELECT FROM pg_attribute a JOIN pg_attribute ctid USING (attrelid)
    WHERE attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped AND ctid.attname = 'ctid' AND ctid.attnum < 0
      AND a.xmin = ctid.xmin AND a.cmin = ctid.cmin),
  pg_get_userbyid(relowner)::text, {_ACCESS}
FROM tree JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace ORDER BY c.oid
"""
_MEMBERS = f"""{_TREE}
SELECT root, c.oid, nspname::text, relname::text
FROM tree JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid <> root ORDER BY c.oid
"""
_COLUMNS = """
SELECT attrelid, attnum, attname::text, atttypid, atttypmod, attndims, format_type(atttypid, atttypmod),
  a.xmin::text::bigint, attcollation, attnotnull, attgenerated::text,
  CASE WHEN attgenerated <> '' THEN ARRAY(
    SELECT DISTINCT refobjsubid FROM pg_depend LEFT JOIN pg_attrdef d ON classid = d.tableoid AND objid = d.oid
    WHERE refclassid = 'pg_class'::regclass AND refobjid = attrelid AND refobjsubid NOT IN (0, attnum)
      AND ((adrelid, adnum) = (attrelid, attnum) OR (classid, objid, objsubid) = (refclassid, attrelid, attnum))
    ORDER BY 1) END,
  CASE WHEN atthasmissing THEN array_to_string(attmissingval, '') END
FROM pg_attribute a WHERE attrelid = ANY ($1::oid[]) AND attnum > 0 AND NOT attisdropped ORDER BY attrelid, attnum
"""


@dataclass(frozen=True)
class Described:
    """A table's definition, with what capture must not store of it."""

    table: PgTable
    # By number, the text of the value that a column has in the rows from before it was added. A column is left out
    # if its partitions differ in that.
    missing_values: Mapping[int, str | None]


@dataclass(frozen=True)
class _RelationRow:
    oid: int
    schema: str
    name: str
    schema_oid: int
    kind: str
    is_logged: bool
    filenode: int
    toast: int
    last_number: int
    identity: ReplicaIdentity
    link: int
    schema_link: str | None  # the `xmin` of the row that ties it to its schema
    identity_index: list[int] | None
    primary_key: list[int] | None
    has_deferrable_key: bool
    is_original: bool
    owner: str
    is_owned: bool
    is_readable: bool
    has_row_security: bool

    @property
    def key(self) -> tuple[int, ...]:
        """A partitioned table goes by its primary key, since a new partition does not inherit its replica identity."""
        return tuple((self.identity_index if self.identity == "i" and self.kind != "p" else self.primary_key) or ())


@dataclass(frozen=True)
class _ColumnRow:
    number: int
    name: str
    type_id: int
    modifier: int
    dimensions: int
    declared: str
    version: int
    collation: int
    is_required: bool
    generated: str
    inputs: list[int] | None
    missing_value: str | None


def list_included(connection: Connection, selection: Selection) -> dict[TableName, int]:
    """Return the OID of each included table. A partition counts as a part of its root.

    An extension's own table, such as `spatial_ref_sys`, is included only by its exact name.
    """
    rows = [(TableName(schema, table), oid, is_its) for schema, table, oid, is_its in connection.query(_TABLES)]
    return {
        name: oid
        for name, oid, is_of_extension in sorted(rows)
        if name in selection and (not is_of_extension or name.quoted in selection.include)
    }


def exactly_excluded(selection: Selection) -> Selection:
    """Return the tables that `exclude` names exactly. What comes from them must not land under another name."""
    return Selection(tuple(filter(is_exact, selection.exclude)))


def outline_all(connection: Connection, selection: Selection) -> dict[TableName, PgTable]:
    """Return only the name and the OID of each of these tables, and of its partitions."""
    oids, partitions = list_included(connection, selection) if selection.include else {}, defaultdict(list)
    for root, oid, schema, table in connection.query(_MEMBERS, list(oids.values())) if oids else ():
        partitions[root].append(Partition(oid, TableName(schema, table), False, 0, 0))
    return {name: PgTable(oid, name, (), 0, 0, partitions=tuple(partitions[oid])) for name, oid in oids.items()}


def versions(connection: Connection, oids: Collection[int]) -> dict[int, str]:
    """Return for each table a text that changes with its definition, but not with its types or the publication."""
    return dict(connection.query(_VERSIONS, list(oids)))


def describe(connection: Connection, config: PostgresConfig, name: TableName) -> PgTable:
    """Return the table's definition. Raise OutdatedError if there is no such table."""
    with connection.transaction(ONE_MOMENT):
        rows = connection.query(f"{_TABLES} AND nspname = $1 AND relname = $2", name.database, name.table)
        found = describe_all(connection, [oid for _, _, oid, _ in rows], read_publication(connection, config))
    if name not in found:
        raise OutdatedError("It is gone from the source.")
    return found[name].table


def describe_included(connection: Connection, config: PostgresConfig) -> dict[TableName, PgTable]:
    with connection.transaction(ONE_MOMENT):
        oids = list_included(connection, config.selection).values()
        found = describe_all(connection, oids, read_publication(connection, config))
    return {name: described.table for name, described in found.items()}


def describe_all(connection: Connection, oids: Collection[int], publication: Publication) -> dict[TableName, Described]:
    """Describe the tables. Call this in a transaction of `ONE_MOMENT`."""
    if not oids:
        return {}
    trees, columns = defaultdict[int, list[_RelationRow]](list), defaultdict[int, list[_ColumnRow]](list)
    for root, *row in connection.query(_RELATIONS, list(oids)):
        trees[root].append(_RelationRow(*row))
    for oid, *row in connection.query(_COLUMNS, [relation.oid for tree in trees.values() for relation in tree]):
        columns[oid].append(_ColumnRow(*row))
    types = CatalogTypes(connection, (column.type_id for root in trees for column in columns[root]))
    streamed = ("", "s") if connection.version >= FIRST_WITH_GENERATED else ("",)
    found = (_described(root, tree, columns, types, streamed, publication) for root, tree in trees.items())
    return {described.table.name: described for described in found}


def _described(
    oid: int,
    tree: Sequence[_RelationRow],
    columns: Mapping[int, Sequence[_ColumnRow]],
    types: CatalogTypes,
    streamed: Collection[str],
    publication: Publication,
) -> Described:
    root, below = next(row for row in tree if row.oid == oid), [row for row in tree if row.oid != oid]
    own = [row for row in columns[oid] if row.generated in streamed]
    numbers = {row.name: row.number for row in columns[oid]}
    name, has_generated = TableName(root.schema, root.name), any(row.generated for row in own)
    printing = {key: version for row in own for key, version in types.printing(row.type_id).items()}
    schema = root.schema_oid, root.schema_link
    table = PgTable(
        oid,
        name,
        tuple(_column(row, types) for row in own),
        root.last_number,
        root.filenode,
        root.identity,
        root.key,
        root.has_deferrable_key,
        root.is_logged,
        root.kind == "p",
        tuple(_partition(row, columns[row.oid], numbers) for row in below),
        tuple((row.name, row.generated == "v") for row in columns[oid] if row.generated not in streamed),
        tuple(sorted(printing.items())),
        publication.membership(name, oid, schema, [row.oid for row in below], root.kind == "p", has_generated),
        root.owner,
        root.is_owned,
        root.is_readable,
        root.has_row_security,
        0 if oid in publication.tables else root.toast,
    )
    values = defaultdict[str, set[str]](set)
    for row in (row for relation in tree for row in columns[relation.oid]):
        if row.missing_value is not None:
            values[row.name].add(row.missing_value)
    agreed = (row for row in own if len(values[row.name]) <= 1)
    return Described(table, {row.number: next(iter(values[row.name]), None) for row in agreed})


def _column(row: _ColumnRow, types: CatalogTypes) -> PgColumn:
    return PgColumn(
        row.number,
        row.name,
        types.resolved(row.type_id, row.modifier, row.dimensions),
        row.type_id,
        row.modifier,
        row.declared,
        row.version,
        row.collation,
        row.is_required,
        None if row.inputs is None else tuple(row.inputs),
    )


def _partition(row: _RelationRow, columns: Sequence[_ColumnRow], root_numbers: Mapping[str, int]) -> Partition:
    in_root = {column.number: root_numbers[column.name] for column in columns}
    order = tuple(in_root.values())
    return Partition(
        row.oid,
        TableName(row.schema, row.name),
        row.kind != "p",
        row.filenode,
        row.link,
        row.is_original,
        None if order == tuple(sorted(order)) else order,
        row.identity,
        tuple(in_root[number] for number in row.key),
        row.is_logged and row.kind != "f",
        row.toast,
    )
