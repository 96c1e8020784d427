"""`TransactionalProducer`: writes messages to Kafka all together or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lakeflow_cdc.topic.cluster import TIMEOUT_SECONDS, Cluster, Deliveries


class TransactionalProducer:
    """The one producer that may write under a transactional id. After an error, replace it with a new one."""

    def __init__(self, cluster: Cluster, transactional_id: str, **settings: Any) -> None:
        """Fence every earlier producer with that id, and end any transaction that such a producer left open."""
        self._cluster = cluster
        self._producer = cluster.producer(**{"transactional.id": transactional_id} | settings)
        with cluster.errors():
            self._producer.init_transactions(TIMEOUT_SECONDS)

    @contextmanager
    def transaction(self, *, abort: bool = False) -> Iterator[Deliveries]:
        """Commit the messages that the block sends. If the block raises, no reader ever sees them.

        With `abort`, the messages are written to the broker and then aborted.
        """
        with self._cluster.sending(self._producer) as deliveries:
            self._producer.begin_transaction()
            yield deliveries
            if abort:
                self._producer.flush(TIMEOUT_SECONDS)
                self._producer.abort_transaction(TIMEOUT_SECONDS)
            else:
                self._producer.commit_transaction(TIMEOUT_SECONDS)
