"""A stack of layers that runs whole sequences."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snn_rhythm.compiler.capture import recorder
from snn_rhythm.compiler.runtime import chains
from snn_rhythm.compiler.runtime.chains import Chunk
from snn_rhythm.compiler.runtime.driver import Driver, Engine, checked_engine
from snn_rhythm.compiler.runtime.explain import Explanation
from snn_rhythm.gating.traceless import leaving_no_trace
from snn_rhythm.sequence.layers import Pool, within
from snn_rhythm.sequence.stage import Stage
from snn_rhythm.support import private


class StreamState(NamedTuple):
    """Where a stream stands. Both engines read and write the same form."""

    t: int
    """The number of the next step."""
    layers: dict[str, dict[str, Tensor]]
    """For each neuron layer, by name, its state variables, each [B, *features]."""

    def detach(self) -> "StreamState":
        """The same state cut from the graph, for truncated BPTT."""
        return private.tree_map_only(Tensor, Tensor.detach, self)


class Sequential(nn.Sequential):
    """Layers applied in order at every step of a sequence: [T, B, ...] in, [T, B, ...] out.

    Neurons may be gated or bare, and each passes on its spikes. Any other layer sees one step, [B, ...], at a time.
    A `Pool` reduces over time; layers after it are called once, on [B, ...].

    Args:
        *layers: As for `torch.nn.Sequential`.
        engine: "reference" is a plain loop. "fused" compiles the neurons and computes only those that are on; it
            raises `NotFusableError` for a neuron that it cannot compile. "auto" runs those by reference.
        batch_first: Sequences are [B, T, ...], in and out.
    """

    batch_first = False

    def __init__(self, *layers: Any, engine: Engine = "auto", batch_first: bool = False) -> None:
        super().__init__(*layers)
        self.engine, self.batch_first, self._driver = engine, batch_first, Driver[chains.ChainPlan]()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_driver": Driver()})

    @property
    def engine(self) -> Engine:
        """Which engine runs the next call."""
        return self._engine

    @engine.setter
    def engine(self, engine: Engine) -> None:
        self._engine = checked_engine(engine)

    def forward(self, x: Tensor, lengths: Any = None) -> Any:
        """Run a sequence from a fresh state at t = 0.

        With `lengths`, [B], each sample gets what it would get alone, and zeros after its end.
        """
        return self._whole(x, lengths)

    def stream(self, x: Tensor, state: StreamState | None = None) -> tuple[Any, StreamState]:
        """Run the next chunk of a sequence from `state` (None: fresh). Chunks give what one long call gives."""
        if state is None:
            state = StreamState(0, {})
            if any(isinstance(stage.layer, Pool) for stage in self.stages()):
                raise ValueError("a Pool needs the whole sequence. Stream the layers before it: net[:-1].stream(x).")
        elif not isinstance(state, StreamState):
            raise TypeError(f"state must be None or what stream returned, got {type(state).__name__}")
        x = self._time_first(x)
        y, layers = self._run(x, Chunk(state.layers, state.t, None, True))
        if state.layers and state.layers.keys() != layers.keys():
            raise ValueError(f"the state is for the layers {list(state.layers)}, not for {list(layers)}")
        return self._laid_out(y) if self.batch_first else y, StreamState(state.t + x.shape[0], layers)

    def explain(self, x: Tensor, lengths: Any = None) -> Explanation:
        """For each layer, which engine runs it on `x`, and why not the fused one. It runs `x` once, without a trace."""
        explanation = Explanation()
        if reason := 'engine="reference"' if self.engine == "reference" else private.outside_interest():
            explanation.add_unfused(list(self.stages()), reason)
            return explanation
        with leaving_no_trace(self, x.device, keep_rhythms=True):
            self._whole(x, lengths, explanation)
        after_pool = list(self.stages())[len(explanation) :]
        explanation.add_unfused(after_pool, "it follows the Pool, so PyTorch runs it once")
        return explanation

    def stages(self, prefix: str = "") -> Iterator[Stage]:
        """The layers in order, with nested sequentials opened up."""
        return (Stage.of(name, layer) for name, layer in _layers(self, prefix))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._like(OrderedDict(list(private.children_of(self).items())[index]))
        return super().__getitem__(index)

    def __add__(self, other: nn.Sequential) -> "Sequential":
        # PyTorch's gives its own class, which would take time for the batch.
        return self._like(*super().__add__(other))

    def __mul__(self, times: int) -> "Sequential":
        return self._like(*super().__mul__(times))

    def _like(self, *layers: Any) -> "Sequential":
        return Sequential(*layers, engine=self.engine, batch_first=self.batch_first)

    def extra_repr(self) -> str:
        return f"engine={self.engine!r}" + ", batch_first=True" * self.batch_first

    def _whole(self, x: Tensor, lengths: Any, explanation: Explanation | None = None) -> Any:
        x = self._time_first(x)
        if lengths is not None:
            lengths = _checked_lengths(lengths, x)
            x = _without_padding(x, lengths)
        y = self._run(x, Chunk({}, 0, lengths, False), explanation)[0]
        layers = [layer for _, layer in _layers(self, "")]
        pool = next((at for at, layer in enumerate(layers) if isinstance(layer, Pool)), None)
        if pool is None:
            return self._laid_out(y if lengths is None else private.tree_map(lambda y: _without_padding(y, lengths), y))
        for layer in layers[pool + 1 :]:
            y = layer(y)
        return y

    def _time_first(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"expected a tensor of shape [{self._axes}, ...], got {type(x).__name__}")
        if x.ndim < 2 + x.is_floating_point() or 0 in x.shape:
            raise ValueError(
                f"expected a non-empty sequence of shape [{self._axes}, features...], got {tuple(x.shape)}"
            )
        x = x if x.layout is torch.strided else x.to_dense()
        return x.transpose(0, 1) if self.batch_first else x

    @property
    def _axes(self) -> str:
        return "batch, time" if self.batch_first else "time, batch"

    def _laid_out(self, y: Any) -> Any:
        return private.tree_map(lambda each: each.transpose(0, 1).contiguous(), y) if self.batch_first else y

    def stages_in_time(self) -> list[Stage]:
        """The stages up to and with a `Pool`."""
        stages = list(self.stages())
        end = next((at + 1 for at, stage in enumerate(stages) if isinstance(stage.layer, Pool)), len(stages))
        if late := next((stage for stage in stages[end:] if stage.adapter or isinstance(stage.layer, Pool)), None):
            raise ValueError(f"layer {late.name} needs a sequence, but it follows a Pool")
        return stages[:end]

    def _run(self, x: Tensor, chunk: Chunk, explanation: Explanation | None = None) -> tuple[Any, dict[str, Any]]:
        if private.is_tracing_python():
            return _run_outside_the_compiler(self, x, chunk)
        if self._engine == "reference" or private.outside_interest():
            if (active := recorder.current()) is not None and not active.paused:
                return chains.run_under(active, self.stages_in_time(), x, chunk)
            if self._engine != "reference":
                self._driver.warn_of_global_hooks()
            return chains.run_by_reference(self.stages_in_time(), x, chunk)
        is_strict = self._engine == "fused" and explanation is None
        return chains.ChainRequest(self, self.stages_in_time, chunk, explanation).through(self._driver, x, is_strict)


_run_outside_the_compiler = private.hidden_from_compiler(Sequential._run)  # It would unroll the whole sequence.


def _layers(container: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, layer in private.children_of(container).items():
        is_plain = type(layer) is nn.Sequential and not private.has_own_hooks(layer) and "forward" not in vars(layer)
        if is_plain or type(layer) is Sequential:
            yield from _layers(layer, f"{prefix}{name}.")
        elif layer is not None:
            yield prefix + name, layer


def _checked_lengths(lengths: Any, x: Tensor) -> Tensor:
    lengths, (steps, batch) = torch.as_tensor(lengths, device=getattr(lengths, "device", "cpu")), x.shape[:2]
    if lengths.shape != (batch,) or lengths.is_floating_point() or lengths.dtype is torch.bool:
        raise ValueError(f"lengths must be {batch} whole numbers, got {lengths.dtype} of shape {tuple(lengths.shape)}")
    # Reading them from a GPU would make the host wait.
    if lengths.is_cpu and not private.is_transforming() and not 1 <= lengths.min() <= lengths.max() <= steps:
        raise ValueError(f"lengths must be from 1 to {steps}, got {int(lengths.min())} to {int(lengths.max())}")
    return lengths.to(x.device, torch.long, non_blocking=True)


def _without_padding(x: Tensor, lengths: Tensor) -> Tensor:
    return x.masked_fill(~within(lengths, len(x)).view(*x.shape[:2], *[1] * (x.ndim - 2)), 0)
