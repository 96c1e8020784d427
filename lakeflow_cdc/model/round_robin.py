"""Visits many items a few at a time, so that the cost of a check does not grow with their number."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import inf
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


@dataclass
class RoundRobin(Generic[_Item]):
    """Hands out each item once in a pass. Times are in seconds, and a clock that goes back counts as advancing."""

    count: int  # of the items that one `take` returns
    take_seconds: float  # between two takes that return items
    pass_seconds: float  # between the starts of two passes, at least
    pass_began_at: float = -inf
    _taken_at: float = -inf
    _left: list[_Item] = field(default_factory=list)  # in this pass

    @property
    def has_ended_a_pass(self) -> bool:
        return not self._left

    def take(self, now: float, items: Callable[[], Iterable[_Item]]) -> set[_Item]:
        """Return the next items, or none if it is too early. `items` is called when a pass begins."""
        if abs(now - self._taken_at) < self.take_seconds:
            return set()
        if not self._left:
            if abs(now - self.pass_began_at) < self.pass_seconds:
                return set()
            self._left, self.pass_began_at = sorted(items(), key=str), now
        due, self._left, self._taken_at = self._left[: self.count], self._left[self.count :], now
        return set(due)
