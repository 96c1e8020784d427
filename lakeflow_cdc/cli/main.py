"""The command line. Each command is a thin call to the method of that name on `Pipeline`.

The commands are in `commands`, and a command's docstring is its `--help`.
"""

from typing import Annotated

import typer

from lakeflow_cdc.cli.commands import jobs, reading, repair, setup, steering
from lakeflow_cdc.cli.help import GroupedCommands

app = typer.Typer(
    cls=GroupedCommands,
    rich_markup_mode=None,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for group in (setup, jobs, reading, steering, repair):
    app.add_typer(group.commands.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(version("lakeflow-cdc"))
        raise typer.Exit


@app.callback(epilog="Run `lakeflow-cdc COMMAND --help` for a command's options and examples.")
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Keep Delta or Iceberg tables equal to live MySQL or PostgreSQL tables, without locks.

    To begin, write a pipeline file with `init`, test it with `check`, and start it with `run`.
    """


def main() -> None:
    app(prog_name="lakeflow-cdc")
