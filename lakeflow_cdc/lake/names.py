"""The rules for a table's name, in a folder and in a catalog."""

import re

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.names import TableName


def folder_name(name: str) -> str:
    """Escape a name for use as a folder's name.

    A character that has a meaning in a path, a URL or a glob becomes @ and its code, as in MySQL's own files.
    """
    return "".join(
        letter if letter.isalnum() or letter in "_-" or (index and letter in ". $") else f"@{ord(letter):04x}"
        for index, letter in enumerate(name)
    )


def folder_names(name: TableName) -> list[str]:
    return [folder_name(part) for part in (name.database, name.table) if part]


def require_catalog_name(name: TableName) -> None:
    """Raise TableError for a name that Spark's own catalog, Hive or Glue would refuse.

    Other catalogs allow more characters, but then put the name into a path without escaping it.
    """
    if not all(re.fullmatch(r"\w+", part, re.ASCII) for part in (name.database, name.table)):
        raise TableError(
            "A catalog takes only names of ASCII letters, digits and '_'. Exclude the table, or use `sink.path`."
        )
