"""The record of an edit to a route's rules that is carried out on the rows in its target, with no new copy."""

from dataclasses import dataclass

from lakeflow_cdc.model.rules.masks import Mask
from lakeflow_cdc.model.stored import stored


@stored("id earlier_mask stale")
@dataclass(frozen=True)
class Rewrite:
    """One such edit. The copy's spec has the rule after it."""

    id: str  # The commit that rewrites the rows puts it into a property of the target.
    earlier_mask: Mask
    stale: tuple[str, ...] = ()  # the derived columns, old or new, whose stored values do not hold after it
