"""Local folders and files that only their owner may read."""

import os
import stat
from contextlib import suppress
from pathlib import Path

_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def make_private(folder: Path) -> bool:
    """Create the folder if it is missing, and shut other users out of it.

    Return False if that fails, because another user owns the folder or its disk keeps no modes.
    New parent folders get the usual mode, because the lake may be one of them.
    """
    folder.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    if (mode := stat.S_IMODE(folder.stat().st_mode)) & _OTHERS:
        with suppress(OSError):
            folder.chmod(mode & ~_OTHERS)
    return not folder.stat().st_mode & _OTHERS


def write_private(file: Path, text: str) -> None:
    """Write a file atomically, for its owner alone. The caller must keep other writers away."""
    draft = file.with_name(f"{file.name}.new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as output:
        output.write(text)
        output.flush()
        os.fsync(output.fileno())
    draft.replace(file)
