"""The shell commands of conf/airflow_dags.py. Airflow itself is not among the tests' dependencies."""

import ast
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import typer

from lakeflow_cdc.cli.main import app
from lakeflow_cdc.config.values import parse_duration

TREE = ast.parse((Path(__file__).parents[2] / "conf" / "airflow_dags.py").read_text())
SCRIPTS = [node.value.value for node in ast.walk(TREE) if isinstance(node, ast.keyword) and node.arg == "bash_command"]


def test_every_command_and_flag_exists():
    commands, used = typer.main.get_command(app).commands, []
    for script in SCRIPTS:
        name, *arguments = shlex.split(re.search(r"lakeflow-cdc ([^);]*)", script)[1])
        parsed = commands[name].make_context(name, arguments).params  # which raises at an unknown flag
        assert parse_duration(parsed.get("max_lag") or "1s")
        used.append(name)
    assert sorted(used) == ["maintain", "run", "status", "verify"]


@pytest.mark.parametrize("code", [0, 3])
def test_result_is_the_last_line_and_the_exit_code_is_kept(tmp_path, code):
    [script] = [script for script in SCRIPTS if "--json" in script]
    (program := tmp_path / "lakeflow-cdc").write_text(
        f"""#!/bin/sh\nprintf '%s\\n' '{{"reason": "a  *\\nb"}}'\necho "A late line of the log." >&2\nexit {code}\n"""
    )
    program.chmod(0o755)
    ended = subprocess.run(
        ["bash", "-c", script],
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,  # as Airflow does
        text=True,
    )
    assert (ended.returncode, json.loads(ended.stdout.splitlines()[-1])) == (code, {"reason": "a  *\nb"})
