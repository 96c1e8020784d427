"""What the jobs do about lost changes, and about targets that are not as they left them."""

import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource
from deltalake import write_deltalake

from lakeflow_cdc import LakeflowError
from lakeflow_cdc.model.errors import FencedError
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.topic.client import Topic
from lakeflow_cdc.topic.writer import TopicWriter
from tests.support.pipelines import wait_for
from tests.support.scenarios import SharedPipeline, apply, capture, run, snapshot
from tests.support.sinks import on_iceberg
from tests.support.topics import messages

shared = SharedPipeline([capture, snapshot, apply, run], sinks=["delta"])


@shared.scenario
def test_copy_of_an_idle_table_goes_live_with_no_new_message(rig):
    rig.db.fill("t", 3)
    assert [table.state for table in (yield snapshot).tables] == ["copying"]
    assert [table.state for table in (yield apply).tables] == ["live"]


@shared.scenario
def test_target_that_was_removed_is_not_called_live_and_is_copied_again(rig):
    rig.db.fill("t", 3)
    shutil.rmtree((yield apply).tables[0].location)
    removed = rig.status("t")
    assert removed.state == "stopped"
    assert removed.readable is False
    assert "It cannot be read" in removed.reason
    yield run
    assert rig.differences() == []
    assert rig.status("t").copies == 2


@shared.scenario
def test_someone_elses_data_is_left_alone(rig):
    rig.db.fill("t", 3)
    theirs = rig.folder / "lake" / rig.db.name / "t"
    write_deltalake(theirs, pa.table({"id": [1]}))
    files = sorted(theirs.rglob("*"))
    yield apply
    rig.db.sql("UPDATE t SET v = 1")
    (stopped,) = (yield run).stopped
    assert "not this pipeline's" in stopped.reason
    assert sorted(theirs.rglob("*")) == files


@shared.scenario
def test_target_replaced_by_another_table_is_not_merged_into(rig):
    rig.db.fill("t", 3)
    location = (yield apply).tables[0].location
    theirs = rig.landed_without_spark("t")
    shutil.rmtree(location)
    write_deltalake(location, theirs)
    files = sorted(Path(location).rglob("*"))
    rig.db.sql("UPDATE t SET v = 1")
    assert "no longer the one" in (yield run).stopped[0].reason
    assert sorted(Path(location).rglob("*")) == files


@on_iceberg
def test_each_source_that_has_lost_changes_is_healed_by_a_new_copy(rig):
    db, admin = rig.db, AdminClient({"bootstrap.servers": rig.broker})
    sources = {name: db.server.source(f"{db.name}.{name}") for name in ("expired", "deleted", "purged", "whole")}
    for name in sources:
        db.fill(name, 3)
    rig.usual = {"sources": sources}
    topics = {name: Topic.of(load(rig.settings()), name, rig.broker) for name in sources}
    pipeline = rig.pipeline()
    pipeline.run(once=True)
    db.sql("; ".join([*(f"UPDATE {name} SET v = 1" for name in sources), "FLUSH BINARY LOGS"]))
    rig.pipeline(sources={name: source for name, source in sources.items() if name != "purged"}).capture(once=True)
    newest = db.sql("SHOW BINARY LOGS")[-1][0]
    wait_for(lambda: len(db.sql(f"PURGE BINARY LOGS TO '{newest}'; SHOW BINARY LOGS")) == 1)
    everything = TopicPartition(topics["expired"].name, 0, topics["expired"].offsets().stop)
    for deletions in (admin.delete_records([everything]), admin.delete_topics([topics["deleted"].name])):
        next(iter(deletions.values())).result()

    copies = {table.source: table.copies for table in pipeline.run(once=True).tables}
    assert copies == {"expired": 2, "deleted": 2, "purged": 2, "whole": 1}
    assert rig.differences() == []
    for route, route_state in rig.control.route_states().items():
        assert route.table.source == "whole" or "Kafka lacks changes" in route_state.copy.recopy_history.reason
    query = f"SELECT SUM(a.v + b.v) AS total FROM {db.name}.whole a JOIN {db.name}.purged b USING (id)"
    assert pipeline.sql(query).to_pylist() == [{"total": 6}]
    with pytest.raises(LakeflowError, match=r"UNRESOLVED_COLUMN.*nothing"):
        pipeline.sql(f"SELECT nothing FROM {db.name}.whole")


def test_fencing_that_the_client_loses_during_a_callback_is_still_fencing(rig):
    topic = rig.topic
    topic.create()
    paused = topic.producer(**{"transactional.id": topic.name})
    paused.init_transactions(60)
    TopicWriter(topic)

    def send():
        with topic.sending(paused) as deliveries:
            paused.begin_transaction()
            deliveries.send(topic.name, b"", b"")
            deliveries.flush(60)

    with pytest.raises(FencedError):
        send()
    with pytest.raises(FencedError), topic.sending(paused):
        raise SystemError("returned NULL without setting an exception")


def test_topic_settings_and_fencing(rig):
    rig.db.fill("t", 1)
    admin, name = AdminClient({"bootstrap.servers": rig.broker}), f"mine.{rig.db.name}.main.changes"

    def retention():
        resource = ConfigResource("topic", name)
        return admin.describe_configs([resource])[resource].result()["retention.ms"].value

    for hours in (1, 2):
        settings = {"bootstrap_servers": rig.broker, "topic_prefix": "mine", "retention": f"{hours}h"}
        rig.pipeline(kafka=settings).capture(once=True)
        assert wait_for(lambda wanted=str(hours * 3_600_000): retention() == wanted)

    rig.topic.create()
    paused = TopicWriter(rig.topic)
    rig.pipeline().capture(once=True)
    sent = messages(rig.topic)
    with pytest.raises(LakeflowError, match="Another capture"):
        paused.commit([(sent[-1], b"")], rig.topic.positions().checkpoint, {})
    assert messages(rig.topic) == sent
