"""Compares a new kernel with the plain loop, on its device and on random input that makes neurons spike.

The span is long enough for every neuron to pause and wake, as far as memory allows, and it does not start at step 0.
"""

import itertools
import math

import torch
from torch import Tensor

from snn_rhythm.compiler.capture.activations import BUDGET, saved_bytes
from snn_rhythm.compiler.capture.refusal import Fault
from snn_rhythm.compiler.ir import draws
from snn_rhythm.compiler.ir.circuit import Cell
from snn_rhythm.compiler.ir.values import Env, Value
from snn_rhythm.compiler.planning.comparison import at_full_precision, disagreement, reaches
from snn_rhythm.compiler.planning.segment import Segment

_FEWEST_STEPS, _MOST_STEPS, _START = 6, 256, 7


def span_of(segment: Segment) -> int:
    """Return how many steps a comparison of this segment takes."""
    longest = max((int(timing.on.rhythm.period.max()) for timing in segment.circuit.timings), default=0)
    affordable = BUDGET // max(1, sum(map(saved_bytes, segment.loop.nodes)))
    return max(_FEWEST_STEPS, len(segment.loop.nodes) // 4, min(longest + 2, affordable, _MOST_STEPS))


def verify(segment: Segment, known: Env) -> dict[Value, frozenset[Value]]:
    """Raise a `Fault` unless they agree. Return the inputs to which the plain loop sends each output's gradient.

    `known` holds the values that follow from the model's own tensors.
    """
    steps = span_of(segment)
    env = _inputs(segment, known, steps)
    leaves = {value: tensor for value, tensor in env.items() if tensor.requires_grad and torch.is_grad_enabled()}

    def run_fused(env: Env) -> list[Tensor]:
        with segment.bound_to(env):
            segment.run_fused(env, _START, steps)
        pairs = zip(segment.outputs, expected, strict=True)
        return [
            env[value].to(plain.dtype) if plain.requires_grad else env[value].detach().to(plain.dtype)
            for value, plain in pairs
        ]

    with at_full_precision(), draws.repeating(without_dropout=True):
        plain = dict(env)
        with segment.bound_to(plain):
            segment.run_plainly(plain, steps, _START)
        expected = [plain[value] for value in segment.outputs]
        reach = {
            output: frozenset(itertools.compress(leaves, reaches([plain[output]], [*leaves.values()])))
            for output in segment.outputs
        }
        # The segment gives None to the others.
        reached = [tensor for value, tensor in leaves.items() if any(value in each for each in reach.values())]
        if problem := disagreement(run_fused, env, expected, reached):
            raise Fault(f"a kernel was dropped, since {problem} from the plain loop's")
    return reach


def _inputs(segment: Segment, known: Env, steps: int) -> Env:
    """Return the model's own weights, with random sequences and states."""
    generator = torch.Generator().manual_seed(0)

    def noise(shape: tuple[int, ...], device: torch.device) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device)

    states = {value for node in segment.circuit.nodes if isinstance(node, Cell) for value in node.state}
    env: Env = {}
    for value in (*segment.inputs, *segment.owned):
        if value.dtype is None:
            continue
        if value in segment.owned and not segment.owned[value]:
            env[value] = known[value]  # It is no parameter or buffer, so the plain loop will read this very tensor.
            continue
        if value.is_sequence or value not in known:
            tensor = noise((steps,) * value.is_sequence + value.shape, value.device)
            is_weight = not value.is_sequence and value.shape[:1] != (segment.circuit.batch,)
            tensor = tensor.abs() / math.sqrt(math.prod(value.shape[1:])) if is_weight else tensor + 0.5
            tensor = tensor if value.is_float else (tensor > 0).to(value.dtype)
        else:
            tensor = known[value].detach().clone()
            tensor = tensor.float() if tensor.is_floating_point() and value not in segment.owned else tensor
            tensor = tensor + noise(value.shape, value.device).abs() if value in states else tensor
        env[value] = tensor.requires_grad_(value.requires_grad and torch.is_grad_enabled())
    return env
