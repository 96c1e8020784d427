"""The end of the JVM that we started."""

import logging
import subprocess
from types import SimpleNamespace

from py4j.java_gateway import GatewayClient
from py4j.protocol import ERROR_ON_RECEIVE, Py4JNetworkError

from lakeflow_cdc.local import spark


def test_command_that_is_cut_off_by_it_prints_no_traceback(monkeypatch, caplog):
    def reset(_command):
        raise Py4JNetworkError("reset", ConnectionResetError(), ERROR_ON_RECEIVE)

    monkeypatch.setattr(logging.getLogger(), "filters", [])
    client = GatewayClient()
    client.deque.append(SimpleNamespace(send_command=reset, close=lambda _reset: None))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as jvm:
        spark._end(SimpleNamespace(proc=jvm))
    client.send_command("m", retry=False)
    logging.getLogger().error("The user's own")
    assert [record.message for record in caplog.records if record.levelno >= logging.ERROR] == ["The user's own"]
