"""`sweeper.py FOLDER` deletes the folder once its input ends, which it does however the writing process dies."""

import fcntl
import os
import shutil
import sys
import time
from contextlib import suppress

_QUIET_SECONDS, _TRIES = 2, 30


def main(folder: str) -> None:
    sys.stdin.read()
    for inner, _, _ in os.walk(folder):
        with suppress(OSError):
            descriptor = os.open(inner, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # waits for a keeper whose server runs there
            os.close(descriptor)
    for _ in range(_TRIES):  # A Spark that is still ending may write a last file.
        shutil.rmtree(folder, ignore_errors=True)
        time.sleep(_QUIET_SECONDS)
        if not os.path.lexists(folder):
            return


if __name__ == "__main__":
    main(sys.argv[1])
