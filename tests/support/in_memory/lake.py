"""A `Lake` whose tables keep every version. It fails the test on a write that would harm a real table silently."""

import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from threading import RLock

import pyarrow as pa
import pytest
from pyspark.errors import AnalysisException

from lakeflow_cdc.compute.arrow import rows_with_keys
from lakeflow_cdc.lake.files.edits import DataFile, Edit, NeedsSparkError
from lakeflow_cdc.lake.files.table import StoredFile
from lakeflow_cdc.lake.protocol import FOREIGN, DirectMerge, DirectWrites, LostRaceError, TableStats
from lakeflow_cdc.lake.sql.table import OURS, SqlTable
from lakeflow_cdc.model.log.bounds import ends_of
from lakeflow_cdc.model.log.segment import DELETE
from lakeflow_cdc.model.schema.layout import Layout
from lakeflow_cdc.model.schema.table import OP, Column, arrow_schema, arrow_type
from lakeflow_cdc.model.text.spark_sql import quote
from lakeflow_cdc.telemetry.failpoints import failpoint
from tests.support.in_memory.expressions import Partial, Rows, column, hashable, lit, parsed, when
from tests.support.in_memory.frames import tuples_of

_ROW_OPERATIONS = {"append", "merge", "update", "delete", "overwrite"}


@dataclass(frozen=True)
class Version:
    operation: str
    owner: str
    columns: tuple
    tuples: list
    note: str | None = None
    layout: Layout = field(default_factory=Layout)
    properties: dict = field(default_factory=dict)
    reshaped: str = ""  # the mark of the last rewrite

    @property
    def rows(self):
        return Rows(tuple(field.name for field in self.columns), self.tuples)

    @property
    def arrow(self):
        return _arrow(self.columns, self.tuples)

    @property
    def changes_rows(self):
        return self.operation in _ROW_OPERATIONS


@dataclass(frozen=True)
class _Editor:
    in_pieces: Callable
    version: Version

    def __call__(self, changes):
        return self.in_pieces([changes])

    def stored(self, keys, columns):
        rows = self.version.arrow
        return [rows.select(columns).slice(number, 1) for number in rows_with_keys(rows, keys, keys.column_names)]


class Lake:
    def __init__(self, spark):
        self.spark, self.lock = spark, RLock()
        self.histories, self.files = {}, {}  # the versions of each table; the rows of each file
        self.is_plain = True  # whether tables take files from tasks, or only Spark's writer and MERGE

    def table(self, name):
        self.spark.tables[str(name)] = table = Table(self, name)
        return table

    def session(self):
        return self.spark

    def problems(self):
        return []


