"""Classes by name: those registered in this process, and those of installed packages."""

from collections.abc import Mapping
from importlib import metadata
from typing import Generic, TypeVar

from snn_rhythm_recipes.errors import RecipeError, unknown

Base = TypeVar("Base")


class Registry(Generic[Base]):
    """The classes of one `kind`. Packages declare theirs in the entry-point `group`."""

    def __init__(self, kind: str, group: str, bundled: Mapping[str, type[Base]] | None = None) -> None:
        self.kind, self.group, self.registered = kind, group, dict(bundled or {})

    def names(self) -> list[str]:
        return sorted({*metadata.entry_points(group=self.group).names, *self.registered})

    def add(self, name: str, cls: type[Base]) -> None:
        if name in self.names() and self[name] is not cls:
            raise ValueError(f"there is already a {self.kind} named {name!r}")
        self.registered[name] = cls

    def __getitem__(self, name: str) -> type[Base]:
        if name in self.registered:
            return self.registered[name]
        if name not in self.names():
            raise RecipeError(
                f"{unknown(self.kind, name, self.names())}\nFor a {self.kind} of your own, name its file with --code."
            )
        return metadata.entry_points(group=self.group)[name].load()
