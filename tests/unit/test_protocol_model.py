"""The real chunk reader, message builder, planner and filter, against a tiny source whose every step is chosen by dice.

The source logs a commit some time before readers see it, as MySQL does. Batches end anywhere, and apply crashes.
A real server cannot be made to do that, so this stays beside tests/simulated/test_simulation.py, which has the rest.
"""

import random
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from pydantic import SecretStr

from lakeflow_cdc.apply.merge.arrow import latest_per_key
from lakeflow_cdc.apply.plan.planner import next_step
from lakeflow_cdc.apply.read.decode import ChunkFilter
from lakeflow_cdc.apply.read.header_index import HeaderIndex, Message
from lakeflow_cdc.capture.group import messages_of
from lakeflow_cdc.model.log.position import Cursor, Epoch
from lakeflow_cdc.model.log.segment import Changes, Segment
from lakeflow_cdc.model.schema.table import KeyPart
from lakeflow_cdc.model.state.chunks import Chunk
from lakeflow_cdc.model.state.progress import applied_to, is_live
from lakeflow_cdc.snapshot.read.chunk_reader import ChunkReader, ChunkTask
from lakeflow_cdc.sources.protocol import RereadableSource, RowBlock
from lakeflow_cdc.topic.messages import Checkpoint, decode_rows
from tests.support.changes import NAME, PERIODS, ROUTE, SCHEMA, TIME, at, copy_of, decoder, images, rows

KEYS, SEEDS = 6, 150
CHUNKS = [Chunk(0, None, ("2",)), Chunk(1, ("2",), ("4",)), Chunk(2, ("4",), None)]


