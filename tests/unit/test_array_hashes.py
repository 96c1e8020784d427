"""docs/rules.md gives users the text by which an array is hashed."""

import hmac
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from pydantic import SecretStr

from lakeflow_cdc.rules.masking import hashes


@pytest.mark.parametrize(
    ("kind", "elements", "text"),
    [
        (pa.string(), ["é", None, 'a"b'], '["é",null,"a\\"b"]'),
        (pa.int32(), [], "[]"),
        (pa.bool_(), [True, False], '["1","0"]'),
        (pa.binary(), [b"\0\xff"], '["00ff"]'),
        (pa.decimal128(12, 10), [Decimal("1e-10")], '["0.0000000001"]'),
        (pa.timestamp("us", "Asia/Tokyo"), [datetime.max.replace(tzinfo=UTC)], '["9999-12-31 23:59:59.999999"]'),
    ],
)
def test_array_is_hashed_as_a_json_list_of_texts(kind, elements, text):
    hashed = hashes(SecretStr("key"), pa.array([elements, None], pa.list_(kind)))
    assert hashed.to_pylist() == [hmac.digest(b"key", text.encode(), "sha256").hex(), None]
