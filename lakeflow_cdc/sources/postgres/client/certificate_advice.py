"""Says how to trust a server that TLS has refused."""

import socket
import ssl
import struct
from contextlib import suppress

from cryptography import x509

from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.model.text.printable import printable
from lakeflow_cdc.sources.certificates import UNVERIFIED, shown_by
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.protocol import UntrustedError

_SECONDS = 5
_SSL_REQUEST, _ACCEPTED = struct.pack("!ii", 8, 80877103), b"S"
_NO_TLS, _OTHER_NAME, _NO_AUTHORITIES = "does not support SSL", "does not match host name", "root certificate file"


def untrusted(config: PostgresConfig, failure: str) -> UntrustedError | None:
    """Return the error for a connection whose server TLS could not verify, or None if it failed for another cause."""
    if _NO_TLS in failure:
        fix = "Turn `ssl` on in the server. To send the login and the rows unencrypted, set: tls: disable"
        return UntrustedError.of(Problem("error", failure, fix), "sslmode=disable")
    if _OTHER_NAME in failure:
        fix = "Set `host` to a name that the certificate has. To trust all that `ca` has signed, set `mode: verify-ca`."
        return UntrustedError.of(Problem("error", failure, fix), "sslmode=verify-ca&sslrootcert=ca.pem")
    if UNVERIFIED not in failure and _NO_AUTHORITIES not in failure:
        return None
    certificates = {f"{host}:{port}": _certificate(host, port) for host, port in config.addresses}
    shown = {address: certificate for address, certificate in certificates.items() if certificate}
    cause = " ".join([failure, *(shown_by(address, certificate) for address, certificate in shown.items())])
    if issuer := next(filter(None, map(_other_issuer, shown.values())), None) or ("" if shown else "its issuer"):
        fix = f"Get the certificate of {issuer} from the server's provider, and set: tls: {{ca: ca.pem}}"
        return UntrustedError.of(Problem("error", cause, fix), "sslrootcert=ca.pem")
    fix = (
        "It is self-signed. Copy the file that `SHOW ssl_cert_file` names from the server, "
        "and set: tls: {mode: verify-ca, ca: server.crt}"
    )
    return UntrustedError.of(Problem("error", cause, fix), "sslmode=verify-ca&sslrootcert=server.crt")


def _certificate(host: str, port: int) -> bytes | None:
    """Fetch the host's certificate. The connection ends before any part of a login is sent."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with suppress(OSError, ValueError), socket.create_connection((host, port), _SECONDS) as plain:
        plain.sendall(_SSL_REQUEST)
        if plain.recv(1) == _ACCEPTED:
            with context.wrap_socket(plain, server_hostname=host) as secured:
                return secured.getpeercert(binary_form=True)
    return None


def _other_issuer(certificate: bytes) -> str | None:
    """Return the name of the certificate's issuer, or None if it is self-signed."""
    with suppress(ValueError):
        parsed = x509.load_der_x509_certificate(certificate)
        return None if parsed.issuer == parsed.subject else printable(parsed.issuer.rfc4514_string())
    return "its issuer"
