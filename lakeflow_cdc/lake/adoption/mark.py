"""The owner that `adopt` gives a table. It is the request, which the snapshot job answers with a comparing copy."""

_PREFIX = "to be adopted by "


def adoption_mark(pipeline: str) -> str:
    return _PREFIX + pipeline


def adopter_of(owner: str | None) -> str | None:
    """Return the name of the pipeline that is to adopt a table with this owner, or None if the owner is no mark."""
    return owner.removeprefix(_PREFIX) if owner and owner.startswith(_PREFIX) else None