class Table(Partial):
    """Each commit lies between the failpoints `lake.commit` and `lake.committed`, with `table` and `operation`."""

    location = None
    require_fit = SqlTable.require_fit

    def __init__(self, lake, name):
        self._lake, self._name = lake, name
        self.sql_name, self.display_name = str(name), f"memory.{name}"

    @property
    def history(self):
        if not self.exists():
            raise AnalysisException(f"[TABLE_OR_VIEW_NOT_FOUND] The table {self.sql_name} cannot be found.")
        return self._lake.histories[self._name]

    @property
    def _now(self):
        return self.history[-1]

    def _commit(self, operation, on=None, note=None, **changed):
        """Add a version. If `on` is given, it must still be the current version."""
        failpoint("lake.commit", table=self._name, operation=operation)
        with self._lake.lock:
            if on and on is not self._now:
                raise LostRaceError(f"{self.sql_name} has another version by now")
            if operation == "create":
                if self.exists():
                    raise AnalysisException(f"[TABLE_OR_VIEW_ALREADY_EXISTS] {self.sql_name}")
                self._lake.histories[self._name] = [Version(operation, tuples=[], **changed)]
            else:
                version = replace(self._now, operation=operation, note=note, **changed)
                self.history.append(replace(version, tuples=tuples_of(version.arrow)))  # which checks the types
        failpoint("lake.committed", table=self._name, operation=operation)

    def exists(self):
        return self._name in self._lake.histories

    def owner(self):
        return self._lake.histories.get(self._name, [Version("", None, (), [])])[-1].owner

    def is_arranged_as(self, layout):
        return self._now.layout.arrangement == layout.arrangement

    def stats(self):
        return TableStats(self.version(), 1, self._now.arrow.nbytes) if self.exists() else None

    def size(self):
        return self.stats().bytes

    def count_written_bytes(self):
        return None

    def damage(self, with_spark=False):
        return None if self.exists() else f"There is no table at {self.display_name}."

    def layout_warning(self, layout):
        return None

    def write_problems(self):
        return []

    def version(self):
        return len(self.history) - 1

    def kept_versions(self):
        return None

    def has_too_many_snapshots(self):
        return False

    def columns(self):
        return self._now.columns

    def commit_metadata_history(self):
        return [version.note for version in self.history if version.note]

    def properties(self):
        return self._now.properties

    def read(self, version=None):
        rows = self.history[-1 if version is None else version].rows
        return self._lake.spark.frame(rows.names, rows.tuples)

    def descends_from(self, version):
        return self.version() >= version

    def has_more_row_commits(self, after, through, than):
        return sum(version.changes_rows for version in self.history[after + 1 : through + 1]) > than

    def create(self, schema, copy_id, layout):
        self._commit("create", owner=copy_id, columns=_bare_columns(schema.landed_columns), layout=layout)

    def occupy(self):
        """Create the table as someone else's."""
        self._commit("create", owner=FOREIGN, columns=())

    def drop(self):
        if self.exists():
            failpoint("lake.commit", table=self._name, operation="drop")
            del self._lake.histories[self._name]
            failpoint("lake.committed", table=self._name, operation="drop")

    def direct_writes(self):
        def append(files, note):
            self._append([row for file in files for row in self._lake.files[file.name]], note)

        def write(batches, key_names=()):
            return list(filter(None, [self._file([row for rows in batches for row in self._of_arrow(rows)])]))

        return DirectWrites(write, append) if self._lake.is_plain else None

    def append(self, rows, note):
        self._append(_in_order(rows, self.columns()), note)

    def _append(self, tuples, note):
        self._commit("append", note=note, tuples=self._now.tuples + tuples)

    def _file(self, tuples):
        self._lake.files[name := uuid.uuid4().hex] = tuples
        return DataFile(name, 0, len(tuples), "") if tuples else None

    def _of_arrow(self, rows):
        if set(rows.schema) != set(wanted := arrow_schema(self.columns())):
            pytest.fail(f"{self.sql_name} was given a file of {rows.schema}, and has {wanted}")
        return tuples_of(rows.select(wanted.names))

    def why_spark(self, schema, layout, merges, as_created=False):
        return None if self._lake.is_plain else "It is not plain."

    def file_table(self, schema):
        raise NeedsSparkError("It has no files.")

    def direct_merge(self, schema, bounds):
        read = self._now
        if not (self._lake.is_plain and schema.key) or set(read.columns) != set(_bare_columns(schema.landed_columns)):
            raise NeedsSparkError("It is not plain.")

        def edit(pieces):
            changes = [row for piece in pieces for row in self._of_arrow(piece)]
            merged = _merged(read, changes, schema, bounds, deletes=True)
            return Edit() if merged is None else Edit(list(filter(None, [self._file(merged)])), ["all"])

        def commit(edit):
            self._commit("merge", read, tuples=[row for file in edit.added for row in self._lake.files[file.name]])

        return DirectMerge(_Editor(edit, read), commit)

    def merge(self, changes, schema, bounds, deletes=True, ranges=None, is_small=False):
        read = self._now
        if set(read.columns) != set(_bare_columns(schema.landed_columns)):
            raise AnalysisException(f"[UNRESOLVED_COLUMN] {self.sql_name} has the columns {read.rows.names}.")
        if (merged := _merged(read, _in_order(changes, read.columns), schema, bounds, deletes)) is not None:
            self._commit("merge", read, tuples=merged)

    def update(self, values, where):
        read, chosen = self._now, parsed(where)
        rows = self.read().withColumns(
            {name: when(chosen, parsed(sql)).otherwise(column(quote(name))) for name, sql in values.items()}
        )
        self._commit("update", read, tuples=rows.compute())

    def delete(self, where="TRUE"):
        self._commit("delete", self._now, tuples=self.read().where(~parsed(where).eqNullSafe(True)).compute())

    def reshape(self, schema_diff, mark, layout):
        """As in the formats, a rewrite knows by its mark that it was done, and any other change by the columns."""
        read, columns = self._now, _bare_columns(schema_diff.new.landed_columns)
        if not schema_diff.touches_no_row(lambda old, new: False):
            if read.reshaped != mark:
                tuples = self.read().selectExpr(*schema_diff.selected).compute()
                self._commit("rewrite", read, columns=columns, tuples=tuples, reshaped=mark)
        elif read.columns != columns:
            current, earlier = read.rows.names, {new: old for old, new in schema_diff.renamed.items()}
            names = (earlier[field.name] if earlier.get(field.name) in current else field.name for field in columns)
            tuples = self.read().select(*(quote(name) if name in current else lit(None) for name in names)).compute()
            self._commit("alter", read, columns=columns, tuples=tuples)

    def replace_with(self, rows, schema, owner, layout, size=0, marks=None):
        if not self.exists():
            self.create(schema, owner, layout)
        columns = _bare_columns(schema.landed_columns)
        defined = {"owner": owner, "layout": layout, "properties": self._now.properties | (marks or {}), "reshaped": ""}
        self._commit("overwrite", columns=columns, tuples=_in_order(rows, columns), **defined)

    def put(self, rows, partition, replace):
        with self._lake.lock:
            if not self.exists():
                kinds = {arrow_type(name): name for name in ("string", "bigint", "timestamp")}
                self._commit(
                    "create", owner=OURS, columns=tuple(Column(field.name, kinds[field.type]) for field in rows.schema)
                )
            others = self.read().where(column(partition) != rows[partition][0].as_py()) if replace else self.read()
            self._commit("put", tuples=others.compute() + self._of_arrow(rows))

    def set_properties(self, properties):
        self._commit("properties", properties=self._now.properties | properties)

    def set_owner(self, owner):
        self._commit("properties", owner=owner)

    def purge(self):
        self._commit("purge")  # the earlier versions stay, for the test to look at
        return []

    def data_files(self, schema, layout):
        """Each commit of rows has left a small file, and each compaction has made one of those."""
        files = []
        for number, version in enumerate(self.history):
            if version.changes_rows or version.operation == "compact":
                files = [*(files if version.changes_rows else ()), StoredFile(str(number), 1000, {})]
        return {"": files}

    def rewrite(self, pieces, schema, layout):
        self._commit("compact")

    def optimize(self, schema, layout):
        """It has no files."""

    def expire(self, layout, retain, unlock=None):
        """Every version stays, for the test to look at."""

    def settle(self, schema, layout):
        """`replace_with` leaves nothing to do."""


