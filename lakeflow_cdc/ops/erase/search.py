"""Finds the rows to erase, in all versions of the targets and of their children. It changes nothing."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from operator import and_

import sqlglot
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from sqlglot import TokenType
from sqlglot.errors import TokenError

from lakeflow_cdc.apply.merge import modes
from lakeflow_cdc.apply.merge.decode import union
from lakeflow_cdc.apply.merge.keyless import having
from lakeflow_cdc.lake.leftover_files import LACKING, every_row
from lakeflow_cdc.lake.locations import FolderAt
from lakeflow_cdc.lake.protocol import Lake, LakeTable
from lakeflow_cdc.model.log.cascades import Comparison
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.rules.table_rule import may_use
from lakeflow_cdc.model.schema.target import SOURCE, find
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.model.text.spark_sql import quote
from lakeflow_cdc.ops.erase import reach
from lakeflow_cdc.ops.erase.reach import Link

_ROUTE, _FOUND = "_cdc_route", "_cdc_found"
_BY_NAME = "Erase them from this table by its own columns."


def columns_in(condition: str, names: Iterable[str]) -> list[str]:
    """Those that it may use."""
    try:
        tokens = sqlglot.tokenize(condition, read="spark")
    except TokenError:
        return [name for name in names if may_use(condition, name)]
    before_a_star = {first.token_type for first, second in pairwise(tokens) if second.token_type == TokenType.STAR}
    uses_all = before_a_star & {TokenType.L_PAREN, TokenType.COMMA, TokenType.DOT}
    words = {token.text.casefold() for token in tokens if token.token_type != TokenType.STRING}
    return [name for name in names if uses_all or name.casefold() in words]


class Searched:
    """One target. Its rows go by `names`: their key, or with none, all their columns."""

    def __init__(
        self,
        table: LakeTable,
        copies: Sequence[Copy],
        dropped: Collection[Copy],
        wanted: Collection[str],
        folder_at: FolderAt,
    ) -> None:
        self.table, self.copies, columns = table, copies, table.columns()
        self.shape = modes.keyed_for(copies[0].shape.holding(columns), copies)
        self.names = self.shape.rows.key_names or [one.name for one in self.shape.rows.columns]
        self.stored = table.read(table.version())
        self.current = modes.current(self.stored, self.shape)
        if labels := [copy.label for copy in copies if copy in dropped]:  # the source has none of their rows
            self.current = self.current.where(~F.col(SOURCE).isin(labels) if self.shape.merged else F.lit(False))
        self.left: list[str] = []
        wanted = {name.casefold() for name in (*wanted, *self.names)}
        needed = [one for one in columns if one.name.casefold() in wanted]
        now = self.stored.select(*(quote(one.name) for one in needed), F.array().cast("array<string>").alias(LACKING))
        if (files := every_row(table, needed, folder_at)) is None:
            self.left.append("Its files cannot be read from here, so only its current version is searched.")
        self.ever = (now if files is None else now.union(files)).distinct().localCheckpoint()
        nameless = _lacks(self.shape.rows.key_names) | (F.size(LACKING) == len(needed))
        if not self.ever.where(nameless).isEmpty():
            self.left.append("Some of its old files are unreadable or lack its key, and are not searched.")
        self.ever = self.ever.where(~nameless)
        self.gone = self.named(self.ever).limit(0)  # found, and deleted in the source
        self.deleted, self.still_in_source = 0, 0

    def named(self, rows: DataFrame) -> DataFrame:
        return rows.select(*map(quote, self.names)).distinct()

    def deleted_among(self, rows: DataFrame) -> DataFrame:
        return self.named(rows).subtract(self.current.select(*map(quote, self.names)))

    def add(self, rows: DataFrame) -> bool:
        """Return whether any that the source has deleted is new."""
        self.gone, before = self.gone.union(self.deleted_among(rows)).distinct().localCheckpoint(), self.deleted
        self.deleted = self.gone.count()
        return self.deleted > before

    @property
    def past(self) -> DataFrame:
        """What its current version has of the rows that are gone."""
        return having(self.stored, self.gone, self.names)


@dataclass(eq=False)
class _Relation:
    """The links between two targets that are alike, as those of shards are."""

    links: list[Link]
    child: Searched
    parent: Searched
    matched: DataFrame | None = None  # references that meet the condition by themselves

    def __post_init__(self) -> None:
        self.key = self.links[0].key

    def references(self) -> list[Column]:
        """Of a row of the child."""
        routes = [F.lit(one.label) for link in self.links for one in (link.child, link.parent)]
        route = F.try_element_at(F.create_map(*routes), F.col(SOURCE)) if self.child.shape.merged else routes[1]
        return self._compared(route, self.key.columns)

    def referenced(self, rows: DataFrame) -> DataFrame:
        """What refers to those rows of the parent."""
        route = F.col(SOURCE) if self.parent.shape.merged else F.lit(self.links[0].parent.label)
        return _as_values(rows, self._compared(route, self.key.parent_columns))

    @property
    def erased(self) -> DataFrame:
        values = self.referenced(having(self.parent.ever, self.parent.gone, self.parent.names))
        return values if self.matched is None else values.union(self.matched).distinct()

    def marked(self, rows: DataFrame, values: DataFrame) -> DataFrame:
        """Rows of the child, with whether each refers to one of the values."""
        equal = reduce(and_, (own == F.col(name) for own, name in zip(self.references(), values.columns, strict=True)))
        joined = rows.join(values, equal, "left")
        return joined.withColumn(_FOUND, F.col(_ROUTE).isNotNull()).drop(*values.columns)

    def referring(self, rows: DataFrame) -> DataFrame:
        return self.marked(rows, self.erased).where(_FOUND).drop(_FOUND)

    @property
    def orphans(self) -> DataFrame:
        """Rows of the child whose parent is in no version."""
        whole = reduce(and_, (one.isNotNull() for one in self.references()))
        return self.marked(self.child.ever.where(whole), self.referenced(self.parent.ever)).where(~F.col(_FOUND))

    def decide_by_key(self, condition: str) -> None:
        """A condition on the parent's key alone needs no row of the parent."""
        pairs = zip(self.key.columns, self.key.parent_columns, strict=True)
        rows = self.orphans.select(
            F.struct(*_numbered(self.references())).alias(_ROUTE), *(F.col(quote(own)).alias(its) for own, its in pairs)
        )
        self.matched = rows.where(F.expr(condition)).select(f"{_ROUTE}.*").distinct().localCheckpoint()

    def _compared(self, route: Column, names: Iterable[str]) -> list[Column]:
        comparisons = self.key.comparisons or [Comparison()] * len(self.key.columns)
        return [route, *(_folded(F.col(quote(name)), how) for name, how in zip(names, comparisons, strict=True))]


