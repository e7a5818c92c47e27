"""Compares a new kernel with the plain loop, values and gradients, on the device that it is to run on."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.compiler.ir.graph import Call, Env, Value
from snn_rhythm.compiler.ir.primitives import NeuronStep
from snn_rhythm.compiler.lowering.trace import recording_gradients
from snn_rhythm.compiler.planning.segment import Segment
from snn_rhythm.compiler.planning.unfused import Stepwise
from snn_rhythm.errors import NotFusableError
from snn_rhythm.gating.traceless import keeping_randomness

_STEPS = 12
_VALUES, _GRADIENTS = 1e-3, 2e-2
"""Relative tolerances. A surrogate with a sharp edge moves a gradient by more than rounding."""
_LEAST_AGREEING = 0.75
"""Of the samples. In the others, rounding may have put a potential on the other side of its threshold."""


def verify(segment: Segment, known: Env, with_gradients: bool) -> None:
    """Raise `NotFusableError` unless they agree. `known` has the values that follow from the model's own tensors."""
    device = segment.circuit.results[0].device
    with keeping_randomness(device), recording_gradients(), torch.set_grad_enabled(with_gradients):
        problem = _difference(segment, known, seed=0) and _difference(segment, known, seed=1)
    if problem:
        raise NotFusableError(f"the kernel was dropped, since {problem} from the plain loop's")


def _difference(segment: Segment, known: Env, seed: int) -> str:
    generator = torch.Generator().manual_seed(seed)

    def noise(like: Any) -> Tensor:
        return torch.randn(like.shape, generator=generator, device="cpu").to(like.device)

    steps = Value()
    calls = [_quiet(call, steps) for call in segment.loop.calls]
    short = replace(segment, loop=Stepwise(calls, segment.loop.sequences), prelude=_shortened(segment))
    env: Env = _inputs(segment, known, noise) | {steps: _STEPS}
    fused, plain = dict(env), dict(env)
    with short.bound_to(env):
        short.run_fused(fused, 0, is_noisy=False)
        short.run_plainly(plain)

    agrees = torch.ones(segment.circuit.batch, dtype=torch.bool, device=segment.outputs[0].device)
    for value in segment.outputs:
        ours, theirs = (
            side[value].detach().float().movedim(int(value.is_sequence), 0).flatten(1) for side in (fused, plain)
        )
        scale = theirs.nan_to_num(0, 0, 0).abs().amax(dim=1, keepdim=True).clamp(min=1e-2)
        agrees &= torch.isclose(ours / scale, theirs / scale, rtol=0, atol=_VALUES, equal_nan=True).all(dim=1)
    if agrees.float().mean() < _LEAST_AGREEING:
        return "its results differ"

    leaves = [tensor for tensor in env.values() if isinstance(tensor, Tensor) and tensor.requires_grad]
    seeds = {value: noise(plain[value]) * agrees.view(-1, *[1] * (len(value.shape) - 1)) for value in segment.outputs}
    for ours, theirs in zip(*(_gradients(side, seeds, leaves) for side in (fused, plain)), strict=True):
        is_finite = theirs.isfinite()  # The plain loop also differentiates steps whose results the gate discards.
        if not (ours - theirs)[is_finite].norm() <= _GRADIENTS * theirs[is_finite].norm() + 1e-3:
            return "its gradients differ"
    return ""


def _gradients(env: Env, seeds: dict[Value, Tensor], leaves: list[Tensor]) -> Any:
    outputs = [value for value in seeds if env[value].requires_grad]
    if not outputs or not leaves:
        return [*map(torch.zeros_like, leaves)]
    results = [env[value] for value in outputs]
    return torch.autograd.grad(results, leaves, [*map(seeds.get, outputs)], allow_unused=True, materialize_grads=True)  # type: ignore[arg-type]


def _quiet(call: Call, steps: Value) -> Call:
    """In a short loop from step 0, and with no dropout."""
    if isinstance(call.func, NeuronStep):
        return replace(call, args=(call.args[0], 0, 0, *call.args[3:]), steps=steps)
    return replace(call, func=(lambda x, *_, **__: x) if call.is_random else call.func, steps=steps)


def _shortened(segment: Segment) -> list[Call]:
    """The prelude, whose calls take the number of steps first if at all."""
    return [
        replace(call, args=(_STEPS, *call.args[1:])) if call.name == "_last_step" else call for call in segment.prelude
    ]


def _inputs(segment: Segment, known: Env, noise: Any) -> Env:
    """The model's own weights, with random sequences and states, which make even a short loop spike."""
    states = {value for node in segment.circuit.nodes for value in getattr(node, "state", ())}
    env: Env = {}
    for value in (*segment.inputs, *segment.owned):
        if value.dtype is None:
            continue
        if value in segment.owned and not segment.owned[value]:
            env[value] = known[value]  # It is no parameter or buffer, so the plain loop will read this very tensor.
            continue
        if value.is_sequence or value not in known:
            tensor = noise(Value(((_STEPS,) if value.is_sequence else ()) + value.shape, device=value.device))
            is_weight = not value.is_sequence and value.shape[:1] != (segment.circuit.batch,)
            tensor = tensor.abs() / math.sqrt(math.prod(value.shape[1:])) if is_weight else tensor + 0.5
            tensor = tensor if value.dtype.is_floating_point else (tensor > 0).to(value.dtype)
        else:
            tensor = known[value].detach().clone()
            tensor = tensor.float() if tensor.is_floating_point() and value not in segment.owned else tensor
            tensor = tensor + noise(tensor).abs() if value in states else tensor
        env[value] = tensor.requires_grad_(value.requires_grad and torch.is_grad_enabled())
    return env
