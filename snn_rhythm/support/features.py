"""Features that rest on another library's private names, and that are all that is lost when one of those goes."""

import functools
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any


class Feature:
    """A part of the library that needs private names. If any is missing, its first use warns, once.

    Args:
        loss: What happens without the feature, as the end of a sentence.
    """

    def __init__(self, loss: str) -> None:
        self.loss = loss
        self.missing: list[str] = []
        self._has_warned = False

    def needs(self, name: str, otherwise: Any = None) -> Any:
        """Returns the object with this dotted name or, if it is missing, `otherwise`. It neither raises nor warns.

        A class that others extend needs a class for `otherwise`.
        """
        found = find(name, _MISSING)
        if found is _MISSING:
            self.missing.append(name)
        return otherwise if found is _MISSING else found

    def calls(self, name: str, otherwise: Callable[..., Any] | None = None) -> Any:
        """Returns the function with this dotted name or, if it is missing, one that warns and calls `otherwise`.

        With no `otherwise`, calling the stand-in raises a `RuntimeError` that names the function.
        """

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if otherwise is None:
                raise RuntimeError(f"this needs {name}, which the installed release does not have")
            self.is_available()
            return otherwise(*args, **kwargs)

        return self.needs(name, stand_in)

    def is_available(self) -> bool:
        """Returns whether every name that was declared is present. The first time that it is not, it warns."""
        if self.missing and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"snn_rhythm cannot find {', '.join(self.missing)}, so {self.loss}. "
                "Upgrade snn_rhythm, or install an earlier release of that library.",
                RuntimeWarning,
                stacklevel=2,
            )
        return not self.missing

    def patch(self, name: str, wrap: Callable[[Any], Callable[..., Any]]) -> None:
        """Replaces the function with this dotted name by `wrap(function)` or, if it is missing, warns."""
        if (function := self.needs(name)) is not None:
            owner, _, attribute = name.rpartition(".")
            setattr(pkgutil.resolve_name(owner), attribute, functools.wraps(function)(wrap(function)))
        self.is_available()


def find(name: str, otherwise: Any) -> Any:
    """Returns the object with this dotted name, importing what it takes, or `otherwise` if there is none."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return otherwise


_MISSING = object()
