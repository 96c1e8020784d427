"""Leaves out and hashes columns. It needs only Arrow, since capture masks too."""

import hmac
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
from pydantic import SecretStr

from lakeflow_cdc.model.rules.masks import Hiding, Mask
from lakeflow_cdc.model.schema.table import TEXT_PREFIX

_HASHED = b"lakeflow-cdc.hashed"  # field metadata, so that no value is hashed twice


def key_id(key: SecretStr) -> str:
    """Return a fingerprint that tells one hash key from another without revealing the key."""
    # No text has these bytes as its UTF-8, so the fingerprint is not the hash of any text.
    return hmac.digest(key.get_secret_value().encode(), b"\xff lakeflow-cdc key", "sha256").hex()[:16]


@dataclass(frozen=True)
class Masker:
    """Applies masks to Arrow rows. It can be sent to a Spark task."""

    key: SecretStr
    decode: Callable[[pa.Table], pa.Table]

    def masked(self, rows: pa.Table, mask: Mask, names: Sequence[str]) -> pa.Table:
        return self.hide(rows, {name: mask.hiding(name) for name in names}) if mask != Mask() else rows

    def hide(self, rows: pa.Table, forms: dict[str, Hiding | None]) -> pa.Table:
        """Return the rows with each column left out or hashed, as `forms` says."""
        gone = {name for name, form in forms.items() if form == "exclude"}
        gone |= {TEXT_PREFIX + name for name, form in forms.items() if form}  # a text column would reveal the value
        rows = rows.select([index for index, name in enumerate(rows.column_names) if name not in gone])
        wanted = [
            column.name for column in rows.schema if forms.get(column.name) and _HASHED not in (column.metadata or {})
        ]
        if wanted:
            decoded = self.decode(
                rows.select([name for name in rows.column_names if name in wanted or name not in forms])
            )
            for name in wanted:
                field = pa.field(name, pa.string(), metadata={_HASHED: b""})
                rows = rows.set_column(rows.column_names.index(name), field, hashes(self.key, decoded[name]))
        return rows


def hashes(key: SecretStr, values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the hash of each value, which must be in its landed form."""
    secret = key.get_secret_value().encode()
    listed = values.cast(_in_utc(values.type)).to_pylist()
    digests = (None if value is None else hmac.digest(secret, _bytes(value), "sha256").hex() for value in listed)
    return pa.array(digests, pa.string())


def _in_utc(kind: pa.DataType) -> pa.DataType:
    """Return the type with its timestamps in UTC. Spark gives them in the session's time zone."""
    if pa.types.is_list(kind):
        return pa.list_(kind.value_field.with_type(_in_utc(kind.value_type)))
    return pa.timestamp("us", "UTC") if pa.types.is_timestamp(kind) and kind.tz else kind


def _bytes(value: object) -> bytes:
    """Return the bytes that are hashed. docs/rules.md gives users these forms, so they must never change."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, list):
        return json.dumps(list(map(_element_text, value)), ensure_ascii=False, separators=(",", ":")).encode()
    if isinstance(value, datetime):
        value = value.replace(tzinfo=None).isoformat(" ", "microseconds")
    return (
        f"{value:f}" if isinstance(value, Decimal) else str(int(value) if isinstance(value, bool) else value)
    ).encode()


def _element_text(element: object) -> str | None:
    if element is None:
        return None
    return element.hex() if isinstance(element, bytes) else _bytes(element).decode()
