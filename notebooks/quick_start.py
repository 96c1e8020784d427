# Databricks notebook source
# MAGIC %md
# MAGIC # Quick start
# MAGIC Lands one MySQL database in a catalog. Attach a dedicated cluster that has the lakeflow-cdc wheel, and that
# MAGIC reaches MySQL and Kafka. The secret scope holds `mysql-password`, and `kafka-password` if Kafka has a user.

# COMMAND ----------

defaults = {
    "mysql_host": "mysql.example.com:3306",
    "mysql_user": "cdc",
    "mysql_ca": "",
    "mysql_fingerprint": "",
    "database": "shop",
    "kafka_servers": "kafka.example.com:9096",
    "kafka_user": "",
    "secret_scope": "lakeflow-cdc",
    "catalog": "main",
    "state": "/Volumes/main/cdc/state",
    "state_database": "main.cdc",
}
for name, default in defaults.items():
    dbutils.widgets.text(name, default)
given = {name: dbutils.widgets.get(name) for name in defaults}

# COMMAND ----------

# MAGIC %md
# MAGIC A pipeline is a dict with the keys of the pipeline file. The server's certificate is checked against
# MAGIC `mysql_ca`, `mysql_fingerprint` or else the public authorities. A refusal shows the fingerprint.

# COMMAND ----------

from lakeflow_cdc import Pipeline


def secret(key):
    return f"${{secret:{given['secret_scope']}/{key}}}"


source = {
    "type": "mysql",
    "host": given["mysql_host"],
    "user": given["mysql_user"],
    "password": secret("mysql-password"),
    "include": [f"{given['database']}.*"],
}
if tls := {key: given[f"mysql_{key}"] for key in ("ca", "fingerprint") if given[f"mysql_{key}"]}:
    source["tls"] = tls
kafka = {"bootstrap_servers": given["kafka_servers"]}
if given["kafka_user"]:
    kafka["auth"] = {"mechanism": "SCRAM-SHA-512", "user": given["kafka_user"], "password": secret("kafka-password")}

settings = {
    "version": 1,
    "name": given["database"],
    "sources": {"main": source},
    "sink": {"format": "delta", "catalog": given["catalog"]},
    "state": given["state"],
    "state_database": given["state_database"],
    "kafka": kafka,
}
pipeline = Pipeline(settings, spark)

# COMMAND ----------

# MAGIC %md
# MAGIC `check` changes nothing, and gives each problem with its fix.

# COMMAND ----------

report = pipeline.check()
for problem in report.problems:
    print(problem)
assert report.ok, "Fix the problems above first."

# COMMAND ----------

# MAGIC %md
# MAGIC The first run copies the tables. Change a row in MySQL and run the cell again: it then applies only the changes.

# COMMAND ----------

status = pipeline.run(once=True)
rows = [(table.target, table.state, table.complete_through, table.reason) for table in status.tables]
display(spark.createDataFrame(rows, "target string, state string, complete_through timestamp, reason string"))

# COMMAND ----------

# MAGIC %md
# MAGIC `verify` compares every row with MySQL. To keep the tables fresh, deploy the jobs: see `docs/deploying.md`.

# COMMAND ----------

rows = [(table.target, table.outcome, table.rows) for table in pipeline.verify().tables]
display(spark.createDataFrame(rows, "target string, outcome string, rows long"))
