"""A stack of layers that runs whole sequences."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from snn_rhythm.engines import reference
from snn_rhythm.engines.explain import Explanation, explain
from snn_rhythm.engines.fused import FusedRun
from snn_rhythm.engines.stage import Stage, has_hooks

Engine = Literal["auto", "reference", "fused"]


class StreamState(NamedTuple):
    """Where a stream stands. Both engines read and write the same form."""

    t: int
    """The number of the next step."""
    layers: dict[str, dict[str, Tensor]]
    """For each neuron layer, by name, its state variables, each [B, *features]."""

    def detach(self) -> "StreamState":
        """The same state cut from the graph, for truncated BPTT."""
        return tree_map_only(Tensor, Tensor.detach, self)


class Sequential(nn.Sequential):
    """Layers applied in order at every step of a sequence: [T, B, ...] in, [T, B, ...] out.

    Neurons may be gated or bare, and each passes on its spikes. Any other layer sees one step, [B, ...], at a time.

    Args:
        *layers: As for `torch.nn.Sequential`.
        engine: "reference" is a plain loop. "fused" compiles the neurons and computes only those that are on; it
            raises `NotFusableError` for a neuron that it cannot compile. "auto" runs those by reference.
    """

    def __init__(self, *layers: Any, engine: Engine = "auto") -> None:
        super().__init__(*layers)
        self.engine = engine

    @property
    def engine(self) -> Engine:
        """Which engine runs the next call."""
        return self._engine

    @engine.setter
    def engine(self, engine: Engine) -> None:
        if engine not in get_args(Engine):
            raise ValueError(f"engine must be one of {get_args(Engine)}, got {engine!r}")
        self._engine = engine

    def forward(self, x: Tensor) -> Tensor:
        """Run [T, B, ...] from a fresh state at t = 0."""
        return self._run(x, StreamState(0, {}), keep_state=False)[0]

    def stream(self, x: Tensor, state: StreamState | None = None) -> tuple[Tensor, StreamState]:
        """Run the next chunk, [T, B, ...], from `state` (None: fresh). Chunks give what one long call gives."""
        if state is None:
            state = StreamState(0, {})
        elif not isinstance(state, StreamState):
            raise TypeError(f"state must be None or what stream returned, got {type(state).__name__}")
        y, layers = self._run(x, state, keep_state=True)
        if state.layers and state.layers.keys() != layers.keys():
            raise ValueError(f"the state is for the layers {list(state.layers)}, not for {list(layers)}")
        return y, StreamState(state.t + len(x), layers)

    def explain(self, x: Tensor) -> Explanation:
        """For each layer, which engine would run it on `x`, and why not the fused one. Runs `x` once to find out."""
        _check_sequence(x)
        return explain(self, list(self.stages()), x, self.engine)

    def stages(self, prefix: str = "") -> Iterator[Stage]:
        """The layers in order, with nested sequentials opened up."""
        return _stages(self, prefix)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Sequential(OrderedDict(list(self._modules.items())[index]), engine=self.engine)
        return super().__getitem__(index)

    def __add__(self, other: nn.Sequential) -> "Sequential":
        # PyTorch's gives its own class, which would take time for the batch.
        return Sequential(*super().__add__(other), engine=self.engine)

    def __mul__(self, times: int) -> "Sequential":
        return Sequential(*super().__mul__(times), engine=self.engine)

    def extra_repr(self) -> str:
        return f"engine={self.engine!r}"

    @torch._disable_dynamo  # torch.compile would unroll the whole sequence.
    def _run(self, x: Tensor, state: StreamState, keep_state: bool) -> tuple[Tensor, dict[str, dict[str, Tensor]]]:
        _check_sequence(x)
        stages = list(self.stages())
        if self.engine == "reference" or any(getattr(part, "observers", ()) for part in self.modules()):
            return reference.run(stages, x, state.layers, state.t)
        strict = self.engine == "fused"
        run = FusedRun(x, state.layers, state.t, strict, keep_state, unverified_devices=strict)
        return run.through(stages), run.states


def _stages(container: nn.Module, prefix: str) -> Iterator[Stage]:
    for name, layer in container._modules.items():
        if layer is None:
            continue
        if type(layer) in (nn.Sequential, Sequential) and not (type(layer) is nn.Sequential and has_hooks(layer)):
            yield from _stages(layer, f"{prefix}{name}.")
        else:
            yield Stage.of(prefix + name, layer)


def _check_sequence(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"expected a tensor of shape [time, batch, ...], got {type(x).__name__}")
    if x.ndim < 2 + x.is_floating_point() or 0 in x.shape:
        raise ValueError(f"expected a non-empty sequence of shape [time, batch, features...], got {tuple(x.shape)}")
