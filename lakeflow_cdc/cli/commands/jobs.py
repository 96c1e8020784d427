"""The commands that run the jobs."""

from typing import TYPE_CHECKING, Annotated

import typer

from lakeflow_cdc.cli.commands.shared import (
    Commands,
    File,
    Json,
    JsonLogs,
    Metrics,
    Once,
    Verbose,
    run_job,
)

if TYPE_CHECKING:
    from lakeflow_cdc.api import Pipeline
    from lakeflow_cdc.ops.status.tables import Status

commands = Commands("Run the jobs")


@commands.add("pipeline.yaml", "pipeline.yaml --once --json", "pipeline.yaml --sample 1000")
def run(
    file: File,
    once: Once = False,
    sample: Annotated[
        int | None,
        typer.Option(
            metavar="ROWS",
            min=1,
            help="Only land this many rows of each table in a scratch folder, and estimate the full copy.",
        ),
    ] = None,
    json: Json = False,
    metrics: Metrics = None,
    json_logs: JsonLogs = False,
    verbose: Verbose = False,
) -> None:
    """Copy the tables, and then follow their changes.

    This runs capture, snapshot and apply together until Ctrl-C. The same command resumes after any stop or crash.
    """

    def job(pipeline: "Pipeline") -> "Status":
        return pipeline.run(once=once, sample=sample)

    run_job(file, job, once or bool(sample), metrics, json_logs, verbose, may_be_idle=once and not sample, json=json)


@commands.add()
def capture(
    file: File,
    once: Once = False,
    standby: Annotated[
        bool, typer.Option("--standby", help="Wait until no other capture is running, instead of taking over.")
    ] = False,
    metrics: Metrics = None,
    json_logs: JsonLogs = False,
    verbose: Verbose = False,
) -> None:
    """Read the source's changes into Kafka.

    This is one of the three jobs of `run`. It needs no Spark.
    """
    run_job(file, lambda pipeline: pipeline.capture(once=once, standby=standby), once, metrics, json_logs, verbose)


@commands.add()
def snapshot(
    file: File, json: Json = False, metrics: Metrics = None, json_logs: JsonLogs = False, verbose: Verbose = False
) -> None:
    """Copy the tables that need a copy, and then exit.

    This is one of the three jobs of `run`. A copied table goes live once apply has caught it up.
    """
    run_job(file, lambda pipeline: pipeline.snapshot(), True, metrics, json_logs, verbose, json=json)


@commands.add()
def apply(
    file: File,
    once: Once = False,
    json: Json = False,
    metrics: Metrics = None,
    json_logs: JsonLogs = False,
    verbose: Verbose = False,
) -> None:
    """Merge the changes from Kafka into the lake.

    This is one of the three jobs of `run`.
    """
    run_job(file, lambda pipeline: pipeline.apply(once=once), once, metrics, json_logs, verbose, json=json)


@commands.add()
def maintain(file: File, json_logs: JsonLogs = False, verbose: Verbose = False) -> None:
    """Compact the tables, expire old versions and trim the state.

    Without --once, `run` and `apply` do this by themselves, as often as `maintain.every` says.
    """
    run_job(file, lambda pipeline: pipeline.maintain(), True, None, json_logs, verbose)
