"""Two wrappers that change how `Sequential` runs a layer."""

from torch import Tensor, nn

from snn_rhythm.registry import adapter_for


class StateOf(nn.Module):
    """In a `Sequential`, passes on one of a neuron's state variables, such as `"mem"`, in place of its spikes."""

    def __init__(self, neuron: nn.Module, variable: str) -> None:
        super().__init__()
        adapter_for(neuron)
        self.neuron, self.variable = neuron, variable

    def extra_repr(self) -> str:
        return repr(self.variable)


class FoldTime(nn.Module):
    """Calls a stateless layer once for the whole sequence, with time folded into the batch: [T, B, ...] in and out.

    A `BatchNorm` then takes its statistics over all steps, where by itself it would take them per step.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x.flatten(0, 1)).unflatten(0, x.shape[:2])
