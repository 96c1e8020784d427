"""The layout of `--help`: plain text, with the commands in groups.

Typer's boxed layout has a column of types, in which a flag shows as `<bool>` as if it took a value.
"""

from itertools import groupby
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup


class GroupedCommands(TyperGroup):
    """Lists the commands in the order of their definition, under the heading that each has as `rich_help_panel`."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for heading, commands in groupby(self.commands.items(), lambda item: getattr(item[1], "rich_help_panel", "")):
            with formatter.section(heading):
                formatter.write_dl(
                    [(name.ljust(width), (command.help or "").partition("\n")[0]) for name, command in commands]
                )


class Command(TyperCommand):
    """Shows each argument by its metavar alone, and each line of the epilog as an example."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(param.metavar) for param in self.params if isinstance(param, TyperArgument))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if isinstance(param, TyperArgument):
                sections.setdefault("Arguments", []).append((str(param.metavar), param.help or ""))
            elif row := param.get_help_record(ctx):
                sections.setdefault("Options", []).append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if self.epilog:
            with formatter.section("Examples"):
                for example in self.epilog.splitlines():
                    formatter.write(f"  {ctx.command_path} {example}\n")  # not wrapped, so that it can be pasted
