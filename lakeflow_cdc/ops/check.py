"""Finds what would keep a pipeline, or one of its tables, from working. It changes nothing."""

import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control.copies import CopyLog
from lakeflow_cdc.lake import open_lake
from lakeflow_cdc.lake.claims import require_free, require_own
from lakeflow_cdc.lake.folders import folder_problems
from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.state import Copied, Problem
from lakeflow_cdc.model.tables import SourceTable
from lakeflow_cdc.ops.status import read_status
from lakeflow_cdc.sources.protocol import Source
from lakeflow_cdc.topic.client import Topic


@dataclass(frozen=True)
class Route:
    source: str
    table: str
    location: str


@dataclass(frozen=True)
class Check:
    problems: tuple[Problem, ...]
    routes: tuple[Route, ...]

    @property
    def ok(self) -> bool:
        return all(problem.severity == "warning" for problem in self.problems)


def check(config: PipelineConfig, sources: Mapping[str, Source], has_session: bool) -> Check:
    of_sources = {name: source.problems() for name, source in sources.items()}
    problems = [problem for found in of_sources.values() for problem in found]
    problems += surroundings(config) + spark_problems(has_session)
    usable = {name: sources[name] for name, found in of_sources.items() if not any(one.is_fatal for one in found)}
    routes = []
    for outcome in _tables(config, usable):
        if isinstance(outcome, Route):
            routes.append(outcome)
        else:
            problems.append(outcome)
    return Check(tuple(problems), tuple(routes))


def surroundings(config: PipelineConfig) -> list[Problem]:
    """The problems with the lake, the state and Kafka."""
    problems = open_lake(config).problems()
    if config.state:
        problems += folder_problems(config.state, "state")
    if servers := config.kafka.bootstrap_servers:
        problems += dict.fromkeys(one for name in config.sources for one in Topic.of(config, name, servers).problems())
    elif not config.spark.is_local:
        cause = "The embedded broker listens on loopback, where a Spark on other machines cannot reach it."
        problems.append(Problem("error", cause, "Set `kafka.bootstrap_servers`."))
    return problems


def spark_problems(has_session: bool) -> list[Problem]:
    if has_session or importlib.util.find_spec("pyspark"):
        return []
    return [Problem("error", "pyspark is not installed.", "Install lakeflow-cdc with its `spark` extra.")]


def _tables(config: PipelineConfig, sources: Mapping[str, Source]) -> Iterator[Route | Problem]:
    lake, known = open_lake(config), CopyLog(config.state_path).read()
    reasons = {(table.source, table.table): table.reason for table in read_status(config).stopped}
    with ExitStack() as stack:
        sessions = {name: stack.enter_context(source.connect()) for name, source in sources.items()}
        included = [SourceTable(source, name) for source, session in sessions.items() for name in session.tables()]
        for table in included:
            target, copy = lake.table(table.name), known.get(table, Copied(None)).copy
            try:
                schema = sessions[table.source].table(table.name).schema
                if not (copy and target.exists()):
                    require_free(table, schema, target, included)
                elif reason := reasons.get((table.source, str(table))):
                    raise TableError(reason)
                else:
                    require_own(target, copy)
            except TableError as error:
                cause, _, fix = str(error).rpartition(". ")
                yield Problem("table", f"{table}: {cause or fix}.".replace("..", "."), fix if cause else "Exclude it.")
            else:
                yield Route(table.source, str(table), target.location)
