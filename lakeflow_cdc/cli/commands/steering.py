"""The commands that tell the jobs what to do next."""

import typer

from lakeflow_cdc.cli import render
from lakeflow_cdc.cli.commands.shared import (
    Commands,
    File,
    Tables,
    Verbose,
    open_pipeline,
)
from lakeflow_cdc.cli.ending import reported

commands = Commands("Steer the jobs")


@commands.add("pipeline.yaml shop.orders")
def pause(file: File, tables: Tables, verbose: Verbose = False) -> None:
    """Hold tables where they are, until `resume`.

    Their changes wait in Kafka, so they catch up with no new copy. `status` says how long Kafka's retention allows.
    """
    with reported(verbose):
        typer.echo(render.status(open_pipeline(file).pause(*tables), json_wanted=False))


@commands.add("pipeline.yaml shop.orders")
def resume(file: File, tables: Tables, verbose: Verbose = False) -> None:
    """Let paused or stopped tables go on.

    For a stopped table, first remove the cause that `status` shows. This command also approves the schema change or the
    new copy that a table is waiting for.
    """
    with reported(verbose):
        typer.echo(render.status(open_pipeline(file).resume(*tables), json_wanted=False))


@commands.add("pipeline.yaml shop.orders 'crm.*'")
def resnapshot(file: File, tables: Tables, verbose: Verbose = False) -> None:
    """Request a new copy of tables.

    A running `run`, or the next `snapshot`, makes the copy. Readers see the old rows until the new copy has caught up.
    """
    with reported(verbose):
        typer.echo(render.status(open_pipeline(file).resnapshot(*tables), json_wanted=False))
