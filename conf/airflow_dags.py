"""Example DAGs for Airflow 3, which run a pipeline on a schedule instead of all the time.

The workers need `lakeflow-cdc` on their PATH, and must all see the same lake and state. If there are several, the
pipeline also needs a Kafka of its own, since the embedded broker keeps its topics on one machine.
"""

import json
from datetime import UTC, datetime, timedelta

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, task

ENVIRONMENT = {
    "PIPELINE": "/opt/lakeflow/pipeline.yaml",
    "MYSQL_PASSWORD": "{{ conn.lakeflow_mysql.password }}",  # for ${MYSQL_PASSWORD}; likewise for PGPASSWORD
}
START = datetime(2026, 1, 1, tzinfo=UTC)

with DAG("lakeflow_cdc", schedule=timedelta(minutes=15), start_date=START, catchup=False, max_active_runs=1):
    # Airflow takes the last line of stdout and stderr for the task's result, so the JSON is printed after the log.
    # The task fails with any exit code but 0, which includes 3 for a stopped table. A retry resumes the work.
    catch_up = BashOperator(
        task_id="catch_up",
        bash_command='result=$(lakeflow-cdc run "$PIPELINE" --once --json); code=$?; echo "$result"; exit $code',
        env=ENVIRONMENT,
        append_env=True,
        output_processor=json.loads,
        retries=2,
        retry_delay=timedelta(minutes=1),
    )

    @task
    def complete_through(result: dict) -> dict[str, str]:
        """Give your own tasks, which go after this one, the time through which each target has every commit."""
        times: dict[str, list[str]] = {}
        for table in result["tables"]:
            times.setdefault(table["target"], []).append(table["complete_through"])
        return {target: min(shards, key=datetime.fromisoformat) for target, shards in times.items() if all(shards)}

    complete_through(catch_up.output)

# `run --once` does no maintenance.
with DAG("lakeflow_cdc_upkeep", schedule="@daily", start_date=START, catchup=False, max_active_runs=1):
    maintain = BashOperator(
        task_id="maintain", bash_command='lakeflow-cdc maintain "$PIPELINE"', env=ENVIRONMENT, append_env=True
    )
    verify = BashOperator(
        task_id="verify", bash_command='lakeflow-cdc verify "$PIPELINE"', env=ENVIRONMENT, append_env=True
    )
    maintain >> verify

# This also notices a `catch_up` that hangs or is never started. It needs no password.
with DAG("lakeflow_cdc_lag", schedule="@hourly", start_date=START, catchup=False):
    BashOperator(
        task_id="check_lag",
        bash_command='lakeflow-cdc status "$PIPELINE" --max-lag 1h',
        env={"PIPELINE": ENVIRONMENT["PIPELINE"]},
        append_env=True,
    )
