"""Opens a Delta table with no JVM."""

from deltalake import DeltaTable

from lakeflow_cdc.storage.folder import Folder


def has_commits(folder: Folder) -> bool:
    return any(name.endswith(".json") for name in (folder / "_delta_log").names())


def open_delta(folder: Folder) -> DeltaTable:
    return DeltaTable(folder.location, storage_options=folder.delta_options)
