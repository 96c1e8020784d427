"""Follows the fixes that `check` gives, as a user would."""

import re

from lakeflow_cdc.sources.postgres.checks.server import find_problems
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from tests.support.pipelines import wait_for

_STATEMENT = re.compile(r"\b(?:ALTER|GRANT|CREATE|DROP|SELECT) [^;]*;")


def config_of(server, **keys):
    return PostgresConfig(**server.source("*") | {"slot": "checked"} | keys)


def errors(config):
    return [problem for problem in find_problems("main", config) if problem.is_fatal]


def follow(server, problem):
    """Run the fix's statements as the superuser, and wait until a reload has reached new sessions."""
    statements = _STATEMENT.findall(problem.fix)
    assert statements, problem
    for statement in statements:
        if "pg_reload_conf" in statement:
            reload(server)
        else:
            server.sql(statement, user="postgres")


def reload(server):
    def loaded_at():
        return server.sql("SELECT pg_conf_load_time()", user="postgres")

    before = loaded_at()
    server.sql("SELECT pg_reload_conf()", user="postgres")
    wait_for(lambda: loaded_at() != before)
