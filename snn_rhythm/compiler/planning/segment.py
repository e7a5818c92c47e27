"""Nodes of a loop that run as one kernel, with what PyTorch computes for it before and after."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.compiler.backends.protocol import Kernel
from snn_rhythm.compiler.ir import draws
from snn_rhythm.compiler.ir.circuit import Cell, Circuit
from snn_rhythm.compiler.ir.graph import inputs_of
from snn_rhythm.compiler.ir.nodes import NeuronStep, Node, is_call
from snn_rhythm.compiler.ir.ops import Kind
from snn_rhythm.compiler.ir.schedule import Window, Windows
from snn_rhythm.compiler.ir.values import Env, Value
from snn_rhythm.compiler.lowering.fragments import LENGTH
from snn_rhythm.compiler.planning.unfused import Stepwise, steps_of
from snn_rhythm.support import private


@dataclass(frozen=True)
class Segment:
    """One kernel, as a task of a plan."""

    loop: Stepwise
    """The same nodes as a plain loop, which defines the results."""
    reductions: list[Node]
    """The reductions over time, which follow the plain loop."""
    inputs: list[Value]
    owned: dict[Value, list[tuple[Any, str]]]
    """The tensors that neurons read for themselves, with each neuron and the name by which it knows them."""
    outputs: list[Value]
    clocks: list[NeuronStep]
    """A gated layer for each way in which its layers find their first step."""
    prelude: list[Node]
    pauses: dict[Value, Cell]
    circuit: Circuit
    kernel: Kernel
    windows: Windows
    postlude: list[Node]
    is_float32: bool
    """Whether all that enters and leaves it is float32."""
    reach: Mapping[Value, frozenset[Value]] | None = None
    """For each output, the inputs to which the plain loop sends its gradient."""

    def run(self, env: Env) -> None:
        """Add the outputs to `env`."""
        starts = {clock.first_step(env.__getitem__) for clock in self.clocks} or {0}
        if len(starts) > 1:  # A kernel has one clock.
            self.run_plainly(env)
        elif torch.is_grad_enabled():
            self._run_differentiably(env, *starts)
        else:
            self._run_as_typed(env, *starts)

    def _run_as_typed(self, env: Env, start: int) -> None:
        steps = steps_of(self.loop.nodes[0], env)
        if self.is_float32:
            self.run_fused(env, start, steps)
            return
        with torch.autocast(self.circuit.results[0].device.type, enabled=False):
            self.run_fused(env, start, steps)
        env |= {value: env[value].to(value.dtype) for value in self.outputs}

    def run_fused(self, env: Env, start: int, steps: int) -> None:
        """Add the outputs of `steps` steps from `start` to `env`, in float32."""
        window, env[LENGTH] = self.windows.covering(start, steps), steps
        for value, cell in self.pauses.items():
            env[value] = _pauses(cell, window, start - window.start + steps - 1)
        for node in self.prelude:
            node.run(env)
        tensors = [*map(env.__getitem__, self.circuit.tensors)]
        if not self.is_float32:
            tensors = [
                tensor if value.dtype is torch.uint8 and not value.is_sequence else tensor.float()
                for tensor, value in zip(tensors, self.circuit.tensors, strict=True)
            ]
        results = self.kernel.run(tensors, window, start - window.start, steps, not draws.is_dropout_off())
        env.update(zip(self.circuit.results, results, strict=True))
        for node in self.postlude:
            node.run(env)

    def run_plainly(self, env: Env, steps: int | None = None, start: int | None = None) -> None:
        """Add the outputs to `env` without the kernel. `steps` and `start` replace the loop's own."""
        self.loop.run(env, steps, start)
        for node in self.reductions:
            node.run(env)

    @contextmanager
    def bound_to(self, env: Env) -> Iterator[None]:
        """Let the neurons read their own tensors from `env` too."""
        swaps: dict[Any, dict[str, Tensor]] = {}
        for value, owners in self.owned.items():
            for neuron, name in owners:
                swaps.setdefault(neuron, {})[name] = env[value]
        with ExitStack() as stack:
            for neuron, tensors in swaps.items():
                stack.enter_context(private.reparametrized(neuron, tensors))
            yield

    @functools.cached_property
    def given(self) -> list[Value]:
        """The tensors that it reads."""
        return [value for value in (*self.inputs, *self.owned) if value.dtype is not None]

    @functools.cached_property
    def _partly_reached(self) -> list[Value]:
        reach = [each for each in (self.reach or {}).values() if each]
        return [value for value in self.given if value.requires_grad and not all(value in each for each in reach)]

    @functools.cached_property
    def _adaptable(self) -> list[Value]:
        """The settings, such as a threshold, that may be edited before the backward pass, and are cheap to copy."""
        kept = {*self.circuit.tensors, *inputs_of(node for node in self.prelude if not is_call(node, Kind.POINTWISE))}
        return [value for value in kept & self.owned.keys() if not value.requires_grad and str(value.device) == "cpu"]

    def _run_differentiably(self, env: Env, start: int) -> None:
        backward = _Backward(self, {value: env[value] for value in self.inputs if value.dtype is None})
        own, prunable = dict(env), [value for value in self._partly_reached if env[value].requires_grad]
        own |= {value: env[value].clone() for value in self._adaptable}
        if prunable:
            own.update(zip(prunable, _Prune.apply(backward, prunable, *map(env.__getitem__, prunable)), strict=True))
        self._run_as_typed(own, start)
        for value in self.outputs:
            env[value] = own[value] if self.reach is None or self.reach[value] else own[value].detach()
        if outputs := [value for value in self.outputs if env[value].requires_grad]:
            backward.outputs = outputs
            results = _Outputs.apply(backward, *map(env.__getitem__, (*outputs, *self.given)))
            env.update(zip(outputs, results, strict=True))


