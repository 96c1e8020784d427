"""Takes the rows that a renamed pipeline wrote under its former names out of `_cdc_status`."""

from contextlib import suppress

from lakeflow_cdc.lake.metadata.tables import STATUS, MetadataTables
from lakeflow_cdc.model.text.spark_sql import text
from lakeflow_cdc.storage.folder import Folder

_NAME = "name"  # a file in the state, with the name for which this was last done


def forget_former_names(tables: MetadataTables) -> None:
    """Delete those rows once for each rename, since it needs Spark."""
    if not (config := tables.config).renamed_from:
        return
    state = Folder.of(config, config.state_location)
    with suppress(FileNotFoundError):
        if state.read_file(_NAME) == config.name.encode():
            return
    if (status := tables.table(STATUS)).exists():
        status.delete(f"pipeline IN ({', '.join(map(text, config.renamed_from))}) AND pipeline <> {text(config.name)}")
    state.replace_file(_NAME, config.name.encode())
