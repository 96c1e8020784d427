"""Makes a MySQL source's keys from the URL that `init` takes."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from lakeflow_cdc.model.errors import ConfigError
from lakeflow_cdc.model.text.globs import literal_glob
from lakeflow_cdc.sources.source_type import UrlForm

PASSWORD_VARIABLE = "MYSQL_PASSWORD"
_TLS_KEYS = {"ssl-mode": "mode", "ssl-ca": "ca", "ssl-cert": "cert", "ssl-key": "key", "ssl-fingerprint": "fingerprint"}
_EXAMPLE = "mysql://USER@HOST[:PORT][/DATABASE]"
_FORM = f"Write {_EXAMPLE}, with characters such as @, / and # in a value as %40, %2F and %23."


def source_at(url: str) -> dict[str, Any]:
    """Return an entry for `sources`. No error shows the URL, which may hold a password."""
    try:
        parts = urlsplit(url)
        port = parts.port or 3306
    except ValueError:
        raise ConfigError(f"The URL's host or port cannot be read. {_FORM}") from None
    if not (parts.hostname and parts.username) or parts.fragment:
        raise ConfigError(f"That is not the URL of a MySQL server. {_FORM}")
    options = {name.lower().replace("_", "-"): value for name, value in parse_qsl(parts.query, True)}
    if options.keys() - _TLS_KEYS.keys():
        raise ConfigError(f"The URL has an unknown option. It may have only {', '.join(_TLS_KEYS)}.")
    tls = {
        key: options[name] if key in ("mode", "fingerprint") else str(Path(options[name]).expanduser().absolute())
        for name, key in _TLS_KEYS.items()
        if name in options
    }
    database = unquote(parts.path.removeprefix("/"))
    return {
        "type": "mysql",
        "host": parts.hostname,
        "port": port,
        "user": unquote(parts.username),
        "password": os.environ.get(PASSWORD_VARIABLE, "") if parts.password is None else unquote(parts.password),
        "include": [f"{literal_glob(database)}.*" if database else "*"],
    } | ({"tls": tls} if tls else {})


URL_FORM = UrlForm(("mysql", "mariadb"), _EXAMPLE, PASSWORD_VARIABLE, source_at)
