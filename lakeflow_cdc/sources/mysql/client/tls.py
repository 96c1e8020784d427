"""Translates a source's `tls` into PyMySQL's options."""

import ssl
from functools import cache
from tempfile import NamedTemporaryFile
from typing import Any

from lakeflow_cdc.config.security import TlsConfig
from lakeflow_cdc.sources.certificates import LOOPBACK, UNVERIFIED, fingerprint_of


class UnpinnedError(ssl.SSLCertVerificationError):
    """The server's certificate has none of the pinned fingerprints."""

    certificate: bytes

    def __str__(self) -> str:
        return f"{UNVERIFIED}: its fingerprint is not one that `tls` pins"


class _PinnedContext(ssl.SSLContext):
    """A TLS context that checks the fingerprint during the handshake, before the password is sent."""

    fingerprints: tuple[str, ...]

    def wrap_socket(self, *args: Any, **options: Any) -> ssl.SSLSocket:
        secured = super().wrap_socket(*args, **options)
        certificate = secured.getpeercert(binary_form=True) or b""
        if fingerprint_of(certificate) not in self.fingerprints:
            secured.close()
            refusal = UnpinnedError()
            refusal.certificate = certificate
            raise refusal
        return secured


def pinned_to(*fingerprints: str) -> ssl.SSLContext:
    """Return a TLS context that accepts only the certificates with these fingerprints."""
    context = _PinnedContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode, context.fingerprints = False, ssl.CERT_NONE, fingerprints
    return context


def tls_options(tls: TlsConfig | None, host: str) -> dict[str, Any]:
    tls = tls or (TlsConfig(mode="DISABLED") if host in LOOPBACK else TlsConfig())
    if tls.mode in ("DISABLED", "PREFERRED"):
        return {"ssl_disabled": tls.mode == "DISABLED"}
    return {"ssl": _context(tls)}  # given a context, PyMySQL refuses a server that offers no TLS


@cache
def _context(tls: TlsConfig) -> ssl.SSLContext:
    context = pinned_to(*tls.fingerprint) if tls.fingerprint else _by_authority(tls)
    if tls.cert and tls.key:
        with NamedTemporaryFile("w") as file:  # Python loads a key only from a file; only this user can read it
            file.write(tls.cert + tls.key.get_secret_value())
            file.flush()
            context.load_cert_chain(file.name)
    return context


def _by_authority(tls: TlsConfig) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=tls.ca)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the certificates that MySQL generates fail the strict checks
    context.check_hostname = tls.mode == "VERIFY_IDENTITY"
    context.verify_mode = ssl.CERT_NONE if tls.mode == "REQUIRED" else ssl.CERT_REQUIRED
    return context
