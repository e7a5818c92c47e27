"""One step of a network as a pure module, for exporters."""

from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm.frontends.compiling import uncompiled
from snn_rhythm.frontends.export.chain import ChainStep
from snn_rhythm.frontends.export.loop import LoopStep
from snn_rhythm.frontends.sequential import Sequential
from snn_rhythm.gating.registry import is_neuron
from snn_rhythm.support import private


class Step(nn.Module):
    """`y, *state = step(x[t], *state)`. It shares the network's parameters, and exports with a free batch size.

    `y` is what the network gives for the steps so far: of a sequence its newest step, and of a sum, mean or maximum
    over time the running value.

    Args:
        net: A `Sequential`, a neuron, or a module that `compile` captures whole. Its input has time on its first,
            second or last axis, or is still. It may also make one step per call, if its state is hidden or
            is an argument `state` that it returns after its output.
        steps: The length that the module's own code insists on, if it cannot be found by trying.
    """

    def __init__(self, net: nn.Module, steps: int | None = None) -> None:
        super().__init__()
        if not isinstance(net, nn.Module):
            raise TypeError(f"expected a module, got {type(net).__name__}")
        self.net, self.steps = Sequential(net) if is_neuron(net) else uncompiled(net), steps
        self.training = net.training
        self._program: ChainStep | LoopStep | None = None

    def initial_state(self, x: Tensor) -> tuple[Tensor, ...]:
        """For steps like `x`, [B, ...]: the count of steps made, 0-d int64, and then tensors of [B, ...].

        The network's code and mode are read here, and its weights at each step.
        """
        with torch.no_grad():
            self._program = (
                ChainStep(self.net, x) if type(self.net) is Sequential else LoopStep(self.net, x, self.steps)
            )
            state = self._program.initial_state(x)
        # Exporters take a tensor that is passed twice, or whose strides repeat, for a property of every call.
        copies = [value.detach().clone(memory_format=torch.contiguous_format) for value in state]
        return torch.zeros((), dtype=torch.long, device="cpu"), *copies

    def forward(self, x: Tensor, *state: Tensor) -> tuple[Any, ...]:
        """[B, ...] and a state, to the output and the next state."""
        if self._program is None and not private.is_transforming():
            self.initial_state(x)
        if self._program is None or len(state) != 1 + self._program.variables:
            raise ValueError("pass all of the state, step(x, *state), starting from step.initial_state(x)")
        with private.ignoring_subclasses():
            y, new = self._program(x, state[0], state[1:])
        return y, state[0] + 1, *new

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_program": None}  # It refers to this copy of the network.
