# Merges the `orders` tables of all shards on two servers into one target.
# The column `_cdc_source` says which shard each row comes from.
version: 1
name: orders
sources:
  eu:
    type: mysql
    # The server's certificate is verified. If no public authority signed it, `check` prints the `tls` line to add.
    host: eu.db.example.com
    user: cdc
    password: ${MYSQL_PASSWORD}
    include:
      - shop_*.orders
  us:
    type: mysql
    host: us.db.example.com
    user: cdc
    password: ${MYSQL_PASSWORD}
    include:
      - shop_*.orders
sink:
  format: iceberg
  path: ./lake

rules:
  # Tables that have the same target are merged. A shard that is created later is added automatically.
  - match: 're:shop_\d+\.orders'
    target: sales.orders
    where: status <> 'test' # a row is deleted when it stops matching, and inserted when it starts matching
    on_drop: drop # when a shard is dropped, only that shard's rows are deleted from the target
    partition_by: [_cdc_source]

  # Later rules add to earlier rules. Each shard can have its own expression for a derived column.
  - match: eu:*
    derive:
      region: "'eu'"
  - match: us:*
    derive:
      region: "'us'"
