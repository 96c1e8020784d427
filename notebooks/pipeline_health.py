# Databricks notebook source
# MAGIC %md
# MAGIC # Pipeline health
# MAGIC Watches a pipeline for a while, and plots its copies and its lag. It changes nothing, and needs the wheel.

# COMMAND ----------

import time

import matplotlib.pyplot as plt
import pandas as pd

from lakeflow_cdc import Pipeline

defaults = {"pipeline": "/Volumes/main/cdc/state/pipeline.yaml", "polls": "12", "seconds_apart": "10"}
for name, default in defaults.items():
    dbutils.widgets.text(name, default)
pipeline = Pipeline(dbutils.widgets.get("pipeline"), spark)

# COMMAND ----------

polls = []
for number in range(int(dbutils.widgets.get("polls"))):
    time.sleep(float(dbutils.widgets.get("seconds_apart")) if number else 0)
    tables, now = pipeline.status().tables, pd.Timestamp.now("UTC")
    polls += [vars(table) | {"at": now, "name": str(table)} for table in tables]
assert polls, "No table has been copied yet."
samples = pd.DataFrame(polls).astype({"lag_seconds": float})
last = samples[samples["at"] == samples["at"].max()].set_index("name")

# COMMAND ----------

# MAGIC %md
# MAGIC ## Tables
# MAGIC For a table that is `stopped`, `reason` gives the cause and the remedy.

# COMMAND ----------

display(last[["state", "chunks_done", "chunks", "copies", "lag_seconds", "reason", "warning"]].reset_index())

# COMMAND ----------

# MAGIC %md
# MAGIC ## Progress and lag
# MAGIC Each plot has the 20 tables that are furthest behind. A lag that grows by one second every second means that
# MAGIC capture or apply is not running.

# COMMAND ----------

figure, (progress, lag) = plt.subplots(1, 2, figsize=(12, 5), layout="constrained")
copied = (100 * last["chunks_done"] / last["chunks"].clip(lower=1)).nsmallest(20)
progress.barh(copied.index, copied)
progress.set(title="Chunks copied", xlabel="%", xlim=(0, 100))
for name in last["lag_seconds"].nlargest(20).dropna().index:
    lag.plot("at", "lag_seconds", data=samples[samples["name"] == name], marker=".", label=name)
lag.set(title="Lag", ylabel="seconds", ylim=(0, None))
lag.tick_params("x", rotation=30)
lag.legend()
display(figure)
