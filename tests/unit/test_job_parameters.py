import json
import sys
from unittest.mock import Mock

import pytest

from lakeflow_cdc.cli import entry_points
from lakeflow_cdc.ops.status.tables import Status

ODD = ["shop.a,b", ' shop."c" ', "shop.d\n"]


@pytest.mark.parametrize("job", ["resnapshot", "resume"])
@pytest.mark.parametrize(
    ("given", "names"),
    [
        ("shop.a, shop.b*", ["shop.a", "shop.b*"]),
        ("[ab]*.orders,shop.c", ["[ab]*.orders", "shop.c"]),
        ("1.5", ["1.5"]),
        (json.dumps(ODD), ODD),
    ],
)
def test_tables_can_name_any_table(monkeypatch, job, given, names):
    pipeline = Mock(**{f"{job}.return_value": Status(())})
    monkeypatch.setattr(entry_points, "Pipeline", lambda *_: pipeline)
    for name in ("_platform_session", "log_to_stderr"):
        monkeypatch.setattr(entry_points, name, Mock())
    monkeypatch.setattr(sys, "argv", ["task", "--pipeline=pipeline.yaml", f"--tables={given}"])
    getattr(entry_points, job)()
    getattr(pipeline, job).assert_called_once_with(*names)


@pytest.mark.parametrize(
    ("arguments", "once"),
    [([], False), (["--once"], True), (["--once=true"], True), (["--once", "True"], True), (["--once=false"], False)],
)
def test_flag_may_have_a_value_as_a_job_parameter(monkeypatch, arguments, once):
    pipeline = Mock()
    monkeypatch.setattr(entry_points, "Pipeline", lambda *_: pipeline)
    monkeypatch.setattr(entry_points, "log_to_stderr", Mock())
    monkeypatch.setattr(sys, "argv", ["task", "--pipeline=pipeline.yaml", *arguments])
    entry_points.capture()
    pipeline.capture.assert_called_once_with(once=once, standby=False)
