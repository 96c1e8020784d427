"""A cache that is bounded by bytes. It may lose any entry at any time."""

from collections.abc import Hashable
from operator import itemgetter
from threading import Lock
from typing import Generic, TypeVar

from cachetools import LRUCache

Value = TypeVar("Value")


class Cache(Generic[Value]):
    """A cache that evicts the least recently used entry first. Threads may share it."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._entries: LRUCache[Hashable, tuple[Value, int]] = LRUCache(max_bytes, getsizeof=itemgetter(1))
        self._lock = Lock()

    @property
    def used_bytes(self) -> int:
        return int(self._entries.currsize)

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            entry = self._entries.get(key)
        return entry[0] if entry else None

    def put(self, key: Hashable, value: Value, size: int) -> None:
        """Store a value of `size` bytes. If it is larger than the whole cache, only drop the key's earlier value."""
        with self._lock:
            self._entries.pop(key, None)
            if size <= self.max_bytes:
                self._entries[key] = (value, size)

    def pop(self, key: Hashable) -> Value | None:
        with self._lock:
            entry = self._entries.pop(key, None)
        return entry[0] if entry else None

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
