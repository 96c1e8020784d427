import json
import random

import pyarrow as pa
import pytest

from lakeflow_cdc.capture.group import messages_of
from lakeflow_cdc.capture.resume import first_needed, resume
from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.model.log.position import MAJORS_PER_EPOCH, Cursor, Epoch, Position
from lakeflow_cdc.model.log.segment import Changes, Ddl, Segment
from lakeflow_cdc.model.names import Selection, TableName
from lakeflow_cdc.model.text.globs import glob_matches
from lakeflow_cdc.sources.protocol import ResumePoint
from lakeflow_cdc.topic.messages import MESSAGE_BYTES, Checkpoint, LogStart, captured_since, decode_header, decode_rows
from lakeflow_cdc.topic.positions import Positions
from tests.support.changes import EVERYTHING, NAME, PERIODS, TIME, at, images

EPOCH = Epoch.first("server")
SAVED = Checkpoint(epoch=EPOCH, cursor=Cursor(at(50)), periods=PERIODS, after=at(50))
ELSEWHERE = Position(MAJORS_PER_EPOCH + 1, 9)
HEARTBEAT = (
    b'{"kind": "heartbeat", "after": {"file": 1, "offset": 4}, "index": 0, "position": {"file": 1, "offset": 9}, '
    b'"complete_through": "2025-01-01T00:00:00Z", "timeline": "server", "carried": %s}'
)


def resumed(checkpoint, oldest=4, selection=EVERYTHING):
    return resume(checkpoint, ResumePoint(EPOCH, checkpoint.cursor), at(oldest), selection)


def test_first_capture_begins_at_the_earliest_start():
    starts = (LogStart(server="server", position=at(30)), LogStart(server="server", position=at(20)))
    found = resumed(first_needed(Positions(None, starts)))
    assert (found.cursor, found.after, captured_since(found.periods, NAME)) == (Cursor(at(20)), at(20), at(20))


def test_table_that_was_left_out_for_a_while_is_captured_only_since_its_return():
    narrowed = resumed(SAVED, selection=Selection(("shop.kept",)))
    assert captured_since(narrowed.periods, NAME) is None
    widened = resumed(narrowed.model_copy(update={"cursor": Cursor(at(70), delivered=9)}))
    assert captured_since(widened.periods, NAME) == at(71)
    assert captured_since(widened.periods, TableName("shop", "kept")) == at(0)


def random_names(count, seed):
    generator = random.Random(seed)
    return [f"shop.t_{generator.randbytes(12).hex()}" for _ in range(count)]


def edited(lists):
    """The checkpoint after a start with each of those includes, at 100, 101 and so on."""
    checkpoint = SAVED
    for offset, names in enumerate(lists, 100):
        moved = checkpoint.model_copy(update={"cursor": Cursor(at(offset))})
        checkpoint = resumed(moved, selection=Selection(tuple(names)))
    return checkpoint


def heartbeat_after(checkpoint, statements=()):
    segment = Segment((), (), Cursor(at(999)), TIME, statements=statements)
    [(header, value)], _ = messages_of(segment, checkpoint, TIME, 10**6)
    return header.encode(), value


def test_edits_of_a_long_include_list_hardly_lengthen_a_heartbeat_or_a_checkpoint():
    names = random_names(5016, 0)
    checkpoint = edited(names[: 5001 + edit] for edit in range(16))
    key, _ = heartbeat_after(checkpoint)
    assert max(len(key), len(checkpoint.encode())) < len("".join(names))
    assert json.loads(key)["version"] == json.loads(checkpoint.encode())["version"] == 2
    for periods in (decode_header(key, "").periods, Checkpoint.model_validate_json(checkpoint.encode()).periods):
        since = [captured_since(periods, TableName(*name.split("."))) for name in names[-17:]]
        assert since == [at(100), *map(at, range(100, 116))]


def test_oldest_periods_make_room_when_each_list_is_another():
    checkpoint = edited(["shop.t", *random_names(5000, seed)] for seed in range(12))
    ddl = Ddl(at(900), TIME, (("shop", "t"),), "-" * 850_000)
    key, value = heartbeat_after(checkpoint, (ddl,))
    assert len(key + value) < 10**6
    assert at(100) < captured_since(decode_header(key, "").periods, NAME) < at(111)


