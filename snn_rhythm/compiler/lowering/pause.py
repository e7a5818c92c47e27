"""A pause of any length in closed form, for variables that follow `f = decay * f + drive(held state, spike)`."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.adapter import Role, State
from snn_rhythm.compiler.ir.arithmetic import Node, ancestors, inputs_of

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
}


def after_pause(
    step: Callable[[State], State],
    state: State,
    roles: Mapping[str, Role],
    paused: Tensor,
    factors: Mapping[str, tuple[Tensor, Tensor]],
) -> State:
    """The state after n off-steps where `paused`, and as it was elsewhere.

    The first off-step is run, because it still sees the last spike. `factors` holds, for each free-running
    variable, `geometric(decay, n - 1)` for the others.
    """
    changed = {name: torch.zeros_like(value) for name, value in state.items() if roles[name] is Role.SPIKE}
    if factors:
        first = step(state)
        drive = step(state | changed | {name: torch.zeros_like(state[name]) for name in factors})
        changed |= {name: power * first[name] + total * drive[name] for name, (power, total) in factors.items()}
    return state | {name: torch.where(paused, value, state[name]) for name, value in changed.items()}


def geometric(decay: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """`decay ** steps` and `1 + decay + ... + decay ** (steps - 1)`. Negative steps count as none."""
    decay, steps = decay.double(), steps.clamp(min=0).double()
    power, gap = decay**steps, 1 - decay
    near_one = gap.abs() < 1e-9
    total = torch.where(near_one, steps - gap * steps * (steps - 1) / 2, (1 - power) / torch.where(near_one, 1, gap))
    return power.float(), total.float()


def decay_of(node: Node, variable: str) -> Node | None:
    """The factor on `variable` in `node`, if `node` is affine in it with a factor made of parameters alone."""
    graph = node.graph
    if variable not in inputs_of([node]):
        return graph.lift(0)
    if node.op == "input":
        return graph.lift(1)
    decays: list[Any] = [decay_of(arg, variable) for arg in node.args]
    if None in decays:
        return None
    if node.op in ("add", "sub", "neg"):
        return graph.apply(node.op, *decays)
    if node.op in ("mul", "div") and _is_shared(node.args[1]):
        return graph.apply(node.op, decays[0], node.args[1])
    if node.op == "mul" and _is_shared(node.args[0]):
        return node.args[0] * decays[1]
    return None


def _is_shared(node: Node) -> bool:
    return all(part.op in _ARITHMETIC or part.op == "const" or part.kind == "param" for part in ancestors([node]))


def evaluate(node: Node, params: Sequence[Tensor]) -> Tensor | float:
    """The value of a `decay_of` result, differentiably."""
    if node.op == "const":
        return node.label
    if node.op == "input":
        return params[int(node.label.removeprefix("param"))]
    return _ARITHMETIC[node.op](*(evaluate(arg, params) for arg in node.args))
