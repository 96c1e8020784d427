"""What names can be, in a folder and in a catalog."""

import re

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.names import TableName


def folder_name(name: str) -> str:
    """A character that a path, a URL or a glob would give a meaning becomes @ and its code, as in MySQL's own files."""
    return "".join(
        letter if letter.isalnum() or letter in "_-" or (index and letter in ". $") else f"@{ord(letter):04x}"
        for index, letter in enumerate(name)
    )


def folder_names(name: TableName) -> list[str]:
    return [folder_name(part) for part in (name.database, name.table) if part]


def require_catalog_name(name: TableName) -> None:
    """The rule of Spark's own catalog, Hive and Glue. Others allow more, but then put the name in a path as it is."""
    if not all(re.fullmatch(r"\w+", part, re.ASCII) for part in (name.database, name.table)):
        raise TableError(
            "A catalog takes only names of ASCII letters, digits and '_'. Exclude the table, or use `sink.path`."
        )