class Search:
    def __init__(
        self,
        lake: Lake,
        copies: Sequence[Copy],
        dropped: Collection[Copy],
        named: Collection[TableName],
        condition: str,
        folder_at: FolderAt,
    ) -> None:
        """`copies` are all that the erasure reaches, and `condition` is for the `named` targets."""
        self._copies, self._named, self._condition = copies, named, condition
        links, self.targets, self._used = reach.links(copies), dict[TableName, Searched](), dict[TableName, list[str]]()
        for name in sorted({copy.route.target for copy in copies}, key=lambda name: (name not in named, name)):
            table, own = lake.table(name), [copy for copy in copies if copy.route.target == name]
            self._used[name] = columns_in(condition, (one.name for one in table.columns())) if name in named else []
            wanted = [column for link in links if link.child in own for column in link.key.columns]
            wanted += [column for link in links if link.parent in own for column in link.key.parent_columns]
            self.targets[name] = Searched(table, own, dropped, [*wanted, *self._used[name]], folder_at)
        self._relations = [
            _Relation(alike, self.targets[alike[0].child.route.target], self.targets[alike[0].parent.route.target])
            for alike in _alike(links)
        ]
        self._follow()
        self._count_the_living()
        self._note_the_unknown()

    def detached(self, target: Searched) -> DataFrame | None:
        """The past of its rows that stay, where it refers to an erased row, with NULL for that reference."""
        own = [one for one in self._relations if one.child is target]
        if not own or not target.shape.key or target.shape.mode not in ("history", "append"):
            return None
        staying = target.named(target.current).subtract(
            target.named(union(one.referring(target.current) for one in own))
        )
        rows = having(target.stored, staying, target.names).withColumn("_cdc_changed", F.lit(False))
        for relation in own:
            derived = (pair for link in relation.links for pair in link.child.rule.derive)
            names = [name for name, sql in derived if columns_in(sql, relation.key.columns)]
            held = filter(None, (find(target.shape.values, name) for name in (*relation.key.columns, *names)))
            cleared = {one.name: F.when(~F.col(_FOUND), F.col(quote(one.name))) for one in held}
            cleared = {name: value for name, value in cleared.items() if name not in target.names}
            changes = cleared | {"_cdc_changed": F.col("_cdc_changed") | F.col(_FOUND)}
            rows = relation.marked(rows, relation.erased).withColumns(changes).drop(_FOUND)
        return rows.where("_cdc_changed").drop("_cdc_changed").localCheckpoint()

    def _matching(self, name: TableName) -> DataFrame:
        """A column that a file lacks is unknown there, and not NULL."""
        return self.targets[name].ever.where(~_lacks(self._used[name])).where(F.expr(self._condition))

    def _follow(self) -> None:
        waiting = []
        for name in self._named:
            own = [one for one in self._relations if one.parent is self.targets[name]]
            for relation in own:
                if {column.lower() for column in self._used[name]} <= set(relation.key.parent_columns):
                    relation.decide_by_key(self._condition)
            self.targets[name].add(self._matching(name))
            waiting += own
        while waiting:
            relation = waiting.pop(0)
            if relation.child.add(relation.referring(relation.child.ever)):
                waiting += [one for one in self._relations if one.parent is relation.child and one not in waiting]

    def _count_the_living(self) -> None:
        for name, target in self.targets.items():
            rows = [one.referring(target.current) for one in self._relations if one.child is target]
            if name in self._named:
                rows.append(having(target.current, target.named(self._matching(name)), target.names))
            if rows:
                target.still_in_source = union(one.select(*map(quote, target.names)) for one in rows).distinct().count()

    def _note_the_unknown(self) -> None:
        """A mirror loses all its deleted rows with its old versions. Only a past can keep one that was not found."""
        for target in (one for one in self.targets.values() if one.shape.mode != "mirror"):
            tables = {table for copy in target.copies for table in (copy.table, *reach.ancestors(copy))}
            if target.deleted_among(target.stored).subtract(target.gone).isEmpty():
                continue
            target.left += dict.fromkeys(self._unknown([copy for copy in self._copies if copy.table in tables]))

    def _unknown(self, copies: Sequence[Copy]) -> Iterator[str]:
        for copy in copies:
            for parent in reach.out_of_sight(copy, self._copies):
                yield (
                    f"The lake lacks {parent}, or hides its key otherwise than in {copy.table}, so deleted rows that a "
                    f"cascade reached that way are not found. {_BY_NAME}"
                )
        for one in (one for one in self._relations if one.links[0].child in copies and one.matched is None):
            alike = [other for other in self._relations if other.child is one.child and other.key == one.key]
            orphans = reduce(
                lambda first, second: first.intersect(second), (one.child.named(other.orphans) for other in alike)
            )
            if count := one.child.deleted_among(orphans).subtract(one.child.gone).count():
                yield (
                    f"Deleted rows of {one.links[0].child.route.target} whose row in {one.key.parent} is in no version "
                    f"any more, so that they cannot be told to match: {count:,}. If some do, name that row by "
                    f"{', '.join(one.key.parent_columns)} alone, or erase them by their own columns."
                )


def _alike(links: Iterable[Link]) -> Iterable[list[Link]]:
    groups: dict[object, list[Link]] = {}
    for link in links:
        columns = link.key.columns, link.key.parent_columns, link.key.comparisons
        groups.setdefault((link.child.route.target, link.parent.route.target, columns), []).append(link)
    # Within one group, a route of the child has one parent.
    for group in groups.values():
        by_parent = len({link.child.route for link in group}) < len(group)
        yield from ([link] for link in group) if by_parent else [group]


def _lacks(names: Sequence[str]) -> Column:
    return F.arrays_overlap(LACKING, F.array(*map(F.lit, names)).cast("array<string>"))


def _numbered(values: Sequence[Column]) -> list[Column]:
    return [value.alias(f"{_ROUTE}_{index}" if index else _ROUTE) for index, value in enumerate(values)]


def _as_values(rows: DataFrame, values: Sequence[Column]) -> DataFrame:
    return rows.select(*_numbered(values)).distinct()


def _folded(value: Column, how: Comparison) -> Column:
    value = F.rtrim(value) if how.pads else value
    return F.lower(value) if how.ignores_case or how.loose else value
