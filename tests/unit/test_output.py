import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pyarrow as pa

from lakeflow_cdc.cli import render
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.state.progress import Applied, Copied, Halt
from lakeflow_cdc.model.state.route_state import Requests, RouteState
from lakeflow_cdc.ops.status.tables import Status, table_status
from tests.support.changes import ROUTE, TIME, at, copy_of


def test_json_keeps_every_digit_and_every_column():
    values = [[Decimal("12345678901234567890.10")], [datetime(2025, 1, 1, tzinfo=UTC)], [b"\xff"], [float("nan")]]
    text = render.rows(pa.table(values, names=["d", "t", "b", "b"]), json_wanted=True)
    assert text == '[{"d": 12345678901234567890.10, "t": "2025-01-01T00:00:00Z", "b": "/w==", "b_": "nan"}]'


def test_grid_aligns_wide_letters_and_escapes_control_characters():
    assert render.grid(["name", "n"], [("库存库", 1), ("\x1b\n", None)]).splitlines() == [
        "name       n",
        "------  ----",
        "库存库     1",
        "\\x1b\\n  NULL",
    ]


def status(copy, applied=None):
    return Status(
        (
            table_status(
                ROUTE,
                "/lake/t",
                RouteState.of(TableRule(), Copied(copy), applied, Requests()),
                TIME + timedelta(seconds=2.5),
            ),
        )
    )


def test_table_is_live_only_once_the_stream_has_passed_every_high_watermark():
    copy = copy_of((5, 10, 10), (None, 20, 30))
    assert status(copy_of((5, 10, 10))).tables[0].copies == 0
    assert status(copy, Applied("copy", at(29), 0, TIME)).tables[0].state == "copying"
    assert (
        status(copy, Applied("an earlier copy", at(99), 0, TIME, halt=Halt("stop", "old"))).tables[0].state == "copying"
    )
    assert not status(copy).is_within(timedelta(days=1))
    live = status(copy, Applied("copy", at(30), 0, TIME))
    assert (live.is_within(timedelta(seconds=3)), live.is_within(timedelta(seconds=2))) == (True, False)
    assert json.loads(render.status(live, json_wanted=True))["tables"] == [
        {"source": "main", "table": "shop.t", "target": "shop.t", "location": "/lake/t", "state": "live"}
        | {"reason": None, "chunks": 2, "chunks_done": 2, "copies": 1}
        | {"complete_through": "2025-01-01T00:00:00Z", "lag_seconds": 2.5}
        | {"partial": False, "warning": None, "version": None, "files": None, "bytes": None}
        | {
            "held_up_by": None,
            "failing": False,
            "readable": None,
            "resume_by": None,
            "comparing": False,
            "rejected_rows": 0,
        }
        | dict.fromkeys(["copy_path", "copy_path_reason", "merge_path", "merge_path_reason"])
    ]
