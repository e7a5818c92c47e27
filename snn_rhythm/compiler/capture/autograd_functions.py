"""Makes a call of an `autograd.Function` visible as one call. Recording its forward alone would lose its gradient."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.autograd import Function

_lock = threading.RLock()


class _Intercepted(staticmethod):  # type: ignore[type-arg]
    original: Any


def original_of(attribute: Any) -> Any:
    """A class's attribute as it is outside `intercepting`."""
    return attribute.original if isinstance(attribute, _Intercepted) else attribute


@contextmanager
def intercepting(handler: Callable[..., Any]) -> Iterator[None]:
    """Send each `forward` to `handler(cls, forward, args)`. `apply` is written in C, and is often bound long before."""
    with _lock:
        classes = [cls for cls in _subclasses(Function) if not isinstance(vars(cls).get("forward"), _Intercepted)]
        originals = {cls: (vars(cls).get("forward"), cls.forward) for cls in classes}
        for cls, (own, forward) in originals.items():
            cls.forward = _replacement(handler, cls, own, forward)
        try:
            yield
        finally:
            for cls, (own, _) in originals.items():
                delattr(cls, "forward") if own is None else setattr(cls, "forward", own)


def _replacement(handler: Callable[..., Any], cls: type, own: Any, forward: Any) -> _Intercepted:
    @functools.wraps(forward)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return handler(cls, functools.partial(forward, **kwargs), args, kwargs)

    replacement = _Intercepted(intercepted)
    replacement.original = own
    return replacement


def _subclasses(base: Any) -> set[Any]:
    """Other than PyTorch's own and ours, which no model calls as part of a step."""
    found = {cls for own in base.__subclasses__() for cls in (own, *_subclasses(own))}
    return {cls for cls in found if not cls.__module__.startswith(("torch.", "snn_rhythm.compiler."))}
