"""DataFrames. As in Spark, each action computes the rows again, and a task's error comes back only as text."""

import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress, product
from threading import local
from types import SimpleNamespace

import pyarrow as pa
from pyspark.errors import PythonException
from pyspark.sql import Row
from pyspark.sql.pandas.types import to_arrow_schema

from lakeflow_cdc.model.text.spark_sql import quote
from lakeflow_cdc.telemetry.failpoints import failpoint
from tests.support.in_memory.expressions import Aggregate, Partial, Rows, column, hashable, lit, parsed, unsupported

task = local()


class Observation:
    get: dict


@dataclass(frozen=True)
class Frame(Partial):
    sparkSession: object
    names: tuple
    compute: Callable[[], list]
    qualifier: str = ""
    partitioned_by: str | None = None

    @property
    def columns(self):
        return list(self.names)

    def rows(self):
        return Rows(self.names, self.compute())

    def collect(self):
        return [Row(*self.names)(*row) for row in self.compute()]

    def count(self):
        return len(self.compute())

    def isEmpty(self):
        return not self.compute()

    def localCheckpoint(self):
        rows = self.compute()
        return replace(self, compute=lambda: rows)

    def persist(self):
        rows = cache(self.compute)
        self.sparkSession.persisted.add(
            kept := replace(self, compute=lambda: rows() if kept in self.sparkSession.persisted else self.compute())
        )
        return kept

    def unpersist(self):
        self.sparkSession.persisted.remove(self)

    def _then(self, step, names=None):
        return Frame(self.sparkSession, tuple(self.names if names is None else names), lambda: step(self.rows()))

    def select(self, *wanted):
        if all(isinstance(item, Aggregate) for item in wanted):
            return self._then(lambda rows: [tuple(item.of_all(rows) for item in wanted)], map(str, range(len(wanted))))
        names = (column(item).name for item in wanted)
        selected = self._then(lambda rows: list(zip(*map(rows.values, wanted), strict=True)), names)
        if column(wanted[-1]).explodes:
            return selected._then(lambda rows: [(*row[:-1], value) for row in rows.tuples for value in row[-1]])
        return selected

    def selectExpr(self, *wanted):
        return self.select(*map(parsed, wanted))

    def withColumn(self, name, value):
        return self.withColumns({name: value})

    def withColumns(self, values):
        kept = {name: column(quote(name)) for name in self.names}
        return self.select(*(value.alias(name) for name, value in (kept | values).items()))

    def drop(self, *names):
        return self.select(*(quote(name) for name in self.names if name not in names))

    def where(self, condition):
        condition = parsed(condition) if isinstance(condition, str) else condition
        return self._then(lambda rows: list(compress(rows.tuples, rows.values(condition))))

    def limit(self, count):
        return self._then(lambda rows: rows.tuples[:count])

    def distinct(self):
        return self._then(lambda rows: list({hashable(row): row for row in rows.tuples}.values()))

    def union(self, other):
        assert len(self.names) == len(other.names)
        return self._then(lambda rows: rows.tuples + other.compute())

    def unionByName(self, other, allowMissingColumns=False):
        names = list(dict.fromkeys(self.names + other.names))
        assert allowMissingColumns or len(names) == len(self.names) == len(other.names)
        first, second = (
            side.select(*(column(quote(name)) if name in side.names else lit(None).alias(name) for name in names))
            for side in (self, other)
        )
        return first.union(second)

    def hint(self, _name):
        return self

    def subtract(self, other):
        return self.distinct()._then(lambda rows: [row for row in rows.tuples if row not in other.compute()])

    def alias(self, qualifier):
        return replace(self, qualifier=qualifier)

    def join(self, other, condition, how="inner"):
        if isinstance(condition, str) and how in ("inner", "left"):
            return self._joined_on(other, condition, how)
        if how not in ("left_semi", "left_anti"):
            unsupported(f"{how} join")
        names = tuple(f"{side.qualifier}.{name}" for side in (self, other) for name in side.names)

        def matched(rows):
            pairs = list(product(enumerate(rows.tuples), other.compute()))
            holds = Rows(names, [left + right for (_, left), right in pairs]).values(condition)
            found = {index for (index, _), _ in compress(pairs, holds)}
            return [row for index, row in enumerate(rows.tuples) if (index in found) == (how == "left_semi")]

        return self._then(matched)

    def _joined_on(self, other, name, how):
        rest = other.drop(name).names

        def joined(rows):
            matches = defaultdict(list)
            for value, *others in other.select(*map(quote, (name, *rest))).compute():
                matches[value].append(tuple(others))
            no_match = [(None,) * len(rest)] if how == "left" else []
            return [row + others for row in rows.tuples for others in matches[row[rows.index(name)]] or no_match]

        return self._then(joined, self.names + rest)

    def groupBy(self, name):
        counted = self._then(lambda rows: list(Counter(rows.values(name)).items()), (name, "count"))
        return SimpleNamespace(count=lambda: counted)

    def coalesce(self, _partitions):
        return self  # there is one

    def repartition(self, partitions, name=None, *_names):
        """Only `mapInArrow` sees the partitions, and only if it comes next and their number is given."""
        return replace(self, partitioned_by=name) if name and isinstance(partitions, int) else self

    def sortWithinPartitions(self, name):
        return self._then(lambda rows: sorted(rows.tuples, key=lambda row: row[rows.index(name)]))

    def observe(self, observation, measure):
        def observed(rows):
            observation.get = measure(rows)
            return rows.tuples

        return self._then(observed)

    def mapInArrow(self, function, schema):
        names = names_in(schema)

        def attempt(rows, number):
            task.context = SimpleNamespace(partitionId=lambda: 0, attemptNumber=lambda: number)
            columns = [[row[index] for row in rows.tuples] for index in range(len(rows.names))]
            try:
                batches = list(function(iter([pa.record_batch(columns, names=list(rows.names))])))
            finally:
                task.context = None
            if not isinstance(schema, str):
                batches = [batch.cast(to_arrow_schema(schema)) for batch in batches]
            return [row for batch in batches for row in tuples_of(batch)]

        def mapped(rows):
            self.sparkSession.python_stages += 1
            failpoint("spark.stage", rows=rows)
            if not self.partitioned_by:
                return in_a_task(rows)
            partitions = defaultdict(list)
            for row in rows.tuples:
                partitions[row[rows.index(self.partitioned_by)]].append(row)
            # A shuffle keeps no order.
            return [row for partition in partitions.values() for row in in_a_task(Rows(rows.names, partition[::-1]))]

        def in_a_task(rows):
            for number in range(self.sparkSession.task_attempts):
                try:
                    return attempt(rows, number)
                except Exception:
                    text = traceback.format_exc()
            raise PythonException(f"\n  An exception was thrown from the Python worker.\n{text}")

        return self._then(mapped, names)


def names_in(schema):
    return tuple(field.split()[0] for field in schema.split(",")) if isinstance(schema, str) else tuple(schema.names)


def tuples_of(table):
    return list(zip(*(values.to_pylist() for values in table.columns), strict=True))
