"""Records whose stored keys are spelt out, so that renaming a field cannot change a file."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

R = TypeVar("R", bound="Schema")


def stored_as(key: str, default: Any = dataclasses.MISSING, **options: Any) -> Any:
    """Declares a dataclass field that is stored under `key`. A file that lacks the key gives the default."""
    return dataclasses.field(default=default, metadata={"key": key}, **options)


class Schema:
    """The base of a dataclass whose fields are all declared with `stored_as`."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields by their stored keys."""
        return {field.metadata["key"]: getattr(self, field.name) for field in dataclasses.fields(self)}

    @classmethod
    def from_dict(cls: type[R], stored: Mapping[str, Any]) -> R:
        """Builds the record from stored keys, and ignores those that it does not know."""
        keys = {field.name: field.metadata["key"] for field in dataclasses.fields(cls)}
        return cls(**{name: stored[key] for name, key in keys.items() if key in stored})
