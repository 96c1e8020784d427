# Replicates every table of one database, including tables that are created later, and keeps one report up to date.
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
    exclude:
      - {match: shop.tmp_*, optional: true} # optional: it is no error if no table matches
sink:
  format: delta
  path: ./lake

rules:
  # shop.orders lands as raw.shop_orders.
  - match: shop.*
    target: raw.{database}_{table}
    columns:
      exclude: ["password*"] # applies to every table that has such a column

  # With Delta's change data feed on, a downstream streaming job can read this table's changes.
  - match: shop.orders
    table_properties:
      delta.enableChangeDataFeed: true

views:
  # The view reads both tables at the same source transaction. It is refreshed only when its inputs have changed.
  - target: reports.daily_revenue
    every: 5m
    sql: |
      SELECT CAST(o.created_at AS DATE) AS day, c.country, COUNT(*) AS orders, SUM(o.total) AS revenue
      FROM raw.shop_orders o JOIN raw.shop_customers c ON c.id = o.customer_id
      GROUP BY ALL
