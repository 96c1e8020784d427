"""The commands that come before a pipeline's first run."""

from typing import TYPE_CHECKING, Annotated

import typer

from lakeflow_cdc.cli import render
from lakeflow_cdc.cli.commands.shared import (
    Commands,
    File,
    Verbose,
    open_pipeline,
)
from lakeflow_cdc.cli.ending import FAILED, UNUSABLE, reported

if TYPE_CHECKING:
    pass

commands = Commands("Set up a pipeline")


@commands.add()
def demo(verbose: Verbose = False) -> None:
    """Try lakeflow-cdc on a throwaway database.

    The demo replicates a shop under live writes, and compares a query's answer in the lake with MySQL's.
    """
    from lakeflow_cdc.api import Pipeline

    with reported(verbose):
        result = Pipeline.demo()
        typer.echo(render.demo(result))
        raise typer.Exit(0 if result.lake == result.mysql else FAILED)


@commands.add("mysql://cdc@db.example.com/shop > pipeline.yaml")
def init(
    url: Annotated[
        str,
        typer.Argument(metavar="URL", help="The server, as mysql://USER@HOST[:PORT][/DATABASE].", show_default=False),
    ],
    verbose: Verbose = False,
) -> None:
    """Print a commented pipeline file for a server.

    Put the password in the environment variable MYSQL_PASSWORD. The printed file does not contain it.
    """
    from lakeflow_cdc.api import Pipeline

    with reported(verbose):
        typer.echo(Pipeline.init(url), nl=False)


@commands.add()
def check(file: File, verbose: Verbose = False) -> None:
    """List every problem of a pipeline, with its fix.

    The command also shows where each table will land, and leaves nothing changed. It exits with 2 if the pipeline, or
    one of its tables, cannot run.
    """
    with reported(verbose):
        result = open_pipeline(file).check()
        typer.echo(render.check(result))
        raise typer.Exit(0 if result.ok else UNUSABLE)