def _bare_columns(columns):
    return tuple(Column(field.name, field.lake_type) for field in columns)


def _arrow(columns, tuples):
    schema = arrow_schema(columns)
    return pa.table([[row[index] for row in tuples] for index in range(len(schema))], schema=schema)


def _in_order(frame, columns):
    return frame.select(*(quote(field.name) for field in columns)).compute()


def _merged(version, changes, schema, bounds, deletes):
    """Return the rows that the MERGE of `lake/sql/merge.py` leaves, or None if it would write nothing."""
    names, op = schema.key_names or [field.name for field in schema.columns], version.rows.index(OP)
    indexes = [version.rows.index(name) for name in names]

    def key(row):
        return hashable(row[index] for index in indexes)

    matching = [row for row in changes if schema.key or row[op] == DELETE]
    if doubled := [values for values, times in Counter(map(key, matching)).items() if times > 1]:
        pytest.fail(f"A MERGE has several changes for the keys {doubled}")
    for name in bounds.keys() & names:
        ends = ends_of(_arrow(version.columns, matching)[name])
        if not all(bounds[name][0] <= end <= bounds[name][1] for end in ends):
            pytest.fail(f"A MERGE has changes of {name} outside {bounds[name]}, which would match no row")
    changed = set(map(key, matching))
    kept = [row for row in version.tuples if key(row) not in changed]
    arrivals = [row for row in changes if not (deletes and row[op] == DELETE)]
    return kept + arrivals if arrivals or len(kept) < len(version.tuples) else None
