"""The fused engine: gathers runs of Linear, neuron and Dropout layers into chains, and leaves the rest to PyTorch."""

import torch
from torch import Tensor, nn

from snn_rhythm.adapter import State
from snn_rhythm.engines import reference
from snn_rhythm.engines.chain import Link, backend_for, run_chain
from snn_rhythm.engines.fused_layer import FusedLayer, linear_link
from snn_rhythm.engines.stage import Stage, has_hooks, is_autocast
from snn_rhythm.errors import NotFusableError
from snn_rhythm.layers import FoldTime
from snn_rhythm.registry import named_neurons

# Layers that treat samples independently and remember nothing, so that time can be folded into the batch.
_MEMORYLESS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.LayerNorm, nn.GroupNorm, nn.Flatten, nn.Unflatten),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d),
    *(nn.Identity, nn.Dropout, nn.Dropout2d, nn.ReLU, nn.GELU, nn.Tanh, nn.Sigmoid),
)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)

# A chain compiles as one function, in a time that grows with its length.
_MOST_LAYERS_IN_A_CHAIN = 6
# Beside a side this narrow, a product costs less than unpacking its other side would.
_NARROW = 128


class FusedRun:
    """One call of a `Sequential`. Work waits until a chain is complete.

    Args:
        x: The input, [T, B, ...].
        carried: The state of each neuron layer by name; a missing one is fresh.
        start: The number of the first step.
        strict: Whether a neuron that cannot be fused raises, or runs by reference.
        keep_state: Whether `states` is to be filled for fused layers too.
        unverified_devices: Whether to use kernels that have not been verified on their device.
    """

    def __init__(
        self, x: Tensor, carried: dict[str, State], start: int, strict: bool, keep_state: bool, unverified_devices: bool
    ) -> None:
        self.carried, self.start, self.strict, self.keep_state = carried, start, strict, keep_state
        self.unverified_devices = unverified_devices
        self.states: dict[str, State] = {}
        self.plan: dict[str, tuple[str, str]] = {}
        """For each stage so far, the engine that runs it and the reason."""
        self._x = x
        self._layers: list[FusedLayer] = []
        self._links: list[Link] = []
        self._linear: Stage | None = None
        """A linear layer that waits to learn which of its receivers are on."""

    def through(self, stages: list[Stage]) -> Tensor:
        """The output of the last of `stages`, [T, B, ...]."""
        for stage in stages:
            self._add(stage)
        return self._output()

    def _add(self, stage: Stage) -> None:
        layer = stage.layer
        if stage.adapter is not None or any(named_neurons(layer)):
            self._add_neurons(stage)
        elif type(layer).forward is nn.Linear.forward and not has_hooks(layer):
            self._add_linear(stage)
        elif type(layer) is nn.Dropout and self._links and self._linear is None and not has_hooks(layer):
            kept = (1 - self._links[-1].dropout) * (1 - layer.p * layer.training)
            self._links[-1] = self._links[-1]._replace(dropout=1 - kept)
            self.plan[stage.name] = "fused", "drops only the spikes of neurons that are on"
        elif _is_memoryless(layer) or isinstance(layer, FoldTime):
            self._run_at_once(stage, self._output())
        else:
            self._run_by_reference(stage, "not a neuron: PyTorch runs it step by step")

    def _output(self) -> Tensor:
        """Finish the waiting work, and return the last layer's output, [T, B, ...]."""
        if self._linear is not None and self._links:
            backend, emits, width = self._layers[-1].backend, self._links[-1].emits, self._shape()[-1]
            if width <= _NARROW or not backend.prefers_blas(emits.duty, self._x.shape[1]):
                self._links.append(linear_link(self._take_linear(), self._x))
        if self._links:
            self._run_chain()
        if self._linear is not None:
            stage, self._linear = self._linear, None
            self._run_at_once(stage, self._x)
        return self._x

    def _add_linear(self, stage: Stage) -> None:
        if self._linear is not None:
            self._output()
        shape, weight = self._shape(), stage.layer.weight
        if shape[-1] != weight.shape[1]:
            raise ValueError(f"layer {stage.name} takes {weight.shape[1]} features, got a sequence of shape {shape}")
        if len(shape) == 3 and weight.dtype == torch.float32 and weight.device == self._x.device:
            self._linear = stage
        else:
            self._run_at_once(stage, self._output())

    def _add_neurons(self, stage: Stage) -> None:
        try:
            layer = self._fuse(stage)
        except NotFusableError as error:
            if self.strict:
                raise NotFusableError(f"layer {stage.name} ({type(stage.layer).__name__}): {error}") from error
            self._run_by_reference(stage, str(error))
            return
        if not self._can_join(layer):
            self._output()
        self._links.append(layer.link(self._linear and self._take_linear(), self.carried.get(stage.name)))
        self._layers.append(layer)
        self.plan[stage.name] = "fused", layer.trace.note

    def _fuse(self, stage: Stage) -> FusedLayer:
        x = self._x
        if stage.adapter is None:
            raise NotFusableError("its neurons are inside another module; put them directly in the Sequential")
        if has_hooks(stage.layer):
            raise NotFusableError("it has hooks, which must see every step")
        if x.dtype != torch.float32 and not (is_autocast(x.device) and x.dtype in (torch.float16, torch.bfloat16)):
            raise NotFusableError(f"the kernels compute in float32, and its input is {x.dtype}")
        blank_step = x.new_zeros(self._shape()[1:], dtype=torch.float32)
        return FusedLayer(stage, blank_step, self.start, len(x), backend_for(x.device, self.unverified_devices))

    def _can_join(self, layer: FusedLayer) -> bool:
        """Whether the waiting work can stay in one chain with `layer`: a link has exactly one set of weights."""
        if layer.has_own_weights == (self._linear is not None) or len(self._layers) == _MOST_LAYERS_IN_A_CHAIN:
            return False
        wide_dense_input = self._linear is not None and not self._links and self._x.shape[-1] > _NARROW
        return not (wide_dense_input and layer.backend.prefers_blas(layer.visits.duty, self._x.shape[1]))

    def _take_linear(self) -> nn.Module:
        assert self._linear is not None
        stage, self._linear = self._linear, None
        self.plan[stage.name] = "fused", "uses only the weights between neurons that are on"
        return stage.layer

    def _shape(self) -> tuple[int, ...]:
        """Of the sequence after the waiting work."""
        shape = (*self._x.shape[:2], *self._layers[-1].features) if self._layers else tuple(self._x.shape)
        return shape if self._linear is None else (*shape[:-1], self._linear.layer.out_features)

    def _run_chain(self) -> None:
        layers, links, self._layers, self._links = self._layers, self._links, [], []
        y, last_states = run_chain(layers[0].backend, links, self._x.flatten(2), self.keep_state)
        self._x = y.unflatten(2, layers[-1].features) if len(links) == len(layers) else y
        for layer, last in zip(layers, last_states, strict=False):
            self.states[layer.stage.name] = layer.final_state(last)

    def _run_at_once(self, stage: Stage, x: Tensor) -> None:
        self._x = (stage.layer if isinstance(stage.layer, FoldTime) else FoldTime(stage.layer))(x)
        self.plan[stage.name] = "reference", "not a neuron: PyTorch runs it on all steps at once"

    def _run_by_reference(self, stage: Stage, reason: str) -> None:
        self._x, states = reference.run_stage(stage, self._output(), self.carried, self.start)
        self.states |= states
        self.plan[stage.name] = "reference", reason


def _is_memoryless(layer: nn.Module) -> bool:
    frozen_norm = type(layer) in _BATCH_NORMS and not layer.training and layer.track_running_stats
    return bool(type(layer) in _MEMORYLESS or frozen_norm) and not has_hooks(layer)
