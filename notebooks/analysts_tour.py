# Databricks notebook source
# MAGIC %md
# MAGIC # An analyst's tour
# MAGIC Landed tables are ordinary Delta tables, so this notebook does not need lakeflow-cdc. It uses the `delta-spark`
# MAGIC package, which Databricks includes. It expects `customers(id, country)`, `orders(id, customer_id, status)`,
# MAGIC and a rule that also keeps the history of the orders:
# MAGIC ```yaml
# MAGIC - {match: shop.orders, target: [shop.orders, {target: shop.orders_history, mode: history}]}
# MAGIC ```

# COMMAND ----------

defaults = {"catalog": "main", "database": "shop", "state_database": "main.cdc", "pipeline": "shop", "order_id": "1"}
for name, default in defaults.items():
    dbutils.widgets.text(name, default)
given = {name: dbutils.widgets.get(name) for name in defaults}

spark.catalog.setCurrentCatalog(given["catalog"])
spark.catalog.setCurrentDatabase(given["database"])
for name in ("status", "commits"):
    table = spark.table(f"{given['state_database']}._cdc_{name}")
    table.where(table.pipeline == given["pipeline"]).createOrReplaceTempView(f"cdc_{name}")

# COMMAND ----------

# MAGIC %md
# MAGIC ## Freshness
# MAGIC A table has every commit of its source up to `complete_through`.

# COMMAND ----------

freshness = """
SELECT target, state, complete_through, TIMESTAMPDIFF(SECOND, complete_through, current_timestamp()) AS seconds_behind
FROM cdc_status ORDER BY target
"""
display(spark.sql(freshness))

# COMMAND ----------

# MAGIC %md
# MAGIC ## Joins
# MAGIC Each table commits by itself, so one side of an ordinary join may be a few seconds ahead of the other.

# COMMAND ----------

by_country = """
SELECT c.country, o.status, COUNT(*) AS orders
FROM orders {orders} o JOIN customers {customers} c ON c.id = o.customer_id
GROUP BY ALL ORDER BY ALL
"""
display(spark.sql(by_country.format(orders="", customers="")))

# COMMAND ----------

# MAGIC %md
# MAGIC ## Consistent cuts
# MAGIC A cut names the version of each table at one transaction of the source, so a join at a cut is exact.
# MAGIC Here is the same question at the oldest cut that is kept. For the newest cut, take the last row.

# COMMAND ----------

commits = spark.table("cdc_commits")
whole_cuts = commits.groupBy("cut").agg({"complete_through": "max"}).toDF("cut", "source_time")
for name in ("orders", "customers"):
    versions = commits.where(commits.target == f"{given['database']}.{name}").select("cut", "version")
    whole_cuts = whole_cuts.join(versions.toDF("cut", name), "cut")
whole_cuts = whole_cuts.orderBy("cut")
display(whole_cuts)

# COMMAND ----------

cut = whole_cuts.first()
display(spark.sql(by_country.format(orders=f"VERSION AS OF {cut.orders}", customers=f"VERSION AS OF {cut.customers}")))

# COMMAND ----------

# MAGIC %md
# MAGIC ## Time travel
# MAGIC Each commit of the pipeline is a version of the table. `DeltaTable.history()` lists the versions, newest first.

# COMMAND ----------

from delta.tables import DeltaTable

versions = DeltaTable.forName(spark, "orders").history()
display(versions.select("version", "timestamp", "operation"))

# COMMAND ----------

# MAGIC %md
# MAGIC Any of those versions can be read. These orders are new or have changed since the oldest cut.

# COMMAND ----------

earlier = spark.read.option("versionAsOf", cut.orders).table("orders")
changed = spark.table("orders").select("id", "status").exceptAll(earlier.select("id", "status"))
display(changed.orderBy("id"))

# COMMAND ----------

# MAGIC %md
# MAGIC ## History of a row
# MAGIC Old versions expire. A `history` target (SCD type 2) keeps a row for each state that a source row has had.

# COMMAND ----------

history = spark.table("orders_history")
states = history.where(history.id == int(given["order_id"])).orderBy("_cdc_position")
display(states.select("id", "status", "_cdc_valid_from", "_cdc_valid_to"))