@RereadableSource.register
class World:
    """It is its own source, session and table. Transaction n starts at offset n, and leads to `states[n + 1]`."""

    key_order = "by id"

    def __init__(self, dice, schema, waits):
        self.dice, self.schema, self.waits = dice, schema, waits
        self.states, self.log, self.visible = [dict.fromkeys(range(0, KEYS, 2), 0)], [], 0

    def tick(self):
        while self.dice.random() < 0.5:
            self.commit()
        self.visible = self.dice.randint(self.visible, len(self.log))

    def commit(self):
        state, offset, logged = dict(self.states[-1]), len(self.log), []
        for _ in range(self.dice.randint(1, 3)):
            key, other, value = self.dice.randrange(KEYS), self.dice.randrange(KEYS), self.dice.getrandbits(30)
            if key not in state:
                logged.append((offset, "c", key, state.setdefault(key, value)))
            elif self.dice.random() < 0.3:
                logged.append((offset, "d", key, state.pop(key)))
            else:
                logged.append((offset, "b", key, state.pop(key)))
                moved = key if other in state else other
                logged.append((offset, "u", moved, state.setdefault(moved, value)))
        self.states.append(state)
        self.log.append(logged)

    @contextmanager
    def connect(self):
        yield self

    def table(self, _name):
        return self

    def now(self):
        return TIME

    def position(self):
        self.tick()
        return at(len(self.log))

    def low_watermark(self, _captured_to):
        return self.position()

    def wait_until_visible(self):
        self.visible = len(self.log) if self.waits else self.visible
        return True

    def read(self, chunk):
        return (RowBlock(rows, Counter()) for rows in self._select(chunk))

    def _select(self, chunk):
        self.tick()
        seen = rows(*self.states[self.visible].items())
        yield seen.filter(self.keys_in_chunk(chunk, seen))

    def keys_in_chunk(self, chunk, some):
        return np.array([key // 2 == chunk.number for key in some["k"].to_pylist()], bool)

    def decode(self, some):
        return some

    def require_visible(self):
        pass

    def log_bytes_between(self, _start, _end):
        return None

    def changes_between(self, start, end, _selection, _reader):
        yield self.segment(self.between(start.minor, end.minor), Cursor(end))

    def between(self, start, end):
        return images(*(image for transaction in self.log[start:end] for image in transaction))

    def segment(self, some, end):
        return Segment((Changes(NAME, self.schema.fingerprint, ("k",), some),) if len(some) else (), (), end, TIME)


def snapshot(world):
    lake, chunks = {}, []
    for chunk in world.dice.sample(CHUNKS, len(CHUNKS)):
        reader = ChunkReader(world, ChunkTask(ROUTE, world.schema, chunk), world.dice.random() < 0.7, 1, SecretStr(""))
        *blocks, report = reader.read()
        read = pa.concat_tables(blocks).to_pylist()
        assert not lake.keys() & {row["k"] for row in read}
        lake |= {row["k"]: row["v"] for row in read}
        chunks.append(report.copied)
    return lake, replace(
        copy_of(schema=world.schema), chunks=tuple(sorted(chunks, key=lambda copied: copied.chunk.number))
    )


def capture(world):
    checkpoint, sent = Checkpoint(epoch=Epoch.first("server"), cursor=Cursor(at(0)), periods=PERIODS, after=at(0)), []
    ends = [offset for offset in range(1, len(world.log)) if world.dice.random() < 0.6]
    for start, end in pairwise([0, *ends, len(world.log)]):
        whole = world.between(start, end)
        cut = world.dice.randrange(len(whole)) if end == start + 1 else 0  # a transaction sent in two parts
        parts = [world.segment(whole[:cut], Cursor(at(start), cut))] if cut else []
        for segment in [*parts, world.segment(whole[cut:], Cursor(at(end)))]:
            messages, checkpoint = messages_of(segment, checkpoint, TIME, 10**6)
            sent += messages
    return sent


def apply(world, lake, copy, topic):
    """Return each version of the table from the moment that it was live."""
    messages = [Message(offset, header) for offset, (header, _) in enumerate(topic)]
    applied, versions = applied_to(copy, None), []
    while not (is_live(copy, applied) and applied.position == at(len(world.log))):
        step = next_step(
            copy,
            applied,
            HeaderIndex(messages[: world.dice.randint(applied.topic_offset + 1, len(topic))]),
            world.dice.choice([1, 10**6]),
            {},
        )
        if step is None:
            continue
        assert step.after.halt is None
        if step.merge:
            chunks = ChunkFilter.of(copy, applied.position, step.after.position)
            kept = [decoder(chunks, copy.schema)(decode_rows(topic[n][1])) for n in step.merge.rows.offsets]
            for row in latest_per_key(pa.concat_tables(kept), ("k",)).to_pylist():
                assert step.merge.bounds["k"][0] <= row["k"] <= step.merge.bounds["k"][1]
                lake.pop(row["k"], None) if row["_cdc_op"] == "d" else lake.update({row["k"]: row["v"]})
        crashed = step.merge and world.dice.random() < 0.3
        applied = replace(applied, merging_to=step.after.position) if crashed else step.after
        if is_live(copy, applied):
            versions.append((step.after.position.minor, dict(lake)))
    return versions


def faults(seed, waits=True):
    dice = random.Random(seed)
    world = World(dice, replace(SCHEMA, key=(KeyPart("k", ordered=dice.random() < 0.5),)), waits)
    lake, copy = snapshot(world)
    for _ in range(dice.randint(1, 8)):
        world.commit()
    versions = apply(world, lake, copy, capture(world))
    found = [f"not the source at {offset}" for offset, version in versions if version != world.states[offset]]
    found += [f"back from {old} to {new}" for (old, _), (new, _) in pairwise(versions) if new < old]
    return found if lake == world.states[-1] else [*found, "unequal at the end"]


@pytest.mark.parametrize("first", range(0, SEEDS, 30))
def test_every_live_version_is_a_state_of_the_source_and_the_last_is_its_last(first):
    assert {seed: found for seed in range(first, first + 30) if (found := faults(seed))} == {}


def test_model_finds_lost_rows_without_the_visibility_wait():
    assert any("unequal at the end" in faults(seed, waits=False) for seed in range(SEEDS))
