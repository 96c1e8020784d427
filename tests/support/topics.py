from contextlib import closing

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from lakeflow_cdc.topic.messages import decode_header


def messages(topic):
    """The headers of all that is committed."""
    settings = {"bootstrap.servers": topic.servers, "group.id": "test", "enable.partition.eof": True}
    with closing(Consumer(settings | {"enable.auto.commit": False})) as consumer:
        consumer.assign([TopicPartition(topic.name, 0, OFFSET_BEGINNING)])
        found = []
        while not (message := consumer.poll(60)).error():
            found.append(decode_header(message.key(), ""))
        return found
