"""A standalone master and two workers, each a process of its own, set up as docs/deploying.md says."""

import os
import re
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyspark
import pytest

from lakeflow_cdc.local.children import free_ports
from lakeflow_cdc.local.jars import spark_home, spark_jars
from lakeflow_cdc.local.java import java_home
from tests.support.pipelines import FAST_JVM, wait_for
from tests.support.product import Product

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("outside")]
JOBS = Path(__file__).parents[2] / "jobs"
_QUICK = FAST_JVM["spark.driver.extraJavaOptions"]


def environment(python):
    usual = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    homes = {"SPARK_HOME": spark_home(), "JAVA_HOME": java_home(), "PYSPARK_PYTHON": python}
    return (
        usual | homes | {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_DAEMON_JAVA_OPTS": _QUICK, "SPARK_SCALA_VERSION": "2.13"}
    )


@contextmanager
def daemon(folder, python, kind, ready, *arguments):
    folder.mkdir()
    command = [spark_home() / "bin" / "spark-class", f"org.apache.spark.deploy.{kind.lower()}.{kind}", *arguments]
    command += ["--host", "127.0.0.1", "--webui-port", "0"]
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=environment(python)) as process,
    ):
        try:
            wait_for(lambda: process.poll() is not None or ready in (folder / "log").read_text())
            assert process.poll() is None, (folder / "log").read_text()
            yield
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, without_spark):
    """Its address, and its workers' folders."""
    folder, port, python = tmp_path_factory.mktemp("cluster"), free_ports(1)[0], without_spark / "python"
    master, workers = f"spark://127.0.0.1:{port}", [folder / "first", folder / "second"]
    with ExitStack() as stack:
        stack.enter_context(daemon(folder / "master", python, "Master", "ALIVE", "--port", str(port)))
        for worker in workers:
            arguments = (master, "--cores", "1", "--memory", "2g", "--work-dir", worker / "work")
            stack.enter_context(daemon(worker, python, "Worker", "Successfully registered", *arguments))
        yield master, workers


@pytest.fixture
def submit(cluster, without_spark, tmp_path):
    def job(name, *parameters, conf=None):
        settings = FAST_JVM | {
            "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
            "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
            "spark.executor.extraJavaOptions": _QUICK,
            "spark.scheduler.minRegisteredResourcesRatio": 1,
            "spark.cores.max": 2,
            "spark.sql.shuffle.partitions": 2,
            "spark.databricks.delta.snapshotPartitions": 2,
            "spark.ui.enabled": "false",
        }
        command = [spark_home() / "bin" / "spark-submit", "--master", cluster[0]]
        command += ["--jars", ",".join(map(str, spark_jars(pyspark.__version__)))]
        command += [f"--conf={key}={value}" for key, value in (settings | (conf or {})).items()]
        command += [JOBS / f"{name}_job.py", f"--pipeline={tmp_path / 'pipeline.yaml'}", *parameters]
        return subprocess.run(command, capture_output=True, text=True, env=environment(without_spark / "python"))

    return job


@pytest.fixture
def product(db, broker, tmp_path):
    db.fill("t", 100)
    made = Product(db, tmp_path)
    made.write(name=db.name, kafka={"bootstrap_servers": broker}, snapshot={"chunk_rows": 10})
    return made


def test_the_three_jobs(product, submit, cluster):
    assert (done := submit("snapshot")).returncode == 0, done.stdout
    product.db.sql("UPDATE t SET id = -id WHERE id > 90; DELETE FROM t WHERE id < 9 AND id > 0")
    for job in ("capture", "apply"):
        assert (done := submit(job, "--once=true")).returncode == 0, done.stdout
    assert product.is_equal()
    for worker in cluster[1]:
        assert any("Finished task" in log.read_text() for log in worker.glob("work/*/*/stderr"))


def test_check_tries_from_an_executor_and_refuses_the_embedded_broker(product, submit, tmp_path):
    assert "Ready to run" in (done := submit("check")).stdout, done.stdout
    # Only the executors' Python loads this, and it cuts them off from MySQL.
    (tmp_path / "cut").mkdir()
    (tmp_path / "cut" / "sitecustomize.py").write_text(
        "import sys\n"
        "def refuse(event, arguments):\n"
        f"    if event == 'socket.connect' and arguments[1][1] == {product.db.server.port}:\n"
        "        raise ConnectionRefusedError\n"
        "sys.addaudithook(refuse)\n"
    )
    product.write(name=product.db.name)
    done = submit("check", conf={"spark.executorEnv.PYTHONPATH": tmp_path / "cut"})
    assert done.returncode
    assert re.findall(r"Error: (On an executor: MySQL|The embedded broker)", done.stdout) == [
        "The embedded broker",
        "On an executor: MySQL",
    ], done.stdout
