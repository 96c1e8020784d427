# One table, landed twice: as it is now, and with every version that it has had. Neither shows an address.
version: 1
name: customers
sources:
  main:
    type: mysql
    host: 127.0.0.1
    user: cdc
    password: ${MYSQL_PASSWORD}
    include:
      - shop.customers
sink:
  format: delta
  path: ./lake

# Equal values get equal hashes in every table, so they still join. Whoever has the key can test a guess.
hash_key: ${HASH_KEY}

rules:
  - match: shop.customers
    # Capture does this, so neither column's values reach Kafka.
    columns:
      exclude: [password_hash]
      hash: [email]
    target:
      - crm.customers
      - target: history.customers
        mode: history # a row for each version, from `_cdc_valid_from` to `_cdc_valid_to`
        derive:
          is_nordic: country IN ('DK', 'FI', 'IS', 'NO', 'SE')

# Once a customer is deleted in MySQL, this removes their past:
#   lakeflow-cdc erase history-with-masking.yaml shop.customers --where "id = 42"
