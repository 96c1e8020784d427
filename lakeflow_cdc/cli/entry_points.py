"""Entry points for a Databricks wheel task or spark-submit. They use the platform's session and never call exit."""

import argparse
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from lakeflow_cdc.api import Pipeline
from lakeflow_cdc.cli import render
from lakeflow_cdc.config.values import parse_duration
from lakeflow_cdc.model.errors import ConfigError, LakeflowError
from lakeflow_cdc.model.text.printable import lines
from lakeflow_cdc.ops.status.tables import Status
from lakeflow_cdc.telemetry.logs import log_to_stderr
from lakeflow_cdc.telemetry.other_logs import log_all_as_json


def check() -> None:
    with _job() as (pipeline, _):
        print(render.check(found := pipeline.check()))
        if not found.ok:
            raise ConfigError("The pipeline is not ready to run. Its problems are listed in the output.")


def snapshot() -> None:
    with _job() as (pipeline, _):
        _show(pipeline.snapshot())


def capture() -> None:
    with _job("once", "standby", spark=False) as (pipeline, given):
        pipeline.capture(once=given.once, standby=given.standby)


def apply() -> None:
    with _job("once") as (pipeline, given):
        _show(pipeline.apply(once=given.once))


def run() -> None:
    with _job("once") as (pipeline, given):
        _show(pipeline.run(once=given.once))


def maintain() -> None:
    with _job() as (pipeline, _):
        pipeline.maintain()


def verify() -> None:
    with _job("repair") as (pipeline, given):
        print(render.verification(found := pipeline.verify(repair=given.repair), json_wanted=False))
        if not found.ok:
            raise LakeflowError("Some tables differ from their source, or could not be compared. See the output.")


def status() -> None:
    with _job(max_lag=parse_duration) as (pipeline, given):
        _show(found := pipeline.status())
        if given.max_lag is not None and not found.is_within(given.max_lag):
            raise LakeflowError(f"Some tables are not live, or are more than {given.max_lag} behind. See the output.")


def resnapshot() -> None:
    with _job(tables=_listed) as (pipeline, given):
        print(render.status(pipeline.resnapshot(*given.tables), json_wanted=False))


def resume() -> None:
    with _job(tables=_listed) as (pipeline, given):
        print(render.status(pipeline.resume(*given.tables), json_wanted=False))


def _listed(text: str) -> list[str]:
    """With commas between them; or as a JSON array, which can hold any name. A glob may start with a bracket too."""
    with suppress(json.JSONDecodeError):
        if isinstance(names := json.loads(text), list) and all(isinstance(name, str) for name in names):
            return names
    return [name.strip() for name in text.split(",")]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        raise ConfigError(lines(f"The job's parameters are wrong: {message}.", *self.format_usage().splitlines()))


@contextmanager
def _job(
    *switches: str, spark: bool = True, **values: Callable[[str], object]
) -> Iterator[tuple[Pipeline, argparse.Namespace]]:
    parser = _Parser(allow_abbrev=False)
    parser.add_argument("--pipeline", required=True)
    parser.add_argument("--metrics", metavar="[HOST:]PORT")
    for name in (*switches, "verbose", "json-logs"):
        parser.add_argument(
            f"--{name}", nargs="?", const="true", default="false", type=str.lower, choices=["true", "false"]
        )
    for name, convert in values.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=convert, required=name == "tables")
    given = parser.parse_args()
    for name in (*switches, "verbose", "json_logs"):
        setattr(given, name, getattr(given, name) == "true")
    (log_all_as_json if given.json_logs else log_to_stderr)(given.verbose)
    pipeline = Pipeline(given.pipeline, _platforms_session() if spark else None)
    with pipeline.metrics(given.metrics) if given.metrics else nullcontext():
        yield pipeline, given


def _platforms_session() -> Any:
    from pyspark.sql import SparkSession

    return SparkSession.builder.getOrCreate()


def _show(found: Status) -> None:
    """A platform alerts only on a job that fails."""
    print(render.status(found, json_wanted=False))
    if found.stopped:
        raise LakeflowError(lines(*(f"{table} is stopped. {table.reason}" for table in found.stopped)))
