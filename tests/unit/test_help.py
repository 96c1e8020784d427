import re
import shlex
from pathlib import Path

import pytest
from typer.core import TyperArgument
from typer.main import get_command

from lakeflow_cdc.cli.main import app
from tests.support.product import invoke

COMMANDS = get_command(app).commands
MANUAL = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()


def help_of(*command):
    ended = invoke(*command, "--help")
    assert ended.returncode == 0
    return ended.stdout


def test_commands_are_listed_in_groups_with_their_whole_first_line():
    text = help_of()
    headings = re.findall(r"^(\w.*):$", text, re.MULTILINE)
    assert headings == [
        "Options",
        "Set up a pipeline",
        "Run the jobs",
        "Read tables and changes",
        "Steer the jobs",
        "Repair and delete",
    ]
    for name, command in COMMANDS.items():
        assert re.search(rf"^  {name} +{re.escape(command.help.splitlines()[0])}$", text, re.MULTILINE)


@pytest.mark.parametrize("name", COMMANDS)
def test_flag_shows_no_value_and_every_value_has_a_name(name):
    text = help_of(name)
    assert not re.search(r"[<{]\w", text)
    for parameter in COMMANDS[name].params:
        assert parameter.help.endswith(".")
        if isinstance(parameter, TyperArgument):
            assert parameter.metavar in text.splitlines()[0].split()
        else:
            value = "" if parameter.is_flag else f" {parameter.metavar}"
            assert re.search(rf"{re.escape(parameter.opts[0] + value)}(  |$)", text, re.MULTILINE)


@pytest.mark.parametrize("name", [name for name, command in COMMANDS.items() if command.epilog])
def test_examples_are_accepted(name):
    examples = help_of(name).partition("\nExamples:\n")[2].splitlines()
    assert examples
    for example in examples:
        _, command, *arguments = shlex.split(example.partition(" > ")[0])
        COMMANDS[command].make_context(command, arguments)


def test_every_command_is_in_the_manual():
    assert [name for name in COMMANDS if not re.search(rf"^\| `{name}[ `]", MANUAL, re.MULTILINE)] == []
