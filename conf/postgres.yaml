# Replicates two schemas of one PostgreSQL database. It needs the `postgres` extra, and docs/postgresql.md sets up the server.
version: 1
name: shop
sources:
  main:
    type: postgres
    host: [db-1.example.com, db-2.example.com] # the primary and its standby, in any order
    port: 5432
    database: shop
    user: cdc
    password: ${PGPASSWORD}
    tls: {mode: verify-full} # add `ca: ca.pem` unless a public authority has signed the certificate
    include: # globs over schema.table
      - public.*
      - billing.*
    exclude:
      - {match: public.schema_migrations, optional: true}
    slot: lakeflow_shop_main # the default. The first job creates it, and `teardown` drops it.
    # publication: cdc       # one that you keep yourself. Without this key, the pipeline keeps its own.
sink:
  format: delta
  path: ./lake

rules:
  # public.orders lands as shop.orders.
  - match: public.*
    target: shop.{table}
