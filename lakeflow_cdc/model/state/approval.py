"""What a table waits for under `schema_changes: approve`.

The reason of its stop says what is waiting, and `resume` records a digest of that reason. So an approval fits only what
`status` showed. A later change has another reason, and stops the table again.
"""

import hashlib
from collections.abc import Sequence

_REMEDY = "Its rule has `schema_changes: approve`. Run `resume` to approve that."


def asking(sentences: Sequence[str]) -> str:
    """Return the reason of a stop that only an approval lifts."""
    return " ".join([*sentences, _REMEDY])


def asks_for_approval(reason: str | None) -> bool:
    return bool(reason and reason.endswith(_REMEDY))


def what_waits(reason: str) -> str:
    """Return the reason without its request for an approval."""
    return reason.removesuffix(_REMEDY).rstrip()


def approval_of(reason: str) -> str:
    """Return what is recorded to approve the change that this reason names."""
    return hashlib.sha256(reason.encode()).hexdigest()[:32]
