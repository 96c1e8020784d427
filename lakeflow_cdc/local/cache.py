"""The cache folder, which keeps downloaded jars and programs."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("LAKEFLOW_CDC_CACHE") or user_cache_path("lakeflow-cdc")) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
