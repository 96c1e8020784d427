"""Chooses topic names. Kafka refuses a topic whose name differs from that of another only by `.` and `_`."""

import hashlib
import json
from collections.abc import Iterable, Sequence

MAX_LENGTH = 249


def unified(name: str) -> str:
    """Return a form of the name that is equal for names that collide."""
    return name.replace(".", "_")


def with_digest(name: str, identity: Sequence[str]) -> str:
    """Return the name with a digest of `identity` at its end, shortened to fit Kafka's limit."""
    return f"{name[: MAX_LENGTH - 9]}-{hashlib.sha256(json.dumps(list(identity)).encode()).hexdigest()[:8]}"


class TopicNames:
    """Hands out names that do not collide.

    The existing topics are the only record by which an owner finds its name again.
    """

    def __init__(self, existing: Iterable[str], reserved: Iterable[str]) -> None:
        """`reserved` are the names that belong to other owners."""
        self._reserved = set(reserved)
        self._existing = {*existing, *self._reserved}
        self._unified = set(map(unified, self._existing))

    def choose(self, wanted: str, identity: Sequence[str]) -> str:
        """Return `wanted`, or a name with a digest if `wanted` collides. `identity` must be unique to the owner."""
        digested = with_digest(wanted, identity)
        is_free = wanted in self._existing or unified(wanted) not in self._unified
        # A topic with a digest stays in use even after the topic that it collided with is deleted.
        chosen = wanted if is_free and wanted not in self._reserved and digested not in self._existing else digested
        self._existing.add(chosen)
        self._unified.add(unified(chosen))
        return chosen
