"""Where tables lie under the sink's path."""

import os
from pathlib import Path

from lakeflow_cdc.model.state import Problem


def folder_name(name: str) -> str:
    """A character that a path, a URL or a glob would give a meaning becomes @ and its code, as in MySQL's own files."""
    return "".join(
        letter if letter.isalnum() or letter in "_-" or (index and letter in ". $") else f"@{ord(letter):04x}"
        for index, letter in enumerate(name)
    )


def folder_problems(path: Path, key: str) -> list[Problem]:
    nearest = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        cause = f"Cannot write to {path}: {nearest} is not a folder that this user may write in."
        return [Problem("error", cause, f"Change its permissions, or `{key}`.")]
    if special := set(str(path)) & set("*?[]{}\\%:#"):
        cause = f"The path {path} holds {' '.join(sorted(special))}, which Spark reads as a pattern or a URL."
        return [Problem("error", cause, f"Choose another `{key}`.")]
    return []
