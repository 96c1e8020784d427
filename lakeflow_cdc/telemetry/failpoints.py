"""Named points at which a test makes a job fail, die or wait. Only code in the same process can arm one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Action = Callable[..., object]
_armed: dict[str, tuple[Action, ...]] = {}


def failpoint(name: str, **details: object) -> None:
    """Call each action that is armed at this point, with the given keyword arguments."""
    for action in _armed.get(name, ()):
        action(**details)


@contextmanager
def armed(name: str, action: Action) -> Iterator[None]:
    """Within the block, a job that reaches the point calls `action` with the point's keyword arguments."""
    _armed[name] = (*_armed.get(name, ()), action)
    try:
        yield
    finally:
        _armed[name] = tuple(kept for kept in _armed[name] if kept is not action)
