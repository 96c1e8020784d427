"""The message formats that `tail` writes. `connectors` has the parts of Debezium's that depend on the source."""
