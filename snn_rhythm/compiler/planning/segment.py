"""Calls of a loop that run as one kernel, with what PyTorch computes for it before and after."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.compiler.backends.protocol import Kernel
from snn_rhythm.compiler.ir.circuit import Cell, Circuit
from snn_rhythm.compiler.ir.graph import Call, Env, Value
from snn_rhythm.compiler.ir.schedule import Window, Windows
from snn_rhythm.compiler.planning.unfused import Stepwise, steps_of
from snn_rhythm.support import private


@dataclass(frozen=True)
class Segment:
    loop: Stepwise
    """The same calls as a plain loop, which defines the results."""
    reductions: list[Call]
    """Those over time, which follow the plain loop."""
    inputs: list[Value]
    owned: dict[Value, list[tuple[Any, str]]]
    """The tensors that neurons read for themselves, with each neuron and the name by which it knows them."""
    outputs: list[Value]
    clocks: list[tuple[Value | int, int]]
    """The first step of each gated layer, as a sum."""
    prelude: list[Call]
    pauses: dict[Value, Cell]
    circuit: Circuit
    kernel: Kernel
    windows: Windows
    postlude: list[Call]
    is_float32: bool
    """Whether all that enters and leaves it is."""

    def run(self, env: Env) -> None:
        starts = {offset + (env[start] if type(start) is Value else start) for start, offset in self.clocks}  # type: ignore[operator]
        if len(starts) > 1:  # A kernel has one clock.
            self.run_plainly(env)
            return
        if self.is_float32:
            self.run_fused(env, max(starts, default=0))
        else:
            with torch.autocast(self.circuit.results[0].device.type, enabled=False):
                self.run_fused(env, max(starts, default=0))
            env |= {value: env[value].to(value.dtype) for value in self.outputs}
        if torch.is_grad_enabled():
            self._allow_second_derivatives(env)

    def run_fused(self, env: Env, start: int, is_noisy: bool = True) -> None:
        steps = steps_of(self.loop.calls[0], env)
        window = self.windows.covering(start, steps)
        for value, cell in self.pauses.items():
            env[value] = _pauses(cell, window, start - window.start + steps - 1)
        for call in self.prelude:
            call.run(env)
        tensors = [*map(env.__getitem__, self.circuit.tensors)]
        if not self.is_float32:
            tensors = [
                tensor if value.dtype is torch.uint8 and not value.is_sequence else tensor.float()
                for tensor, value in zip(tensors, self.circuit.tensors, strict=True)
            ]
        results = self.kernel.run(tensors, window, start - window.start, steps, is_noisy)
        env.update(zip(self.circuit.results, results, strict=True))
        for call in self.postlude:
            call.run(env)

    def run_plainly(self, env: Env) -> None:
        self.loop.run(env)
        for call in self.reductions:
            call.run(env)

    @contextmanager
    def bound_to(self, env: Env) -> Iterator[None]:
        """The neurons read their own tensors from `env` too."""
        swaps: dict[Any, dict[str, Tensor]] = {}
        for value, owners in self.owned.items():
            for neuron, name in owners:
                swaps.setdefault(neuron, {})[name] = env[value]
        with ExitStack() as stack:
            for neuron, tensors in swaps.items():
                stack.enter_context(private.reparametrized(neuron, tensors))
            yield

    def _allow_second_derivatives(self, env: Env) -> None:
        outputs = [value for value in self.outputs if env[value].requires_grad]
        if outputs:
            given = [value for value in (*self.inputs, *self.owned) if value.dtype is not None]
            numbers = {value: env[value] for value in self.inputs if value.dtype is None}
            replay = _Replay(self, given, numbers, outputs)
            results = _Twice.apply(replay, *map(env.__getitem__, (*outputs, *given)))
            env.update(zip(outputs, results, strict=True))


def _pauses(cell: Cell, window: Window, last: int) -> Tensor:
    assert cell.timing is not None
    table = window.pauses.get(cell.timing)
    table = ~window.on_at(cell.timing.on, last)[None] if table is None else table
    return torch.from_numpy(table).to(cell.state[0].device, non_blocking=True)


@dataclass(frozen=True)
class _Replay:
    segment: Segment
    given: list[Value]
    numbers: Env
    outputs: list[Value]

    def gradients(self, tensors: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Of the `given` tensors, by the plain loop, and with a graph of their own."""
        if any(call.is_random for call in self.segment.loop.calls):
            raise RuntimeError('second derivatives through fused dropout are not available; use engine="reference"')
        # Views, so that the gradient of one input does not also flow in through another that was made from it.
        env = self.numbers | {
            value: tensor.view_as(tensor) if self.segment.owned.get(value, True) else tensor
            for value, tensor in zip(self.given, tensors, strict=True)
        }
        leaves = [env[value] for value in self.given]
        with self.segment.bound_to(env):
            self.segment.run_plainly(env)
        pairs = [(env[value], grad) for value, grad in zip(self.outputs, grads, strict=True) if grad is not None]
        pairs = [(output, grad) for output, grad in pairs if output.requires_grad]
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        outputs, seeds = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, wanted, seeds, create_graph=True, allow_unused=True)
        queue = iter(found)
        return [next(queue) if leaf.requires_grad else None for leaf in leaves]


class _Twice(torch.autograd.Function):
    """Passes a kernel's results on. A backward pass that must itself be differentiable goes round the kernel."""

    @staticmethod
    def forward(ctx: Any, replay: _Replay, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.replay, count = replay, len(replay.outputs)
        ctx.save_for_backward(*tensors[count:])
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled() or all(grad is None for grad in grads):
            return None, *grads, *[None] * len(ctx.replay.given)
        return None, *[None] * len(grads), *ctx.replay.gradients(ctx.saved_tensors, grads)
