"""The Kafka errors that no retry can fix, each with its remedy.

All others are retryable, at least with a new client.
"""

from confluent_kafka import KafkaError

from lakeflow_cdc.model.errors import ConfigError, JobError

_CODES_BY_REMEDY = {
    "Allow this client to create, write and read the topics under `kafka.topic_prefix`, to use transactional ids and "
    "groups under it, and to read a feed's topics. For `teardown`, it must also delete its topics.": (
        KafkaError.GROUP_AUTHORIZATION_FAILED,
        KafkaError.TOPIC_AUTHORIZATION_FAILED,
        KafkaError.CLUSTER_AUTHORIZATION_FAILED,
        KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
    ),
    "Check `kafka.auth`, or the `auth` of a feed.": (
        KafkaError.SASL_AUTHENTICATION_FAILED,
        KafkaError.UNSUPPORTED_SASL_MECHANISM,
        KafkaError.ILLEGAL_SASL_STATE,
    ),
    "Names must differ by more than `.` and `_`, so rename the pipeline or the source, or change the prefix.": (
        KafkaError.TOPIC_EXCEPTION,
    ),
    "Make the topic yourself as the cluster demands, or change `kafka.retention` or the cluster's defaults.": (
        KafkaError.POLICY_VIOLATION,
        KafkaError.INVALID_REPLICATION_FACTOR,
        KafkaError.INVALID_REPLICA_ASSIGNMENT,
        KafkaError.INVALID_PARTITIONS,
        KafkaError.INVALID_CONFIG,
    ),
    "Set the brokers' delete.topic.enable to true, or have the topic deleted.": (KafkaError.TOPIC_DELETION_DISABLED,),
    "Raise the topic's max.message.bytes.": (KafkaError.MSG_SIZE_TOO_LARGE,),
    "Raise the topic's segment.bytes above its max.message.bytes.": (KafkaError.RECORD_LIST_TOO_LARGE,),
    "A compacted topic takes no message without a key, and a broker that checks schemas takes none of ours. "
    "Check the topic's cleanup.policy and its other settings.": (KafkaError.INVALID_RECORD,),
    "Correct this machine's clock, or widen the topic's message.timestamp limits.": (KafkaError.INVALID_TIMESTAMP,),
    "Raise the brokers' transaction.max.timeout.ms to 60000 or more.": (KafkaError.INVALID_TRANSACTION_TIMEOUT,),
    "Let the brokers' group.min.session.timeout.ms and group.max.session.timeout.ms allow 6000.": (
        KafkaError.INVALID_SESSION_TIMEOUT,
    ),
    "Another program uses the group of that name. Give the consumer another name.": (
        KafkaError.INCONSISTENT_GROUP_PROTOCOL,
    ),
    "Use a cluster that has Kafka's transactions, and a topic in its current message format.": (
        KafkaError.UNSUPPORTED_VERSION,
        KafkaError.UNSUPPORTED_FOR_MESSAGE_FORMAT,
        KafkaError.UNSUPPORTED_COMPRESSION_TYPE,
        KafkaError.INVALID_REQUIRED_ACKS,
    ),
}
_REMEDIES = {code: remedy for remedy, codes in _CODES_BY_REMEDY.items() for code in codes}


class RefusedError(ConfigError, JobError):
    """A permanent error from Kafka. All tables pass through Kafka, so it ends the job instead of stopping a table."""


def is_permanent(error: KafkaError) -> bool:
    return _code(error) in _REMEDIES


def refusal(error: KafkaError, topic: str) -> RefusedError:
    """Return our error, with its remedy, for a permanent error."""
    return RefusedError(f"Kafka refused a request for {topic}: {error.str().rstrip('.')}. {_REMEDIES[_code(error)]}")


def _code(error: KafkaError) -> int:
    """Return the error's code.

    A wrong login gets its own, since the client gives a login that a restart cuts off the same.
    """
    is_wrong_login = error.code() == KafkaError._AUTHENTICATION and "Authentication failed" in error.str()
    return KafkaError.SASL_AUTHENTICATION_FAILED if is_wrong_login else error.code()
