"""Decides whether a fast computation agrees with a plain one, in values, in which gradients exist, and in gradients.

Rounding can put a potential on the other side of its threshold, and that difference then spreads, so no fixed tolerance
will do. Where the two differ, the fast side is run again with its inputs nudged either way by a little more than
rounding. That flips the same spikes, and so shows how large a difference rounding can explain.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm.compiler.ir.values import Env
from snn_rhythm.support import private

_VALUES, _GRADIENTS = 1e-4, 2e-3
"""The relative errors that need no explanation."""
_RESIDUE = 2e-6
"""A result may differ by so much in each entry in any case, as where a BatchNorm takes a constant from itself."""
_NUDGE, _NUDGE_AT_LOW_PRECISION = 1e-5, 3e-2
_MARGIN = 4
_PRECISIONS: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]

Gradients = Sequence[Tensor | None]


def disagreement(
    run: Callable[[Env], Sequence[Any]],
    env: Env,
    expected: Sequence[Any],
    leaves: list[Tensor],
    can_differentiate: bool = True,
) -> str:
    """Return what differs between `run(env)` and the `expected` tensors, or an empty text if nothing does.

    Args:
        leaves: The tensors with respect to which the two are differentiated.
        can_differentiate: False if `expected` has an autograd graph but not the tensors that its backward pass needs.
    """
    places = [at for at, tensor in enumerate(expected) if isinstance(tensor, Tensor)]
    theirs = [expected[at] for at in places]

    def outcome(env: Env) -> tuple[list[Tensor], Gradients]:
        results = run(dict(env))
        ours = [results[at] for at in places]
        return ours, _gradients(ours, leaves)

    ours, our_gradients = outcome(env)
    if [*map(_kind, ours)] != [*map(_kind, theirs)]:
        return "the shapes or types of its results, or whether they need a gradient, differ"
    their_gradients = _gradients(theirs, leaves) if can_differentiate else our_gradients
    exist = [each is not None for each in their_gradients] if can_differentiate else reaches(theirs, leaves)
    if any(gradient is not None and not exists for gradient, exists in zip(our_gradients, exist, strict=True)):
        return "the set of tensors that get a gradient differs"
    reruns: list[tuple[list[Tensor], Gradients]] = []
    for side, (name, tolerance) in enumerate([("results", _VALUES), ("gradients", _GRADIENTS)]):
        for at, pair in enumerate(zip((ours, our_gradients)[side], (theirs, their_gradients)[side], strict=True)):
            floor = 0 if side else _RESIDUE * math.sqrt(theirs[at].numel())
            if not (error := _distance(*pair)) <= max(tolerance * _distance(None, pair[1]), floor):
                # Rounding explains nothing in a computation that does not even repeat itself.
                again, *nudged = reruns = reruns or [outcome(each) for each in (env, *_nudged(env))]
                is_steady = _distance(again[side][at], pair[0]) <= tolerance * _distance(None, pair[1])
                spread = max(_distance(each[side][at], pair[0]) for each in nudged)
                if not (is_steady and error <= _MARGIN * spread < math.inf):
                    return f"its {name} differ"
    return ""


def reaches(outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[bool]:
    """Return, for each leaf, whether the autograd graph leads to it from any of the `outputs`."""
    pending = [torch.autograd.graph.get_gradient_edge(each).node for each in outputs if each.requires_grad]
    seen = set(pending)
    while pending:
        parents = {parent for parent, _ in pending.pop().next_functions if parent is not None} - seen
        seen |= parents
        pending += parents
    return [torch.autograd.graph.get_gradient_edge(leaf).node in seen for leaf in leaves]


@contextmanager
def at_full_precision() -> Iterator[None]:
    """Switch off autocast and TF32, which the kernels do not use."""
    before = [each.fp32_precision for each in _PRECISIONS]
    try:
        for each in _PRECISIONS:
            each.fp32_precision = "ieee"
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        for each, precision in zip(_PRECISIONS, before, strict=True):
            each.fp32_precision = precision


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad


def _distance(ours: Tensor | None, theirs: Tensor | None) -> float:
    """Return the norm of the difference where `theirs` is finite. The plain loop computes off-steps too."""
    if theirs is None:
        return 0.0 if ours is None else _distance(None, ours)
    theirs, ours = theirs.detach().to_dense().float(), None if ours is None else ours.to_dense()
    difference = (theirs if ours is None else theirs - ours.detach().float()).masked_fill(~theirs.isfinite(), 0)
    return torch.linalg.vector_norm(difference.cpu(), dtype=torch.float64).nan_to_num(torch.inf).item()


def _noise(like: Tensor, seed: int) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(like)


def _gradients(outputs: list[Tensor], leaves: list[Tensor]) -> Gradients:
    seeded = [(output, _noise(output, at)) for at, output in enumerate(outputs) if output.requires_grad]
    if not seeded or not leaves:
        return [None] * len(leaves)
    with private.without_tensor_hooks(leaves):
        return torch.autograd.grad([y for y, _ in seeded], leaves, [dy for _, dy in seeded], True, allow_unused=True)


def _nudged(env: Env) -> list[Env]:
    floats = {key: value for key, value in env.items() if isinstance(value, Tensor) and value.is_floating_point()}
    weights = {key: value for key, value in floats.items() if value.requires_grad or isinstance(value, nn.Parameter)}
    is_rough = private.autocast_state() or (any(value.is_cuda for value in floats.values()) and _allows_tf32())
    size = _NUDGE_AT_LOW_PRECISION if is_rough or _PRECISIONS[2].fp32_precision in ("tf32", "bf16") else _NUDGE
    changes = {key: size * _noise(value, at) for at, (key, value) in enumerate((weights or floats).items())}
    return [env | {key: env[key] * (1 + sign * change) for key, change in changes.items()} for sign in (1, -1)]


def _allows_tf32() -> bool:
    return any(each.fp32_precision == "tf32" for each in _PRECISIONS)
