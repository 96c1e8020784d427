"""The options that several commands take, and the ways to open a pipeline and to run one of its jobs."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from lakeflow_cdc.cli import render
from lakeflow_cdc.cli.ending import SOME_STOPPED, reported, stopped_by_signal
from lakeflow_cdc.cli.help import Command
from lakeflow_cdc.local.imports import quick_imports
from lakeflow_cdc.telemetry.other_logs import log_all_as_json

if TYPE_CHECKING:
    from lakeflow_cdc.api import Pipeline
    from lakeflow_cdc.ops.status.tables import Status

_Function = TypeVar("_Function", bound=Callable[..., None])

File = Annotated[Path, typer.Argument(metavar="PIPELINE.yaml", help="The pipeline file.", show_default=False)]
Tables = Annotated[
    list[str],
    typer.Argument(
        metavar="TABLE...", help="A source table or a target as database.table, or a glob.", show_default=False
    ),
]
Once = Annotated[bool, typer.Option("--once", help="Catch up with the changes so far, and then exit.")]
Metrics = Annotated[
    str | None,
    typer.Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics at this address. HOST is 127.0.0.1 by default."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
JsonLogs = Annotated[bool, typer.Option("--json-logs", help="Write the log as one JSON object per line.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Log more detail, and show tracebacks.")]


class Commands:
    """The commands under one heading of `--help`, in the order in which they are added."""

    def __init__(self, heading: str) -> None:
        self.app, self._heading = typer.Typer(), heading

    def add(self, *examples: str) -> Callable[[_Function], _Function]:
        """Register a command. Each example is what follows the command's name."""
        return self.app.command(cls=Command, rich_help_panel=self._heading, epilog="\n".join(examples))


def open_pipeline(file: Path) -> "Pipeline":
    with quick_imports():
        from lakeflow_cdc.api import Pipeline

    return Pipeline(file)


def _import_jobs() -> None:
    with quick_imports():
        for name in ("api", "apply.job"):
            import_module(f"lakeflow_cdc.{name}")


def run_job(
    file: Path,
    job: "Callable[[Pipeline], Status | None]",
    must_finish: bool,
    metrics: str | None,
    json_logs: bool,
    verbose: bool,
    may_be_idle: bool = False,
    json: bool = False,
) -> None:
    """Run a job that a signal can stop, and print the status that it returns."""
    with reported(verbose, json_logs), ExitStack() as stack:
        if json_logs:
            log_all_as_json(verbose)
        if may_be_idle:
            with quick_imports():
                from lakeflow_cdc.runtime.early_broker import early_broker
            stack.enter_context(early_broker(file, _import_jobs))
        pipeline, result = open_pipeline(file), None
        served = pipeline.metrics(metrics) if metrics else nullcontext()
        with served, stopped_by_signal(pipeline.stop, must_finish, json_logs):
            result = job(pipeline)
        if result:
            typer.echo(render.outcome(result, json))
            raise typer.Exit(SOME_STOPPED if result.stopped else 0)
