"""The Spark that the product starts itself."""

import subprocess
import sys

import pytest

from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.runtime.services import LazySpark
from tests.support.crashes import at
from tests.support.pipelines import wait_for


@pytest.mark.parametrize("has_started", [False, True], ids=["in a folder", "after the check of a catalog"])
def test_python_workers_are_started_ahead_of_the_first_merge(spark, tmp_path, has_started):
    source = {"type": "mysql", "host": "db", "user": "cdc", "password": "x", "include": "shop.*"}
    config = load({"version": 1, "name": "p", "sources": {"main": source}, "sink": {"path": str(tmp_path)}})
    lazy = LazySpark(config, None)
    if has_started:
        lazy()
    with at("spark.warm", lambda: None) as reached:
        lazy.prepare(for_merges=True)
        wait_for(lambda: reached, seconds=60)


@pytest.mark.slow
def test_spark_starts_after_a_start_that_failed(tmp_path):
    program = """
import pathlib, sys
from unittest.mock import patch
from lakeflow_cdc import LakeflowError
from lakeflow_cdc.config.schema import SparkConfig
from lakeflow_cdc.local.spark import settings, start

chosen, log = settings(SparkConfig(), set()), pathlib.Path(sys.argv[1])
try:
    with patch("pyspark.sql.SparkSession", side_effect=RuntimeError):
        start(chosen, log)
except LakeflowError:
    print(start(chosen, log).range(3).count())
"""
    done = subprocess.run([sys.executable, "-c", program, tmp_path / "log"], capture_output=True, text=True)
    assert done.stdout == "3\n", done.stderr
