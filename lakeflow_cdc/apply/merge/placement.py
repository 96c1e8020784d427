"""Decides which merges share a Spark job, and spreads them over its tasks."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from statistics import median_low

import mmh3

TASK_BYTES = 64 << 20  # A task gets at most this many bytes of changes, unless one merge has more.
TASK_SECONDS = 0.2  # Less work than this does not repay a task's start.
OUTLIER_SECONDS, _OUTLIER_FACTOR = 1.0, 4
_MIN_SECONDS, _BYTES_PER_SECOND = 0.01, 50e6
_SPARKS_SEED = 42


@dataclass(frozen=True)
class Load:
    """The size of one merge, from which its time is estimated."""

    bytes: int
    last_seconds: float = 0  # how long its table's last merge took

    @property
    def seconds(self) -> float:
        return max(self.last_seconds, _MIN_SECONDS + self.bytes / _BYTES_PER_SECOND)


def outliers(loads: Sequence[Load]) -> set[int]:
    """Return the indexes of the merges that the others should not wait for."""
    usual = median_low(load.seconds for load in loads) if loads else 0
    return {index for index, load in enumerate(loads) if load.seconds > max(OUTLIER_SECONDS, _OUTLIER_FACTOR * usual)}


def spread(loads: Sequence[Load], slots: int) -> list[list[int]]:
    """Return the indexes of each task's merges. From the longest down, each goes to the task that has least to do."""
    by_time = min(slots, math.ceil(sum(load.seconds for load in loads) / TASK_SECONDS))
    wanted = max(by_time, math.ceil(sum(load.bytes for load in loads) / TASK_BYTES), 1)
    tasks: list[tuple[float, int, list[int]]] = [(0, 0, []) for _ in range(min(wanted, len(loads)))]
    for index in sorted(range(len(loads)), key=lambda index: -loads[index].seconds):
        load = loads[index]
        is_full = tasks[0][2] and tasks[0][1] + load.bytes > TASK_BYTES
        seconds, size, indexes = (0, 0, []) if is_full else heapq.heappop(tasks)
        indexes.append(index)
        heapq.heappush(tasks, (seconds + load.seconds, size + load.bytes, indexes))
    return [indexes for _, _, indexes in sorted(tasks, reverse=True)]


@lru_cache(64)
def partition_keys(partitions: int) -> list[int]:
    """Return for each partition an INT that Spark's hash sends there.

    If Spark used another hash, the tasks would only be less even.
    """
    keys: dict[int, int] = {}
    numbers = count()
    while len(keys) < partitions:
        key = next(numbers)
        keys.setdefault(mmh3.hash(key.to_bytes(4, "little"), _SPARKS_SEED) % partitions, key)
    return [keys[partition] for partition in range(partitions)]
