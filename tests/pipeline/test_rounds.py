"""What Spark and Kafka really do for one round of many tables."""

from threading import Lock

from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient
from pyspark.sql import functions as F

from lakeflow_cdc.apply.merge import placement, slow_tables
from tests.support.crashes import at
from tests.support.sinks import on_iceberg

TABLES = [f"t{number}" for number in range(5)]


def test_each_task_has_a_partition_to_itself(spark):
    keys = spark.createDataFrame([(key,) for key in placement.partition_keys(7)], "task int")
    placed = keys.repartition(7, "task").select("task", F.spark_partition_id()).collect()
    assert sorted(map(tuple, placed)) == sorted(zip(placement.partition_keys(7), range(7), strict=True))


@on_iceberg
def test_many_tables_share_one_job_or_else_one_read_of_kafka(rig, monkeypatch):
    monkeypatch.setattr(slow_tables, "SLOW_SECONDS", 1000)
    monkeypatch.setattr(placement, "TASK_SECONDS", 0.001)
    for table in TABLES:
        rig.db.fill(table, 2, "id INT PRIMARY KEY, v LONGBLOB", "n, ''")
    rig.pipeline().run(once=True)

    def change(long):
        noise = f"CONCAT({', '.join(['RANDOM_BYTES(1000)'] * 1000)})"  # which goes in pieces
        rig.db.sql(
            "; ".join(f"UPDATE {table} SET v = {noise if table == long else 'RAND()'} WHERE id = 1" for table in TABLES)
        )
        rig.pipeline().capture(once=True)

    change(long="t1")
    jobs = []

    def count_jobs(**_):
        jobs.append(rig.spark.sparkContext._jsc.sc().dagScheduler().numTotalJobs())

    with at("apply.begun", count_jobs), at("apply.record", count_jobs):
        rig.pipeline().apply(once=True)
    assert len(jobs) == 2
    assert jobs[1] - jobs[0] <= 2  # Spark may run a shuffle as a job of its own
    assert rig.differences() == []

    change(long="t2")
    admin, lock = AdminClient({"bootstrap.servers": rig.broker}), Lock()

    def empty_the_topic(**_):
        with lock:
            last = TopicPartition(rig.topic.name, 0, rig.topic.offsets().stop - 2)  # the heartbeat stays
            [deletion] = admin.delete_records([last]).values()
            deletion.result(60)

    with at("lake.merge", empty_the_topic) as merges:
        rig.pipeline(sink=rig.settings()["sink"] | {"writer": "spark"}).apply(once=True)
    assert (len(merges), rig.differences()) == (len(TABLES), [])
    assert rig.spark._jsparkSession.sharedState().cacheManager().isEmpty()
