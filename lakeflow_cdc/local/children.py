"""Servers that must not outlive the process that started them."""

import socket
import subprocess
import sys
from pathlib import Path

_LOG_BYTES = 20 << 20


def free_ports(count: int) -> list[int]:
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


def fresh_log(path: Path) -> Path:
    """Sets a long log aside, in place of the one set aside before."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and path.stat().st_size > _LOG_BYTES:
        path.replace(path.with_suffix(".old"))
    return path


def keep(command: list[str], log: Path, users: Path, running: int | None = None) -> subprocess.Popen[bytes]:
    """Run the command for as long as some process holds a shared lock on `users`. The caller must hold one.

    It runs in the folder of `users`. `running` is a locked file, which stays locked until the command has ended.
    """
    with fresh_log(log).open("ab") as output:
        return subprocess.Popen(
            [sys.executable, "-I", str(Path(__file__).with_name("keeper.py")), str(users), *command],
            cwd=users.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=() if running is None else (running,),
            start_new_session=True,  # a signal to the job that started it must not take it from the others
        )
