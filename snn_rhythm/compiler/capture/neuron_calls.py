"""A neuron's step as one call of a graph."""

from typing import Any

import torch
from torch import nn

from snn_rhythm.compiler.capture.inference import stand_in
from snn_rhythm.compiler.ir.graph import Value
from snn_rhythm.compiler.ir.primitives import NeuronStep, advance
from snn_rhythm.gating.registry import adapter_for
from snn_rhythm.gating.traceless import leaving_no_trace


class NeuronSteps:
    """Finds the results of neurons' steps by making each once, on zeros."""

    def __init__(self) -> None:
        self._steps: dict[nn.Module, NeuronStep] = {}
        self._results: dict[Any, list[Value]] = {}

    def infer(
        self, neuron: nn.Module, variables: tuple[str, ...], operands: list[Value]
    ) -> tuple[NeuronStep, tuple[Value, ...]]:
        """`operands` are the input and then the `variables`."""
        key = neuron, torch.is_grad_enabled(), *((*value.form, value.requires_grad) for value in operands)
        if key not in self._results:
            adapter = adapter_for(neuron)
            x, *values = map(stand_in, operands)
            old = dict(zip(variables, values, strict=True))
            with leaving_no_trace(neuron, x.device, keep_rhythms=True):
                output, new = advance(neuron, adapter, x, old, 0)
            output_variable = next((name for name in variables if new[name] is output), None)
            step = self._steps.setdefault(neuron, NeuronStep(neuron, adapter, variables, output_variable))
            self._results[key] = [Value.like(output if name is None else new[name]) for name in step.results]
        return self._steps[neuron], tuple(map(Value.like, self._results[key]))
