"""Starts servers, and makes folders, that must not outlive the processes that use them."""

import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MAX_LOG_BYTES = 20 << 20


def free_ports(count: int) -> list[int]:
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


def fresh_log(path: Path) -> Path:
    """Return the path of a log to append to. A long log is first renamed to `.old`, replacing any earlier one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and path.stat().st_size > _MAX_LOG_BYTES:
        path.replace(path.with_suffix(".old"))
    return path


@contextmanager
def swept_folder(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    """Yield a private temporary folder. It is deleted after the block, and also if this process is killed."""
    folder = tempfile.mkdtemp(prefix=prefix, dir=parent)
    command = [sys.executable, "-IS", str(Path(__file__).with_name("sweeper.py")), folder]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as sweeper:
        try:
            yield Path(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            sweeper.kill()


def keep(
    command: list[str],
    log: Path,
    users: Path,
    running: int | None = None,
    account: str = "",
    ending: int = signal.SIGTERM,
) -> subprocess.Popen[bytes]:
    """Run the command for as long as some process holds a shared lock on `users`. The caller must hold one.

    The command runs in the folder of `users`. `running` is the descriptor of a locked file, which stays locked until
    the command has ended. `account` and `ending` are as in keeper.py. Return the keeper, which is the command's parent.
    """
    with fresh_log(log).open("ab") as output:
        return subprocess.Popen(
            [
                sys.executable,
                "-I",
                str(Path(__file__).with_name("keeper.py")),
                str(users),
                account,
                str(int(ending)),
                *command,
            ],
            cwd=users.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=() if running is None else (running,),
            start_new_session=True,  # A signal to this job must not stop a server that other jobs use.
        )
