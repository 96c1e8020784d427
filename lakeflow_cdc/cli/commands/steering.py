"""The commands that tell the jobs what to do next."""

from dataclasses import asdict

import typer

from lakeflow_cdc.cli import lifecycle, render
from lakeflow_cdc.cli.commands.shared import (
    Commands,
    File,
    Json,
    Tables,
    Verbose,
    open_pipeline,
)
from lakeflow_cdc.cli.ending import FAILED, reported
from lakeflow_cdc.cli.retrying import retried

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


@commands.add("pipeline.yaml shop.orders")
def retry(file: File, tables: Tables, verbose: Verbose = False) -> None:
    """Land rejected rows after their `derive` has been mended.

    This reads nothing from the source, and waits for the result. It exits with 1 if some rows are still rejected.
    """
    with reported(verbose):
        results = open_pipeline(file).retry(*tables)
        typer.echo(retried(results))
        raise typer.Exit(0 if all(result.ok for result in results) else FAILED)


@commands.add("pipeline.yaml shop.orders 'crm.*'")
def resnapshot(file: File, tables: Tables, verbose: Verbose = False) -> None:
    """Request a new copy of tables.

    A running `run`, or the next `snapshot`, makes the copy. Readers see the old rows until the new copy has caught up.
    """
    with reported(verbose):
        typer.echo(render.status(open_pipeline(file).resnapshot(*tables), json_wanted=False))


@commands.add("pipeline.yaml")
def reload(file: File, json: Json = False, verbose: Verbose = False) -> None:
    """Make the running jobs take up the changed pipeline file.

    Each job reads its own copy of the file, and keeps the old one if the new one is bad. SIGHUP does the same for one
    process. The command exits with 1 unless every job now runs with this file.
    """
    with reported(verbose):
        result = open_pipeline(file).reload()
        typer.echo(render.as_json(asdict(result) | {"ok": result.ok}) if json else lifecycle.reload(result))
        raise typer.Exit(0 if result.ok else FAILED)
