"""The demo's server leaves nothing behind, however its user ends."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pipelines import wait_for

USER = """
import sys
from lakeflow_cdc.local.postgres import local_postgres
with local_postgres() as server:
    print(server.folder, flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda ending: ending.name)
def test_server_and_folder_go_with_their_user(ending, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # which the server's account cannot enter, under root
    monkeypatch.setenv("PGSSLMODE", "require")
    with subprocess.Popen([sys.executable, "-c", USER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        folder = Path(user.stdout.readline().decode().strip())
        server = int((folder / "data" / "postmaster.pid").read_text().split()[0])
        user.send_signal(ending)
        user.wait()
    wait_for(lambda: not folder.exists())
    with pytest.raises(ProcessLookupError):
        os.kill(server, 0)
