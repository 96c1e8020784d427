"""Takes many things in turn, a few at a time, so that the cost of looking at them does not follow their number."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import inf
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


@dataclass
class RoundRobin(Generic[_Item]):
    """A pass gives each item once. Times are in seconds, and a clock that goes back counts as one that goes on."""

    count: int  # of the items in one turn
    turn_seconds: float  # between two turns
    pass_seconds: float  # between the starts of two passes, at least
    pass_began_at: float = -inf
    _turn_at: float = -inf
    _left: list[_Item] = field(default_factory=list)  # in this pass

    @property
    def has_ended_a_pass(self) -> bool:
        return not self._left

    def take(self, now: float, items: Callable[[], Iterable[_Item]]) -> set[_Item]:
        """Returns the items whose turn it is, if a turn is due. `items` is called when a pass begins."""
        if abs(now - self._turn_at) < self.turn_seconds:
            return set()
        if not self._left:
            if abs(now - self.pass_began_at) < self.pass_seconds:
                return set()
            self._left, self.pass_began_at = sorted(items(), key=str), now
        taken, self._left, self._turn_at = self._left[: self.count], self._left[self.count :], now
        return set(taken)
