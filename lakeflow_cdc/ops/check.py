"""Finds what would keep a pipeline, or one of its tables, from working. It leaves nothing changed."""

import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control import open_control
from lakeflow_cdc.lake import open_lake
from lakeflow_cdc.lake.claims import require_free, require_own
from lakeflow_cdc.model.errors import SourceError, TableError
from lakeflow_cdc.model.schema import TableSchema
from lakeflow_cdc.model.spark_sql import SparkSource
from lakeflow_cdc.model.standing import Standing
from lakeflow_cdc.model.state import Problem
from lakeflow_cdc.model.tables import SourceTable
from lakeflow_cdc.rules.matching import layout_of, rule_of, unmatched
from lakeflow_cdc.sources.protocol import Source
from lakeflow_cdc.storage.folder import Folder
from lakeflow_cdc.topic.client import Topic

_RECOPY = "Run `resnapshot` on it."
_DELTA_ON_S3 = Problem(
    "warning",
    "Open-source Delta on S3 can lose commits if two Spark drivers write one table at a time.",
    "Let only this pipeline write its tables. Its own jobs take turns.",
)


@dataclass(frozen=True)
class Route:
    source: str
    table: str
    location: str  # a folder, or a name in a catalog


@dataclass(frozen=True)
class Check:
    problems: tuple[Problem, ...]
    routes: tuple[Route, ...]

    @property
    def ok(self) -> bool:
        return all(problem.severity == "warning" for problem in self.problems)


def check(config: PipelineConfig, sources: Mapping[str, Source], spark: SparkSource, own_spark: bool) -> Check:
    of_sources = {name: source.problems() for name, source in sources.items()}
    of_lake = lake_problems(config, spark, own_spark)
    problems = [problem for found in of_sources.values() for problem in found] + kafka_problems(config) + of_lake
    usable = {name: sources[name] for name, found in of_sources.items() if not any(one.is_fatal for one in found)}
    outcomes = [] if any(problem.is_fatal for problem in of_lake) else list(_tables(config, usable, spark))
    problems += [outcome for outcome in outcomes if isinstance(outcome, Problem)]
    return Check(tuple(problems), tuple(outcome for outcome in outcomes if isinstance(outcome, Route)))


def kafka_problems(config: PipelineConfig) -> list[Problem]:
    if servers := config.kafka.bootstrap_servers:
        return list(dict.fromkeys(one for name in config.sources for one in Topic.of(config, name, servers).problems()))
    if not config.spark.is_local:
        cause = "The embedded broker listens on loopback, where a Spark on other machines cannot reach it."
    elif not Folder(config.state_location).is_local:
        cause = "The embedded broker keeps its data with the state, so that must be on a local disk."
    else:
        return []
    return [Problem("error", cause, "Set `kafka.bootstrap_servers`.")]


def lake_problems(config: PipelineConfig, spark: SparkSource, own_spark: bool) -> list[Problem]:
    """`own_spark` says that the product would have to start one."""
    if own_spark and not importlib.util.find_spec("pyspark"):
        return [Problem("error", "pyspark is not installed.", "Install lakeflow-cdc with its `spark` extra.")]
    catalogs = {config.sink.catalog, config.control_database and config.control_database[0]}
    if own_spark and "spark_catalog" in catalogs and config.spark.conf.get("spark.sql.catalogImplementation") != "hive":
        cause = (
            "The catalog spark_catalog of a Spark that lakeflow-cdc starts forgets its tables when the command ends."
        )
        fix = "Give it a metastore: set `spark.sql.catalogImplementation: hive` and its address under `spark.conf`."
        return [Problem("error", cause, fix)]
    state = Folder.of(config, config.state).problems("state") if config.state else []
    return open_lake(config, spark).problems() + state + ([_DELTA_ON_S3] if config.is_delta_on_s3 else [])


def _tables(config: PipelineConfig, sources: Mapping[str, Source], spark: SparkSource) -> Iterator[Route | Problem]:
    lake = open_lake(config, spark)
    standings = open_control(config, lake.session).standings()
    with ExitStack() as stack:
        sessions = {name: stack.enter_context(source.connect()) for name, source in sources.items()}
        included = [SourceTable(source, name) for source, session in sessions.items() for name in session.tables()]
        if len(sources) == len(config.sources):
            yield from unmatched(config.rules, included)
        for source in sessions.keys() - {table.source for table in standings}:
            try:
                sessions[source].start_position()
            except SourceError as error:
                cause, _, fix = str(error).rpartition(". ")
                yield Problem("error", f"{cause}.", fix)
        for table in included:
            target, standing = lake.table(table.name), standings.get(table, Standing(None))
            layout, rule = layout_of(config.rules, table), rule_of(config.rules, table.source, table.name)
            try:
                reader = sessions[table.source].table(table.name)
                schema, copy = reader.schema, standing.copy
                if not (copy and target.exists()) or standing.needs_copy(rule):
                    require_free(table, schema, layout, target, included, copy.owners if copy else ())
                elif standing.halt:
                    raise TableError(standing.state(rule)[1])
                else:
                    require_own(target, *copy.owners)
                    if not standing.is_staged and not target.is_arranged_as(layout):
                        raise TableError(
                            f"Its `partition_by` or `cluster_by` is not the one that it was copied with. {_RECOPY}"
                        )
                    yield from _rule_changes(table, schema, copy.schema)
            except TableError as error:
                cause, _, fix = str(error).rpartition(". ")
                yield Problem("table", f"{table}: {f'{cause}.' if cause else fix}", fix if cause else "Exclude it.")
            else:
                yield from reader.warnings()
                yield from _unlanded_ancestors(config, table, schema)
                yield Route(table.source, str(table), target.place)


def _rule_changes(table: SourceTable, now: TableSchema, landed: TableSchema) -> Iterator[Problem]:
    """From here, a changed rule looks like DDL that the pipeline has yet to reach."""
    if (set(now.key_names), set(now.foreign_keys)) != (set(landed.key_names), set(landed.foreign_keys)):
        cause = f"{table}: its key or its cascades are not those that it has in the lake."
        yield Problem("warning", cause, "If a rule has changed, run `resnapshot` on it. DDL is followed unasked.")


def _unlanded_ancestors(config: PipelineConfig, table: SourceTable, schema: TableSchema) -> Iterator[Problem]:
    for middle in sorted({key.table for key in schema.foreign_keys}):
        if not config.includes(SourceTable(table.source, middle)):
            cause = f"Cascades may reach {table} through {middle}, which is not included, and cannot then be followed."
            yield Problem("warning", cause, f"Include {middle}.")
