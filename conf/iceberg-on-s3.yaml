# Iceberg tables in a catalog, with the tables' files and the state on S3. docs/sinks.md explains the keys.
version: 1
name: shop

sources:
  main:
    type: mysql
    host: 127.0.0.1
    user: cdc
    password: ${MYSQL_PASSWORD}
    include:
      - shop.*

sink:
  format: iceberg
  catalog: lake
  catalog_properties:
    type: jdbc
    uri: jdbc:sqlite:catalog.db
    warehouse: s3a://my-bucket/warehouse

state: s3a://my-bucket/state

kafka:
  bootstrap_servers: 127.0.0.1:9092

rules:
  - match: shop.orders
    partition_by: months(placed_at)
    table_properties:
      write.parquet.compression-codec: zstd