def _pauses(cell: Cell, window: Window, last: int) -> Tensor:
    assert cell.timing is not None
    table = window.pauses.get(cell.timing)
    table = ~window.on_at(cell.timing.on, last)[None] if table is None else table
    return torch.from_numpy(table).to(cell.state[0].device, non_blocking=True)


class _Backward:
    """What the two functions around one run of a kernel share."""

    def __init__(self, segment: Segment, numbers: Env) -> None:
        self.segment, self._numbers = segment, numbers
        self.outputs: list[Value] = []
        self.used: list[Value] = []
        """The outputs that have a gradient in the current backward pass."""

    def by_the_plain_loop(self, tensors: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Return the gradients of the segment's `given` tensors."""
        segment, keeps_graph = self.segment, torch.is_grad_enabled()
        if any(node.is_random for node in segment.loop.nodes):
            raise RuntimeError('second derivatives through fused dropout are not available; use engine="reference"')
        with torch.enable_grad():
            # Views, so that the gradient of one input does not also flow in through another that was made from it.
            pairs = zip(segment.given, tensors, strict=True)
            env = self._numbers | {
                key: each.view_as(each) if segment.owned.get(key, True) else each for key, each in pairs
            }
            leaves = [env[value] for value in segment.given]
            with segment.bound_to(env):
                segment.run_plainly(env)
        seeded = [(env[value], grad) for value, grad in zip(self.outputs, grads, strict=True) if grad is not None]
        outputs, seeds = zip(*((output, grad) for output, grad in seeded if output.requires_grad), strict=True)
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        found = iter(torch.autograd.grad(outputs, wanted, seeds, create_graph=keeps_graph, allow_unused=True))
        return [next(found) if leaf.requires_grad else None for leaf in leaves]


class _Outputs(torch.autograd.Function):
    """Passes a kernel's results on. A backward pass that is itself differentiated or batched goes round the kernel."""

    @staticmethod
    def forward(ctx: Any, backward: _Backward, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.shared, count = backward, len(backward.outputs)
        ctx.save_for_backward(*tensors[count:])
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        shared = ctx.shared
        shared.used = [value for value, grad in zip(shared.outputs, grads, strict=True) if grad is not None]
        if shared.used and (torch.is_grad_enabled() or private.is_batched(next(g for g in grads if g is not None))):
            return None, *[None] * len(grads), *shared.by_the_plain_loop(ctx.saved_tensors, grads)
        return None, *grads, *[None] * len(shared.segment.given)


class _Prune(torch.autograd.Function):
    """Passes a kernel's inputs in. One that no used output depends on gets None, where a kernel gives zeros."""

    @staticmethod
    def forward(ctx: Any, backward: _Backward, values: list[Value], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.shared, ctx.values = backward, values
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        reached = frozenset().union(*map(ctx.shared.segment.reach.__getitem__, ctx.shared.used))
        return None, None, *(grad if value in reached else None for value, grad in zip(ctx.values, grads, strict=True))
