"""Makes a PostgreSQL source's keys from the URL that `init` takes, in the form of libpq or of JDBC."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from lakeflow_cdc.config.values import split_host
from lakeflow_cdc.model.errors import ConfigError
from lakeflow_cdc.model.text.globs import literal_glob
from lakeflow_cdc.sources.postgres.config.keys import SPELLINGS
from lakeflow_cdc.sources.source_type import UrlForm

PASSWORD_VARIABLE = "PGPASSWORD"
_EXAMPLE = "postgres://USER@HOST[:PORT]/DATABASE"
_FORM = f"Write {_EXAMPLE}, with characters such as @, / and # in a value as %40, %2F and %23."
# `urlsplit` takes neither several hosts nor a bracket in a password.
_URL = re.compile(
    r"[\w:+]+://(?:(?P<login>[^/?#]*)@)?(?P<hosts>[^/?#@]*)(?:/(?P<path>[^?#@]*))?(?:\?(?P<query>[^#]*))?"
)
_HOST = re.compile(r"([^:\[\]\s]+|\[[^\[\]\s]+\])(:\d{1,5})?")
_FILES = {"sslrootcert": "ca", "sslcert": "cert", "sslkey": "key"}
_READ = ("sslmode", *_FILES, "channel_binding", "ssl", "user", "password", "host", "port", "dbname", "schema")
_JDBC_NAMES = {"channelbinding": "channel_binding", "currentschema": "schema"}
# Every connection makes its own choice for these.
_OVERRIDDEN = ("application_name", "applicationname", "connect_timeout", "target_session_attrs", "targetservertype")


def source_at(url: str) -> dict[str, Any]:
    """Return an entry for `sources`. No error shows the URL, which may hold a password."""
    if not (parts := _URL.fullmatch(url.strip())):
        raise ConfigError(f"That is not the URL of a PostgreSQL server. {_FORM}")
    options = _options(parts["query"] or "")
    name, has_password, secret = (parts["login"] or "").partition(":")
    user, hosts = options.get("user", unquote(name)), options.get("host", unquote(parts["hosts"])).split(",")
    if not (user and all(hosts)):
        raise ConfigError(f"The URL needs a user and a host. {_FORM}")
    if not all(map(_HOST.fullmatch, hosts)) or not re.fullmatch(r"\d{1,5}", options.get("port", "0")):
        raise ConfigError(f"The URL's host or port cannot be read. {_FORM}")
    host, port = split_host(hosts[0]) if len(hosts) == 1 else (hosts, None)
    password = unquote(secret) if has_password else os.environ.get(PASSWORD_VARIABLE, "")
    schemas, tls = options.get("schema", "").split(","), _tls(options)
    return {
        "type": "postgres",
        "host": host,
        "port": port or int(options.get("port", 5432)),
        "database": options.get("dbname") or unquote(parts["path"] or "") or user,
        "user": user,
        "password": options.get("password", password),
        "include": [f"{literal_glob(schema)}.*" for schema in schemas if schema] or ["*"],
    } | ({"tls": tls} if tls else {})


def _options(query: str) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in query.split("&") if pair)
    options = {_JDBC_NAMES.get(name.lower(), name.lower()): unquote(value) for name, _, value in pairs}
    if options.get("pgbouncer") == "true":
        raise ConfigError("That is the URL of a pooler, which cannot replicate. Give that of the direct connection.")
    if options.keys() - {*_READ, *_OVERRIDDEN}:
        raise ConfigError(f"The URL has an unknown option. It may have only {', '.join(_READ)}.")
    return options


def _tls(options: Mapping[str, str]) -> dict[str, str]:
    files = {key: options[name] for name, key in _FILES.items() if name in options}
    mode = options.get("sslmode", "disable" if options.get("ssl") == "false" else "verify-full" * ("ssl" in options))
    if files.get("ca") == "system":
        mode = "verify-full"
        del files["ca"]
    elif mode == "require" and "ca" in files:
        mode = "verify-ca"  # as libpq takes it
    words = {"mode": mode, "channel_binding": options.get("channel_binding")}
    paths = {key: str(Path(file).expanduser().absolute()) for key, file in files.items()}
    return {key: word for key, word in words.items() if word} | paths


URL_FORM = UrlForm(SPELLINGS, _EXAMPLE, PASSWORD_VARIABLE, source_at)
