"""The random numbers of a recorded call, kept so that a plan can repeat that call without touching any generator."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.support import private

Draws = list[list[tuple[Any, torch.dtype | None]]]
"""For each time that a node ran, the result of each of its random operators, and the type that it was packed from."""

_repeating: ContextVar[tuple[dict[int, Iterator[Any]], bool] | None] = ContextVar("repeating", default=None)


class DispatchMode(private.TorchDispatchMode):
    """Sees PyTorch's operators. It is never used under `torch.compile`, and so need not import it, which is slow."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def is_random(operator: Any) -> bool:
    """Return whether an ATen operator draws from a generator."""
    return torch.Tag.nondeterministic_seeded in operator.tags


def packed(operator: Any, result: Any) -> tuple[Any, torch.dtype | None]:
    """Return a copy of what a random operator gave. A mask takes a byte for each entry."""
    if operator.overloadpacket.__name__.startswith("bernoulli"):
        return result.bool().clone(), result.dtype
    return private.tree_map_only(Tensor, Tensor.clone, result), None


class Generators:
    """Follows the generators from which a recorded call draws."""

    def __init__(self) -> None:
        self._first: dict[torch.Generator, Tensor] = {}
        self._last: dict[torch.Generator, Tensor] = {}
        self._are_shared = False

    @contextmanager
    def drawing(self, cards: Collection[torch.device]) -> Iterator[None]:
        """Note a draw of the call's."""
        own = [torch.default_generator, *(torch.cuda.default_generators[card.index or 0] for card in cards)]
        self._first = {generator: generator.get_state() for generator in own} | self._first
        self._are_shared |= self._have_moved()
        yield
        self._last |= {generator: generator.get_state() for generator in own}

    def rewind(self) -> bool:
        """Put them back as they were before the call, unless another thread has drawn. Return whether that was done."""
        if self._are_shared or self._have_moved():
            return False
        for generator, state in self._first.items():
            generator.set_state(state)
        return True

    def _have_moved(self) -> bool:
        return not all(torch.equal(generator.get_state(), state) for generator, state in self._last.items())


@contextmanager
def repeating(*, without_dropout: bool) -> Iterator[None]:
    """Make nodes take the numbers that they were recorded with. `without_dropout`, dropout keeps every entry."""
    token = _repeating.set(({}, without_dropout))
    try:
        yield
    finally:
        _repeating.reset(token)


def is_dropout_off() -> bool:
    """Return whether dropout is to keep every entry."""
    state = _repeating.get()
    return state is not None and state[1]


def next_of(draws: Draws) -> AbstractContextManager[Any]:
    """Return the context for one run of a random node, which gives it its recorded numbers while they are repeated."""
    state = _repeating.get()
    if state is None:
        return nullcontext()
    return _Playback(next(state[0].setdefault(id(draws), iter(draws))))


class _Playback(DispatchMode):
    def __init__(self, results: list[Any]) -> None:
        super().__init__()
        self._results = iter(results)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_random(func):
            return func(*args, **(kwargs or {}))
        result, dtype = next(self._results)
        if func.overloadpacket.__name__.endswith("_"):
            return args[0].copy_(result)
        return private.tree_map_only(Tensor, lambda each: each.to(dtype or each.dtype, copy=True), result)
