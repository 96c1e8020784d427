"""Asks the server for what a DDL statement does not say."""

from contextlib import closing
from datetime import datetime
from functools import cached_property
from typing import Any

from lakeflow_cdc.sources.mysql.client.connection import Connect, of_one_table


class ServerDefaults:
    """The server's answers to the DDL parser's questions. Each query opens a new connection."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect

    def charset(self, name: str) -> tuple[str, str, int] | None:
        """Return the character set's name, its default collation, and the bytes of its longest character."""
        spellings = ("utf8mb3", "utf8") if name in ("utf8mb3", "utf8") else (name,)
        return next((self._charsets[spelling] for spelling in spellings if spelling in self._charsets), None)

    def defaults(self, database: str) -> tuple[str, str] | None:
        """Return the database's default collation and the server's default engine."""
        selected = "default_collation_name, @@global.default_storage_engine"
        rows = self._query(f"SELECT {selected} FROM information_schema.schemata WHERE schema_name = %s", database)
        return rows[0] if rows else None

    def convert(self, time: datetime, source: str, target: str) -> datetime | None:
        """Convert a time from one zone to another. Return None if the server does not know a zone."""
        [(text,)] = self._query("SELECT CONVERT_TZ(%s, %s, %s)", time.isoformat(" "), source, target)
        return datetime.fromisoformat(text) if text else None

    def alters_by_copy(self) -> bool:
        settings = self._query("SHOW GLOBAL VARIABLES WHERE variable_name IN ('old_alter_table', 'alter_algorithm')")
        return any(value in ("ON", "COPY") for _, value in settings)

    def printed(self, document: str) -> str | None:
        """Return a JSON document as the server prints it, or None if the document is invalid."""
        [(text,)] = self._query("SELECT CAST(IF(JSON_VALID(%s), %s, NULL) AS JSON)", document, document)
        return text and str(text)

    @cached_property
    def _charsets(self) -> dict[str, tuple[str, str, int]]:
        rows = self._query(
            "SELECT character_set_name, default_collate_name, maxlen FROM information_schema.character_sets"
        )
        return {name: (name, collation, int(longest)) for name, collation, longest in rows}

    def _query(self, sql: str, *values: object) -> list[tuple[Any, ...]]:
        with closing(self._connect()) as connection, of_one_table():
            return connection.query(sql, *values)
