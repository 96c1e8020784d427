"""What the pipeline keeps on the server: its slot, and its own publication."""

from collections.abc import Sequence
from contextlib import closing
from queue import SimpleQueue
from threading import Thread

from lakeflow_cdc.sources.postgres.client.connection import connect
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.position import publication
from lakeflow_cdc.sources.postgres.position.slot import drop_slot, read_slot


def list_holdings(config: PostgresConfig) -> Sequence[str]:
    with closing(connect(config)) as connection:
        slot = read_slot(connection, config.slot)
        slots = [f"slot {slot.name}"] if slot and not slot.foreign_kind else []
        has_own = config.publication != config.slot and publication.is_ours(connection, config.slot)
        return [*slots, *([f"publication {config.slot}"] if has_own else [])]


def release(config: PostgresConfig, holding: str) -> None:
    kind, name = holding.split(" ", 1)
    with closing(connect(config)) as connection:
        (drop_slot if kind == "slot" else publication.drop_if_ours)(connection, name)


def retained_bytes(config: PostgresConfig) -> int:
    """Return how much WAL the server keeps for the slot. That is 0 if the slot is missing or lost.

    All hosts are asked at once, since one that a failover has left behind may never answer.
    """
    answers = SimpleQueue[int | Exception]()

    def ask(host: str) -> None:
        try:
            with closing(connect(config.model_copy(update={"host": (host,)}))) as connection:
                slot = read_slot(connection, config.slot)
            answers.put(slot.retained_bytes if slot and not slot.foreign_kind else 0)
        except Exception as error:
            answers.put(error)

    for host in config.host:
        Thread(target=ask, args=[host], daemon=True).start()
    failures = []
    for _ in config.host:
        if isinstance(answer := answers.get(), int):
            return answer
        failures.append(answer)
    raise failures[-1]
