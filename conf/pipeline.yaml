# Delta tables in a folder, with the default values written out. docs/pipeline-file.md explains each key.
version: 1
name: shop

sources:
  main:
    type: mysql
    host: 127.0.0.1
    port: 3306
    user: cdc
    password: ${MYSQL_PASSWORD}
    include:
      - shop.*
    exclude:
      - {match: shop.tmp_*, optional: true} # optional: it is no error if no table matches
    # server_id: 5400-5500
    start: snapshot

sink:
  format: delta
  path: ./lake

# state: ./lake/_cdc

kafka:
  # Without bootstrap_servers, the pipeline starts its own one-node Kafka broker on loopback.
  # bootstrap_servers: kafka-1:9092,kafka-2:9092
  topic_prefix: lakeflow-cdc
  retention: 7d

spark:
  master: local[*]
  conf:
    spark.driver.memory: 4g

snapshot:
  chunk_rows: 200000
  # parallelism: 4
  # max_rows_per_second: 50000
  backfill: true

apply:
  interval: 1s
  freshness: auto
  max_batch_bytes: 256MB

maintain:
  retain: 7d
  every: 30m

# rules:
#   - match: shop.orders
#     table_properties: {delta.enableChangeDataFeed: true}
#     cluster_by: [customer_id]
#     on_recopy: stop
#     on_drop: keep
