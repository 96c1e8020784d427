"""The Kafka client, and the format of our messages."""
