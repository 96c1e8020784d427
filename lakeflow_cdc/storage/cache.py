"""A cache that is bounded by bytes. It may lose any entry at any time."""

from collections.abc import Hashable
from operator import itemgetter
from threading import Lock
from typing import Generic, TypeVar

from cachetools import LRUCache

Value = TypeVar("Value")


class Cache(Generic[Value]):
    """The least recently used entry leaves first. Threads may share a cache."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self._entries: LRUCache[Hashable, tuple[Value, int]] = LRUCache(most_bytes, getsizeof=itemgetter(1))
        self._lock = Lock()

    @property
    def used_bytes(self) -> int:
        return int(self._entries.currsize)

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            entry = self._entries.get(key)
        return entry[0] if entry else None

    def put(self, key: Hashable, value: Value, size: int) -> None:
        """A value that is larger than the whole cache is not kept, and neither is the key's earlier value."""
        with self._lock:
            self._entries.pop(key, None)
            if size <= self.most_bytes:
                self._entries[key] = (value, size)

    def pop(self, key: Hashable) -> Value | None:
        with self._lock:
            entry = self._entries.pop(key, None)
        return entry[0] if entry else None

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
