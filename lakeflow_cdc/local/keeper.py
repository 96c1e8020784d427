"""`keeper.py USERS ACCOUNT SIGNAL COMMAND...` runs the command until nobody holds a lock on the file USERS.

It runs under ACCOUNT, unless that is empty, and is asked to end with the number SIGNAL.

The operating system frees the locks of a process however it dies, so this also works after SIGKILL.
"""

import ctypes
import fcntl
import os
import pwd
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

_SET_PARENT_DEATH_SIGNAL = 1
_GRACE_SECONDS = 20


def as_account(account: str) -> dict[str, Any]:
    """Return the arguments with which `subprocess` runs a command under the account, with none of root's groups."""
    return {"user": account, "group": pwd.getpwnam(account).pw_gid, "extra_groups": []} if account else {}


def _die_with_keeper() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def main(users_path: str, account: str, ending: str, *command: str) -> int:
    with suppress(OSError):  # Some disks cannot lock a folder.
        fcntl.flock(os.open(".", os.O_RDONLY), fcntl.LOCK_SH)  # A sweeper leaves the folder until this process ends.
    with open(users_path, "a") as users:
        child = subprocess.Popen(command, preexec_fn=_die_with_keeper, **as_account(account))

        def end_when_unused() -> None:
            # The lock is held to the end, so that a new user waits and then starts a new server.
            fcntl.flock(users, fcntl.LOCK_EX)
            child.send_signal(int(ending))
            try:
                child.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                child.kill()

        threading.Thread(target=end_when_unused, daemon=True).start()
        return child.wait()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
