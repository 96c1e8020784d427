"""Orders messages of different partitions that lie at one place.

Canal sends a change of a key to the new key's partition, and tells time only to the millisecond. What the row held
shows where the change belongs among those of the old key.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lakeflow_cdc.sources.feed.message import Incoming, Raw


@dataclass(frozen=True)
class _Step:
    run: int
    is_head: bool
    leaves: object  # a table and a key, or None
    enters: object
    before: Raw | None
    after: Raw | None


def moves_rows(message: Incoming) -> bool:
    return any(step.leaves for step in _steps(message, 0, True))


def first_of(runs: Sequence[Sequence[Incoming]]) -> tuple[int | None, bool]:
    """Which run's head goes first, or None if each has to wait for another. Also whether that rests on a likeness."""
    steps = [step for run, own in enumerate(runs) for at, one in enumerate(own) for step in _steps(one, run, not at)]
    waiting, is_doubtful = set(), False
    for move in (step for step in steps if step.leaves):
        makers = [step for step in steps if step.run != move.run and step.after == move.before]
        entries = [step for step in steps if step.run != move.run and step.enters == move.leaves]
        if not makers:
            waiting |= {step.run for step in entries if step.is_head}
        elif move.is_head:
            waiting.add(move.run)
        # A row that was put back just as it had left would look the same.
        is_doubtful |= any(step.is_head and step.enters for step in makers)
    ready = [run for run in range(len(runs)) if run not in waiting]
    return min(ready, key=lambda run: rank(runs[run][0]), default=None), is_doubtful


def rank(message: Incoming) -> int:
    """DDL tells of the rows after it, and the halves of one of Debezium's key changes stay together."""
    return 0 if message.kind == "ddl" else 1 if message.has_new_key else 2 if message.old_key is not None else 3


def _steps(message: Incoming, run: int, is_head: bool) -> Iterator[_Step]:
    for image in message.images:
        old, new = (
            row and (message.table, [row.get(name) for name in message.key]) for row in (image.before, image.after)
        )
        yield _Step(
            run,
            is_head,
            old if old and new and old != new else None,
            new if old != new else None,
            image.before,
            image.after,
        )
