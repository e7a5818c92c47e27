"""A pause of any length in closed form, for variables that follow `f = decay * f + drive(held state, spike)`."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.adapter import Role, State
from snn_rhythm.compiler.ir.arithmetic import Expr, ancestors, free_variables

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


def decay_of(expr: Expr, variable: str) -> Expr | None:
    """The factor on `variable` in `expr`, if `expr` is affine in it with a factor made of parameters alone."""
    builder = expr.builder
    if variable not in free_variables([expr]):
        return builder.lift(0)
    if expr.op == "input":
        return builder.lift(1)
    decays: list[Any] = [decay_of(arg, variable) for arg in expr.args]
    if None in decays:
        return None
    if expr.op in ("add", "sub", "neg"):
        return builder.apply(expr.op, *decays)
    if expr.op in ("mul", "div") and _is_shared(expr.args[1]):
        return builder.apply(expr.op, decays[0], expr.args[1])
    if expr.op == "mul" and _is_shared(expr.args[0]):
        return expr.args[0] * decays[1]
    return None


def _is_shared(expr: Expr) -> bool:
    return all(part.op in _ARITHMETIC or part.op == "const" or part.kind == "param" for part in ancestors([expr]))


def evaluate(expr: Expr, params: Sequence[Tensor]) -> Tensor | float:
    """The value of a `decay_of` result, differentiably."""
    if expr.op == "const":
        return expr.label
    if expr.op == "input":
        return params[expr.position]
    return _ARITHMETIC[expr.op](*(evaluate(arg, params) for arg in expr.args))
