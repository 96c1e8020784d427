"""Checks that the server cannot choose capture as a synchronous standby.

Capture confirms a commit only once it is visible, and a commit that waits for a standby is not visible. So the two
would wait for each other, and the application's writes would hang.
"""

import re

from lakeflow_cdc.model.errors import SourceError
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.sources.postgres.checks.services import service_of
from lakeflow_cdc.sources.postgres.client.connection import APPLICATION_NAME, Connection, quote

_LIST = re.compile(r"(?P<method>\s*(?:(?:ANY|FIRST)\s+)?\d+\s*)\((?P<names>.*)\)\s*", re.I | re.S)
_NAME = re.compile(r'"(?:[^"]|"")*"|[^\s,"]+')
_STANDBYS = (
    "SELECT DISTINCT application_name FROM pg_stat_replication WHERE application_name NOT IN ($1, '') ORDER BY 1"
)


def matches_capture(setting: str) -> bool:
    return any(map(_is_capture, _parsed(setting)[1]))


def without_capture(setting: str, standbys: list[str]) -> str:
    """Return the setting with the standbys' own names in place of `*`, and without capture's name."""
    method, names = _parsed(setting)
    kept = [name for name in names if not _is_capture(name)]
    if any(name.strip('"') == "*" for name in names):
        kept += [quote(name) for name in standbys if name.lower() not in {each.strip('"').lower() for each in kept}]
    return f"{method} ({', '.join(kept)})" if method and kept else ", ".join(kept)


def synchronous_problem(connection: Connection) -> Problem | None:
    if not matches_capture(setting := connection.value("SELECT current_setting('synchronous_standby_names')")):
        return None
    cause = (
        f"PostgreSQL at {connection.address} has synchronous_standby_names = '{setting}', which matches capture. "
        "Commits would wait for capture, while capture waits for them."
    )
    mended = without_capture(setting, [name for (name,) in connection.query(_STANDBYS, APPLICATION_NAME)])
    fix = service_of(connection).to_set("synchronous_standby_names", mended)
    return Problem("error", cause, f"List only the real standbys, by name. With those that are known now: {fix}")


def require_not_synchronous(connection: Connection) -> None:
    """Raise SourceError if commits may wait for capture. A reload can bring that about while capture runs."""
    if problem := synchronous_problem(connection):
        raise SourceError(f"{problem.cause} {problem.fix}")


def _parsed(setting: str) -> tuple[str, list[str]]:
    """Return the setting's method with its number, if it has one, and the names as they are spelt."""
    listed = _LIST.fullmatch(setting)
    return (listed["method"].strip(), _NAME.findall(listed["names"])) if listed else ("", _NAME.findall(setting))


def _is_capture(name: str) -> bool:
    return name.strip('"').lower() in ("*", APPLICATION_NAME)
