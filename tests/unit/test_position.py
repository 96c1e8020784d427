"""Positions of up to 80 bits."""

import random

import pyarrow as pa
from pydantic import TypeAdapter

from lakeflow_cdc.apply.read.decode import positions_of
from lakeflow_cdc.compute.arrow import lies_after
from lakeflow_cdc.model.log.position import MAJORS_PER_EPOCH, TRANSACTION_LENGTH, Position
from lakeflow_cdc.model.log.segment import MAJOR, MINOR, SEQUENCE
from lakeflow_cdc.topic.messages import RowsHeader, decode_header
from tests.support.changes import NAME

_DICE = random.Random(1)
MINORS = [0, 9, 10**13 - 1, 10**13, 0xA << 44, 2**48 - 1, *(_DICE.getrandbits(bits) for bits in range(36, 49))]
MAJORS = [0, 7, 2**32 - 1, MAJORS_PER_EPOCH, 999 * MAJORS_PER_EPOCH + 2**32 - 1]
POSITIONS = sorted(Position(major, minor) for major in MAJORS for minor in MINORS)


def changes_at(positions):
    columns = {MAJOR: [at.major for at in positions], MINOR: [at.minor for at in positions]}
    return pa.table(columns | {SEQUENCE: [5] * len(positions)})


def test_a_position_of_13_digits_keeps_its_form():
    assert Position(MAJORS_PER_EPOCH + 42, 10**13 - 1).of_change(7) == "001:0000000042:9999999999999:0000000000007"
    assert Position(42, 2**48 - 1).of_change(7) == "000:0000000042:xffffffffffff:0000000000007"


def test_texts_have_one_length_and_sort_as_the_positions_do():
    with_boundaries = sorted({*POSITIONS, *(Position(at.major, at.minor + 1) for at in POSITIONS)})
    texts = [at.sortable for at in with_boundaries]
    assert texts == sorted(set(texts))
    assert {(len(text), text.rindex(":") + 1) for text in texts} == {(42, TRANSACTION_LENGTH)}
    assert [*map(Position.of_sortable, texts)] == with_boundaries


def test_arrow_writes_and_compares_them_alike():
    changes = pa.concat_tables([changes_at(POSITIONS[:3]), changes_at(POSITIONS[3:])])
    assert positions_of(changes).to_pylist() == [at.of_change(5) for at in POSITIONS]
    assert positions_of(changes.slice(0, 0)).to_pylist() == []
    for limit in POSITIONS:
        assert lies_after(changes, [limit]).tolist() == [at >= limit for at in POSITIONS]


def test_they_are_stored_whole():
    stored = TypeAdapter(Position)
    for at in POSITIONS:
        header = RowsHeader(after=at, index=0, last=at, rows=1, bytes=1, table=NAME, fingerprint="", bounds={})
        assert Position.parse(str(at)) == stored.validate_json(stored.dump_json(at)) == at
        assert decode_header(header.encode(), "").last == at
