"""What the jobs need goes away and comes back."""

import errno
import os
import signal
from itertools import count
from pathlib import Path
from threading import Event

import pytest
from confluent_kafka.admin import AdminClient

from lakeflow_cdc.control.tables.applied import AppliedLog
from lakeflow_cdc.local import broker as local_broker
from lakeflow_cdc.topic import transactions, writer
from tests.support.pipelines import wait_for
from tests.support.product import Product
from tests.support.proxies import Proxy
from tests.support.sinks import on_iceberg
from tests.support.topics import messages


@pytest.mark.slow
@on_iceberg
def test_run_outlasts_a_full_disk_a_lost_checkpoint_and_deleted_topics(rig, monkeypatch):
    rig.db.fill("t", 3)
    write, full, refused = AppliedLog.update, Event(), Event()

    def maybe(*given):
        if full.is_set():
            refused.set()
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*given)

    monkeypatch.setattr(AppliedLog, "update", maybe)
    with rig.running() as until:
        assert rig.catches_up(until)
        full.set()
        rig.db.sql("UPDATE t SET v = 1")
        until(refused.is_set)
        full.clear()
        assert rig.catches_up(until)
        rig.control.checkpoints.discard()
        rig.db.sql("UPDATE t SET v = 2")
        assert rig.catches_up(until)
        assert rig.status("t").copies == 1
        for value, names in enumerate([[rig.topic.name], [rig.topic.name, rig.topic.positions_name]], 3):
            admin = AdminClient({"bootstrap.servers": rig.broker})
            for deletion in admin.delete_topics(names).values():
                deletion.result()
            rig.db.sql(f"UPDATE t SET v = {value}")
            assert rig.catches_up(until)


@pytest.mark.slow
@on_iceberg
def test_run_outlasts_a_kafka_that_drops_hangs_and_dies(rig, caplog, monkeypatch):
    rig.db.fill("t", 3)
    folder, values = rig.folder / "kafka", count(1)
    with Proxy(0) as proxy:
        advertised = f"advertised.listeners=SASL_PLAINTEXT://127.0.0.1:{proxy.port}\n"
        monkeypatch.setattr(local_broker, "SETTINGS", local_broker.SETTINGS + advertised)
        monkeypatch.setattr(writer, "TIMEOUT_SECONDS", 5)
        monkeypatch.setattr(transactions, "TIMEOUT_SECONDS", 5)
        start, keepers = local_broker._start, []

        def routed(*arguments):
            keepers.append(start(*arguments))
            proxy.upstream = int((folder / "address").read_text().rpartition(":")[2])
            return keepers[-1]

        def refuse():
            proxy.refuses = True
            proxy.drop()

        def kill():
            keepers[0].kill()  # and the broker dies with it

        monkeypatch.setattr(local_broker, "_start", routed)
        with local_broker.embedded_broker(folder, folder / "kafka.log") as broker:
            rig.broker = f"127.0.0.1:{proxy.port}"
            rig.usual = {"kafka": {"bootstrap_servers": rig.broker, "auth": broker.auth}}
            with rig.running() as until:
                for outage in (refuse, proxy.flows.clear, kill):
                    assert rig.catches_up(until)
                    caplog.clear()
                    outage()
                    rig.db.sql(f"UPDATE t SET v = {next(values)}")
                    until(lambda: "Capture failed, and keeps trying" in caplog.text)
                    proxy.refuses = False
                    proxy.flows.set()
                assert rig.catches_up(until)
            assert sum(header.rows for header in messages(rig.topic) if header.kind == "rows") == 3 * 3 * 2
    assert rig.status("t").copies == 1


@pytest.mark.slow
def test_run_ends_when_its_spark_dies(db, broker, tmp_path):
    db.fill("t", 3)
    product = Product(db, tmp_path)
    product.write(name=db.name, kafka={"bootstrap_servers": broker})
    with product.running("run") as run:
        wait_for(product.is_equal)
        [jvm] = [pid for pid in product.processes() if Path(f"/proc/{pid}/comm").read_text() == "java\n"]
        os.kill(int(jvm), signal.SIGKILL)
        assert run.wait(120) == 1
