# SCD type 2 history with PII masking. One table lands in two targets: a mirror of the current rows, and a history
# of every version. Neither target shows an email address.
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

# Equal values get equal hashes in every table, so hashed columns can still be joined.
# Keep the key secret: anyone who has it can check a guessed value against a hash.
hash_key: ${HASH_KEY}

rules:
  - match: shop.customers
    # Capture masks these columns, so their original values never reach Kafka.
    columns:
      exclude: [password_hash]
      hash: [email]
    target:
      - crm.customers
      - target: history.customers
        mode: history # one row for each version, valid from `_cdc_valid_from` to `_cdc_valid_to`
        history_from: beginning # the copied versions stand for all earlier time, so old orders find their customer
        derive:
          is_nordic: country IN ('DK', 'FI', 'IS', 'NO', 'SE')

# To hide one more column later, add it above. The past in history.customers is then rewritten, with no new copy.
# For a GDPR request, delete the customer in MySQL, let the pipeline catch up, and then erase their history:
#   lakeflow-cdc erase history-with-masking.yaml shop.customers --where "id = 42"
