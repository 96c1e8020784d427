"""The command line. Each command is a thin call to the method of that name on `Pipeline`."""

import gc
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from lakeflow_cdc.cli import render
from lakeflow_cdc.cli.ending import FAILED, SOME_STOPPED, UNUSABLE, reported, stopped_by_signal
from lakeflow_cdc.telemetry.other_logs import log_all_as_json

if TYPE_CHECKING:
    from lakeflow_cdc.api import Pipeline
    from lakeflow_cdc.ops.status.tables import Status

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

File = Annotated[Path, typer.Argument(metavar="PIPELINE.yaml", help="The pipeline file.", show_default=False)]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Log more, and show tracebacks.")]
Once = Annotated[bool, typer.Option("--once", help="End when caught up with what is there now.")]
Tables = Annotated[list[str], typer.Argument(metavar="TABLE...", help="database.table, or a glob.", show_default=False)]
JsonLogs = Annotated[bool, typer.Option("--json-logs", help="Log one JSON object a line.")]
Metrics = Annotated[
    str | None, typer.Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics; on loopback unless told.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(version("lakeflow-cdc"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print it.")] = False,
) -> None:
    """Keeps lakehouse tables equal to live MySQL tables, without locks."""


def _open(file: Path) -> "Pipeline":
    from lakeflow_cdc.api import Pipeline

    return Pipeline(file)


def _job(
    file: Path,
    job: "Callable[[Pipeline], Status | None]",
    once: bool,
    metrics: str | None,
    json_logs: bool,
    verbose: bool,
) -> None:
    with reported(verbose, json_logs):
        if json_logs:
            log_all_as_json(verbose)
        pipeline, found = _open(file), None
        gc.freeze()  # or each full collection walks all that was imported
        served = pipeline.metrics(metrics) if metrics else nullcontext()
        with served, stopped_by_signal(pipeline.stop, once, json_logs):
            found = job(pipeline)
        if found:
            typer.echo(render.outcome(found))
            raise typer.Exit(SOME_STOPPED if found.stopped else 0)


@app.command()
def demo(verbose: Verbose = False) -> None:
    """Replicate a throwaway shop under live writes, and compare the lake's answer with MySQL's."""
    from lakeflow_cdc.api import Pipeline

    with reported(verbose):
        found = Pipeline.demo()
        typer.echo(render.demo(found))
        raise typer.Exit(0 if found.lake == found.mysql else FAILED)


@app.command()
def init(
    url: Annotated[
        str,
        typer.Argument(help="mysql://USER@HOST:PORT/DATABASE. Put the password in MYSQL_PASSWORD.", show_default=False),
    ],
    verbose: Verbose = False,
) -> None:
    """Look at a server, and print a commented pipeline file for it."""
    from lakeflow_cdc.api import Pipeline

    with reported(verbose):
        typer.echo(Pipeline.init(url), nl=False)


@app.command()
def check(file: File, verbose: Verbose = False) -> None:
    """List every problem with its fix, and which table lands where. Changes nothing."""
    with reported(verbose):
        found = _open(file).check()
        typer.echo(render.check(found))
        raise typer.Exit(0 if found.ok else UNUSABLE)


@app.command()
def run(
    file: File,
    once: Once = False,
    sample: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Try N rows of each table in a scratch folder instead.")
    ] = None,
    metrics: Metrics = None,
    json_logs: JsonLogs = False,
    verbose: Verbose = False,
) -> None:
    """Capture, snapshot and apply together."""
    _job(
        file, lambda pipeline: pipeline.run(once=once, sample=sample), once or bool(sample), metrics, json_logs, verbose
    )


@app.command()
def capture(
    file: File,
    once: Once = False,
    standby: Annotated[bool, typer.Option("--standby", help="Wait until no other capture is at work.")] = False,
    metrics: Metrics = None,
    json_logs: JsonLogs = False,
    verbose: Verbose = False,
) -> None:
    """Move the binlog into Kafka."""
    _job(file, lambda pipeline: pipeline.capture(once=once, standby=standby), once, metrics, json_logs, verbose)


@app.command()
def snapshot(file: File, metrics: Metrics = None, json_logs: JsonLogs = False, verbose: Verbose = False) -> None:
    """Copy the tables that need it."""
    _job(file, lambda pipeline: pipeline.snapshot(), True, metrics, json_logs, verbose)


@app.command()
def apply(
    file: File, once: Once = False, metrics: Metrics = None, json_logs: JsonLogs = False, verbose: Verbose = False
) -> None:
    """Merge the changes in Kafka into the lake."""
    _job(file, lambda pipeline: pipeline.apply(once=once), once, metrics, json_logs, verbose)


@app.command()
def maintain(file: File, json_logs: JsonLogs = False, verbose: Verbose = False) -> None:
    """Compact the tables, expire old versions, and trim the control tables."""
    _job(file, lambda pipeline: pipeline.maintain(), True, None, json_logs, verbose)


@app.command()
def verify(
    file: File,
    tables: Annotated[
        list[str] | None, typer.Argument(metavar="[TABLE]...", help="By default all.", show_default=False)
    ] = None,
    repair: Annotated[bool, typer.Option("--repair", help="Mend the rows that differ.")] = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Compare lake and source, also under live writes."""
    with reported(verbose):
        found = _open(file).verify(*tables or (), repair=repair)
        typer.echo(render.verification(found, json))
        raise typer.Exit(
            0 if found.ok else SOME_STOPPED if all(one.ok or one.stopped for one in found.tables) else FAILED
        )


@app.command()
def resnapshot(file: File, tables: Tables, verbose: Verbose = False) -> None:
    """Ask for a new copy. Readers see the old one until it has caught up."""
    with reported(verbose):
        typer.echo(render.status(_open(file).resnapshot(*tables), json_wanted=False))


@app.command()
def resume(file: File, tables: Tables, verbose: Verbose = False) -> None:
    """Let stopped tables try again."""
    with reported(verbose):
        typer.echo(render.status(_open(file).resume(*tables), json_wanted=False))


@app.command()
def status(
    file: File,
    json: Json = False,
    max_lag: Annotated[
        str | None, typer.Option(help="Exit 1 if a table that is not stopped is further behind: 5m.")
    ] = None,
    verbose: Verbose = False,
) -> None:
    """Show each table's state and lag, what holds it up, and where each job runs or why it ended."""
    from lakeflow_cdc.config.values import parse_duration

    try:
        limit = None if max_lag is None else parse_duration(max_lag)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--max-lag") from None
    with reported(verbose):
        found = _open(file).status()
        typer.echo(render.status(found, json))
        late = limit is not None and not found.is_within(limit)
        raise typer.Exit(FAILED if late else SOME_STOPPED if found.stopped else 0)


@app.command()
def sql(
    file: File,
    query: Annotated[str, typer.Argument(help="Spark SQL. Name tables as database.table.", show_default=False)],
    json: Json = False,
    consistent: Annotated[bool, typer.Option("--consistent", help="Read all tables as of one transaction.")] = False,
    as_of: Annotated[
        str | None, typer.Option(metavar="TIME", help="The same, for a past time. UTC unless told.")
    ] = None,
    verbose: Verbose = False,
) -> None:
    """Query the landed tables."""
    with reported(verbose):
        typer.echo(render.rows(_open(file).sql(query, consistent=consistent, as_of=as_of), json))


@app.command()
def tail(
    file: File,
    format: Annotated[Literal["debezium", "canal"], typer.Option(case_sensitive=False)] = "debezium",
    include: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Only these tables. Can be repeated.", show_default=False)
    ] = None,
    start: Annotated[
        Literal["earliest", "latest", "snapshot"], typer.Option(case_sensitive=False, help="Where to begin.")
    ] = "earliest",
    once: Once = False,
    schemas: Annotated[bool, typer.Option("--schemas", help="Send Debezium's schema with each message.")] = False,
    to_topic: Annotated[
        str | None, typer.Option(metavar="PREFIX", help="Publish to a topic for each table, and resume there.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Remember the position under this name.")] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Forget it, and begin at --start.")] = False,
    pass_gap: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Go past the gap at which it stopped. Can be repeated.", show_default=False),
    ] = None,
    without_cascades: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GLOB", help="Send these tables without what foreign keys do. Can be repeated.", show_default=False
        ),
    ] = None,
    json_logs: JsonLogs = False,
    verbose: Verbose = False,
) -> None:
    """Print the changes that capture sends, one JSON object a line."""

    def job(pipeline: "Pipeline") -> None:
        try:
            pipeline.tail(
                format=format,
                include=include,
                start=start,
                once=once,
                schemas=schemas,
                to_topic=to_topic,
                name=name,
                restart=restart,
                pass_gap=pass_gap,
                without_cascades=without_cascades,
            )
        except BrokenPipeError:  # its reader has had enough, as `head` does
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    _job(file, job, once, None, json_logs, verbose)


@app.command()
def erase(
    file: File,
    table: Annotated[
        str, typer.Argument(help="A target, or a source table for all of its targets.", show_default=False)
    ],
    where: Annotated[str, typer.Option(help="Spark SQL that picks the rows.", show_default=False)],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only report what it would remove.")] = False,
    verbose: Verbose = False,
) -> None:
    """Remove rows that the source has deleted, and their children, from the lake and the state."""
    with reported(verbose):
        typer.echo(render.erasure(_open(file).erase(table, where=where, dry_run=dry_run)))


def main() -> None:
    app(prog_name="lakeflow-cdc")
