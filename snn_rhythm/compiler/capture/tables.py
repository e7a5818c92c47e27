"""Every place that holds variables, as a mapping: objects, classes, modules, slots and closures."""

import types
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

ABSENT: Any = object()


class Table:
    """One such mapping, with a copy of it from before the recorded call could change it.

    Args:
        owner: The class whose attributes it holds, if any. Those cannot be written through the mapping.
    """

    def __init__(self, contents: Mapping[Any, Any], owner: type | None = None) -> None:
        self.contents, self.before, self.owner = contents, dict(contents), owner
        self.is_attributes = False
        """Whether any attribute's name may refer to it. A module's globals are otherwise named one by one."""
        self.is_open = False
        """Whether the call may touch any key, through reflection or through code that is not followed."""
        self.ignored: set[Any] = set()
        self.read: set[Any] = set()
        """The keys whose earlier values the call may have seen. Some may be absent."""
        self.stored: set[Any] = set()
        self.overwritten: set[Any] = set()
        """The keys that the call set before it read them."""
        self.accumulated: set[Any] = set()
        """The counters that it only added to, and the lists that it only appended to."""
        self.counted: set[Any] = set()
        """Those of the counters to which a plan adds."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and (other.owner or other.contents) is (self.owner or self.contents)

    def changed(self, keys: Any, since: Mapping[Any, Any] | None = None) -> list[Any]:
        """Return those of `keys`, or of all keys if it is open, that hold another object than before, or `since`."""
        now, before = self.contents, self.before if since is None else since
        keys = [*{*now, *before}] if self.is_open else [*keys, *self.stored]
        return [key for key in keys if now.get(key, ABSENT) is not before.get(key, ABSENT) and key not in self.ignored]

    def write(self, key: Any, value: Any) -> None:
        """Set a key, or delete it if `value` is `ABSENT`."""
        contents: Any = self.contents
        if value is not ABSENT:
            contents.__setitem__(key, value) if self.owner is None else setattr(self.owner, key, value)
        elif key in contents:
            contents.__delitem__(key) if self.owner is None else delattr(self.owner, key)


class Accessors(MutableMapping[str, Any]):
    """Attributes of several objects, each of which may be unset."""

    def __init__(self, places: dict[str, tuple[Any, str]]) -> None:
        self.places = places

    def __getitem__(self, key: str) -> Any:
        try:
            return object.__getattribute__(*self.places[key])
        except (AttributeError, ValueError):
            raise KeyError(key) from None

    def __setitem__(self, key: str, value: Any) -> None:
        object.__setattr__(*self.places[key], value)

    def __delitem__(self, key: str) -> None:
        object.__delattr__(*self.places[key])

    def __iter__(self) -> Iterator[str]:
        return (key for key in self.places if key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def closure_of(function: types.FunctionType) -> Mapping[str, Any]:
    """Return the variables that a function takes from those that enclose it."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return Accessors({name: (cell, "cell_contents") for name, cell in cells})


def definition_of(function: types.FunctionType) -> Mapping[str, Any]:
    """Return a function's code and default arguments, which reloading a module can replace."""
    has = {"__code__": True, "__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    return Accessors({name: (function, name) for name, value in has.items() if value})


def attributes_of(value: Any) -> list[Mapping[str, Any]]:
    """Return an object's own dict and its slots, where it has them. None of its own code runs."""
    members = (item for cls in type(value).__mro__ if "__slots__" in vars(cls) for item in vars(cls).items())
    slots = {name: (value, name) for name, member in members if isinstance(member, types.MemberDescriptorType)}
    own = [object.__getattribute__(value, "__dict__")] if type(value).__dictoffset__ else []
    return [*own, Accessors(slots)] if slots else own
