"""What the databases' TLS has in common: where it is off by default, and how a message shows a certificate."""

import hashlib
from contextlib import suppress

from cryptography import x509

from lakeflow_cdc.model.text.printable import printable

LOOPBACK = {"127.0.0.1", "::1", "localhost"}
UNVERIFIED = "certificate verify failed"  # OpenSSL's wording


def fingerprint_of(certificate: bytes) -> str:
    return hashlib.sha256(certificate).digest().hex(":").upper()


def shown_by(address: str, certificate: bytes) -> str:
    """Return a sentence with the subject and the fingerprint of the certificate that a server has shown."""
    subject = ""
    with suppress(ValueError):
        subject = f" for {printable(x509.load_der_x509_certificate(certificate).subject.rfc4514_string())}"
    return f"{address} shows a certificate{subject}, with the fingerprint {fingerprint_of(certificate)}."
