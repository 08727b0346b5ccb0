"""A set of objects that is asked by id."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class IdentitySet:
    """A bare id passes to another object once its own is freed. So each is held, or is forgotten when it goes."""

    held: Mapping[int, Any] = field(default_factory=dict)
    weakly_held: Mapping[int, Any] = field(default_factory=dict)

    def __contains__(self, identity: object) -> bool:
        return identity in self.held or identity in self.weakly_held

    def including(self, objects: Iterable[Any]) -> IdentitySet:
        return IdentitySet({**self.held, **{id(one): one for one in objects}}, self.weakly_held)