def test_short_list_is_sent_as_the_first_version_has_it():
    sent = json.loads(heartbeat_after(SAVED)[0])
    assert sent["version"] == 1
    selection = {"include": ["*"], "exclude": [], "scratch": None}
    assert sent["carried"] == [{"since": {"file": 1, "offset": 0}, "selection": selection}]


def test_long_list_of_the_first_version_is_read():
    periods = [{"since": {"file": 1, "offset": 7}, "selection": {"include": [*random_names(5000, 0), "shop.t"]}}]
    assert captured_since(decode_header(HEARTBEAT % json.dumps(periods).encode(), "").periods, NAME) == at(7)


def test_selection_agrees_with_its_globs_one_by_one():
    generator = random.Random(0)

    def text(letters):
        return "".join(generator.choices(letters, k=generator.randint(1, 3)))

    for _ in range(3000):
        globs = tuple(text("ab.*?[]`") + generator.choice([".", ".", ""]) + text("aab.*") for _ in range(3))
        name = TableName(text("ab.["), text("ab."))
        assert (name in Selection(globs)) == any(glob_matches(glob, name.database, name.table) for glob in globs)


def test_purged_log_shows_as_a_break():
    found = resumed(SAVED, oldest=90)
    assert (found.cursor, found.after, captured_since(found.periods, NAME)) == (Cursor(at(90)), at(90), at(90))


@pytest.mark.parametrize(("reason", "after", "since"), [(None, at(50), at(0)), ("Restored.", ELSEWHERE, ELSEWHERE)])
def test_failover_joins_two_logs_and_another_history_breaks_them(reason, after, since):
    resume_point = ResumePoint(Epoch(1, "other", "server"), Cursor(ELSEWHERE), reason)
    found = resume(SAVED.model_copy(update={"index": 3}), resume_point, ELSEWHERE, EVERYTHING)
    assert (found.after, found.index, captured_since(found.periods, NAME)) == (after, 0, since)
    assert Position.of_sortable(ELSEWHERE.sortable) == ELSEWHERE
    assert ELSEWHERE.sortable.startswith("001:0000000001:")


def segment_with_blobs(*sizes):
    blobs = pa.array([random.Random(index).randbytes(size) for index, size in enumerate(sizes)])
    rows = images(*((50 + index, "c", index, 0) for index in range(len(sizes)))).append_column("blob", blobs)
    return Segment((Changes(NAME, "shape", ("k",), rows),), (), Cursor(at(999)), TIME)


def test_rows_are_cut_into_messages_that_fit_and_read_back():
    segment = segment_with_blobs(*[30_000] * 200)
    messages, checkpoint = messages_of(segment, SAVED, TIME, 10**6)
    assert max(len(value) for _, value in messages) <= MESSAGE_BYTES
    assert pa.concat_tables(decode_rows(value) for _, value in messages[:-1]) == segment.changes[0].rows
    assert [decode_header(header.encode(), "") for header, _ in messages] == [header for header, _ in messages]
    assert [header.index for header, _ in messages] == list(range(len(messages)))
    assert (checkpoint.after, checkpoint.index) == (at(999), 0)


def test_row_that_fits_no_message_is_sent_in_pieces():
    segment = segment_with_blobs(2_000_000)
    messages, _ = messages_of(segment, SAVED, TIME, 500_000)
    assert [(header.piece, header.pieces) for header, _ in messages[:-1]] == [(piece, 5) for piece in range(5)]
    assert max(len(header.encode() + value) for header, value in messages) < 500_000
    assert decode_rows(b"".join(value for _, value in messages)) == segment.changes[0].rows


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        (b'{"version": 4}', "Upgrade"),
        (b"7", "topic_prefix"),
        (None, "topic_prefix"),
        (HEARTBEAT % b'"bm90IHpzdGQ="', "topic_prefix"),
        (HEARTBEAT % b'"?x"', "topic_prefix"),
    ],
)
def test_message_that_is_not_ours_is_refused(key, advice):
    with pytest.raises(LakeflowError, match=advice):
        decode_header(key, "It")
