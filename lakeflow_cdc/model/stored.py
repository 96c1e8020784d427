"""Fixes the names under which a class's fields are stored, so that the fields can be renamed."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict

_Kind = TypeVar("_Kind")


def stored(names: str = "", /, **renamed: str) -> Callable[[type[_Kind]], type[_Kind]]:
    """Pin the stored field names of a dataclass or pydantic model. Pydantic uses them wherever the class is nested.

    `names` lists, with spaces, the fields that are stored under their own names. A stored name never changes: after
    renaming the field `old` to `new`, take it out of the list and add `new="old"`.
    """

    def pin(kind: type[_Kind]) -> type[_Kind]:
        pinned = {**stored_names(kind), **{name: name for name in names.split()}, **renamed}
        if lost := sorted(pinned.keys() - set(field_names(kind))):
            raise TypeError(
                f"{kind.__name__} has no field {lost[0]}. If it was renamed, keep its stored name: "
                f'@stored(..., new_name="{pinned[lost[0]]}").'
            )
        if len(set(pinned.values())) < len(pinned):
            raise TypeError(f"Two fields of {kind.__name__} have one stored name.")
        kind.__stored_names__ = pinned  # type: ignore[attr-defined]
        _set_aliases(kind, pinned)
        return kind

    return pin


def _set_aliases(kind: Any, pinned: Mapping[str, str]) -> None:
    if issubclass(kind, BaseModel):
        for name, alias in pinned.items():
            field = kind.model_fields[name]
            field.alias = field.validation_alias = field.serialization_alias = alias
        kind.model_config.update(serialize_by_alias=True, validate_by_name=True)  # its constructor validates too
        kind.model_rebuild(force=True)
    else:
        kind.__pydantic_config__ = ConfigDict(
            alias_generator=lambda name: pinned.get(name, name), serialize_by_alias=True
        )


def field_names(kind: Any) -> list[str]:
    return list(kind.model_fields) if issubclass(kind, BaseModel) else [field.name for field in fields(kind)]


def stored_names(kind: type) -> Mapping[str, str]:
    """Return each field's stored name, including the fields of base classes."""
    by_class = (vars(base).get("__stored_names__", {}) for base in reversed(kind.__mro__))
    return {field: name for names in by_class for field, name in names.items()}


def as_row(value: object) -> dict[str, Any]:
    """Return the value's fields by their stored names, for a table with a column for each field."""
    names = stored_names(type(value))
    return {names[field]: getattr(value, field) for field in field_names(type(value))}


def from_row(kind: type[_Kind], row: Mapping[str, Any]) -> _Kind:
    names = stored_names(kind)
    return kind(**{field: row[names[field]] for field in field_names(kind)})
