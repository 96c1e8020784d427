"""For tests of what one table's failures cost."""

import logging

import pytest

from lakeflow_cdc.model.state import failures


class NewError(Exception):
    """No pattern knows it."""


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(failures, "RETRY_SECONDS", (0.01, 0.05))
    monkeypatch.setattr(failures, "SURVIVAL_SECONDS", 0)


def warnings_about(caplog, rig, table):
    named = (record for record in caplog.records if f"{rig.db.name}.{table} " in record.getMessage())
    return [record.getMessage() for record in named if record.levelno >= logging.WARNING]
