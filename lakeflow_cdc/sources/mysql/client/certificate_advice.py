"""Says how to trust a server that TLS has refused. Stock MySQL signs its own certificate, and names no host in it."""

import pymysql

from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.sources.certificates import UNVERIFIED, fingerprint_of, shown_by
from lakeflow_cdc.sources.mysql.client.tls import UnpinnedError, pinned_to
from lakeflow_cdc.sources.mysql.config.keys import MySqlConfig
from lakeflow_cdc.sources.protocol import UntrustedError

_SECONDS = 5
_COMPARE = "`openssl x509 -noout -fingerprint -sha256 -in server-cert.pem` in the server's data folder"


def untrusted(config: MySqlConfig, failure: str) -> UntrustedError:
    """Return the error for a failed TLS connection, with a fix that covers every host that answers."""
    certificates = {f"{host}:{port}": _certificate(host, port) for host, port in config.addresses}
    shown = {address: certificate for address, certificate in certificates.items() if certificate}
    if not shown or UNVERIFIED not in failure:
        fix = "Check `tls`, and that the server has TLS on. To send the password and the rows unencrypted, set: "
        return UntrustedError.of(Problem("error", failure, f"{fix}tls: DISABLED"), "ssl-mode=DISABLED")
    tls, causes = config.tls, [failure, *(shown_by(address, certificate) for address, certificate in shown.items())]
    # The pins that are configured may belong to the hosts that are down.
    earlier_pins = tls.fingerprint if tls and len(shown) < len(certificates) else ()
    pins = list(dict.fromkeys([*map(fingerprint_of, shown.values()), *earlier_pins]))
    listed = ", ".join(f'"{pin}"' for pin in pins)
    line = f"fingerprint: {listed if len(pins) == 1 else f'[{listed}]'}"
    paste = f"in place of `ca` and `mode`: {line}" if tls and tls.cert else f"under the source: tls: {{{line}}}"
    fix = f"Check `tls`. Give the authority as `ca`; or compare with {_COMPARE}, and pin it with this line {paste}"
    return UntrustedError.of(Problem("error", " ".join(causes), fix), f"ssl-fingerprint={pins[0]}")


def _certificate(host: str, port: int) -> bytes | None:
    """Fetch the host's certificate. Nothing is pinned, so the connection ends before any part of a login is sent."""
    try:
        pymysql.connect(host=host, port=port, user="", ssl=pinned_to(), connect_timeout=_SECONDS, read_timeout=_SECONDS)
    except pymysql.MySQLError as error:
        if isinstance(refusal := getattr(error, "original_exception", None), UnpinnedError):
            return refusal.certificate
    return None
