"""Migrates the lease that earlier releases kept on S3: a Delta table, to which the holder kept committing.

The log is read as plain files, so that a log which a crash left half removed is no obstacle.
"""

import json
import re
from contextlib import suppress

from lakeflow_cdc.storage.folder import Folder

LOG = "_delta_log"
_HOLDER = "lakeflow-cdc.holder"  # in a commit's `commitInfo`. It is empty in the commit that releases the lease.
_COMMIT = re.compile(r"\d{20}\.json")


def held_commit(folder: Folder) -> list[str]:
    """Return the path of the newest commit if that commit holds the lease, or else no path."""
    if not (newest := max(filter(_COMMIT.fullmatch, (folder / LOG).names()), default=None)):
        return []
    with suppress(FileNotFoundError, ValueError):  # a commit that cannot be read counts as held, until it expires
        actions = map(json.loads, (folder / LOG).read_file(newest).splitlines())
        if not any(action.get("commitInfo", {}).get(_HOLDER) for action in actions):
            return []
    return [f"{LOG}/{newest}"]


def remove(folder: Folder) -> None:
    (folder / LOG).remove()
