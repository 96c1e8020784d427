"""The commands that correct or delete what has landed."""

from dataclasses import asdict
from typing import Annotated

import typer

from lakeflow_cdc.cli import lifecycle, render
from lakeflow_cdc.cli.commands.shared import Commands, File, Json, Tables, Verbose, open_pipeline
from lakeflow_cdc.cli.ending import FAILED, SOME_STOPPED, reported
from lakeflow_cdc.cli.removal import removal

commands = Commands("Repair and delete")
Yes = Annotated[bool, typer.Option("--yes", help="Delete. Without this, the command only lists.")]


@commands.add("pipeline.yaml", "pipeline.yaml shop.orders --repair")
def verify(
    file: File,
    tables: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TABLE]...",
            help="A source table, a target or a glob. The default is all tables.",
            show_default=False,
        ),
    ] = None,
    repair: Annotated[bool, typer.Option("--repair", help="Also correct the rows that differ in the lake.")] = False,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Compare the lake with the source, row by row.

    This is safe under live writes, and beside the other jobs. It exits with 1 if a difference remains.
    """
    with reported(verbose):
        result = open_pipeline(file).verify(*tables or (), repair=repair)
        typer.echo(render.verification(result, json))
        are_ok_or_stopped = all(table.ok or table.stopped for table in result.tables)
        raise typer.Exit(0 if result.ok else SOME_STOPPED if are_ok_or_stopped else FAILED)


@commands.add('pipeline.yaml shop.customers --where "id = 7" --dry-run')
def erase(
    file: File,
    table: Annotated[
        str,
        typer.Argument(metavar="TABLE", help="A target, or a source table for all of its targets.", show_default=False),
    ],
    where: Annotated[
        str, typer.Option(metavar="CONDITION", help="Spark SQL that selects the rows.", show_default=False)
    ],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only report what would be removed.")] = False,
    verbose: Verbose = False,
) -> None:
    """Remove deleted rows for good, as for a GDPR request.

    Delete the rows in the source first. This command removes them and their child rows from the lake's history, its old
    versions and the state.
    """
    with reported(verbose):
        typer.echo(render.erasure(open_pipeline(file).erase(table, where=where, dry_run=dry_run)))


@commands.add("pipeline.yaml shop.old_orders", "pipeline.yaml shop.old_orders --yes")
def remove(file: File, tables: Tables, yes: Yes = False, json: Json = False, verbose: Verbose = False) -> None:
    """Delete tables or views that no longer change.

    These are the ones that have left the pipeline file, are stopped, or were dropped by the source. This is safe beside
    the running jobs.
    """
    with reported(verbose):
        result = open_pipeline(file).remove(*tables, yes=yes)
        typer.echo(render.as_json(asdict(result)) if json else removal(result))


@commands.add("pipeline.yaml", "pipeline.yaml --tables --yes")
def teardown(
    file: File,
    tables: Annotated[bool, typer.Option("--tables", help="Also delete the landed tables and the views.")] = False,
    yes: Yes = False,
    verbose: Verbose = False,
) -> None:
    """Delete the pipeline's topics, state and staging tables.

    The command needs no source, and refuses while a job runs. If it is interrupted, run it again.
    """
    with reported(verbose):
        typer.echo(lifecycle.teardown(open_pipeline(file).teardown(tables=tables, yes=yes)))
