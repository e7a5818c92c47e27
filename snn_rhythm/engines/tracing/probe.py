"""Runs one step of a neuron on a tiny batch, and splits it into what varies with the sample and what does not.

Whatever depends only on parameters, such as `exp(-1 / tau)`, is left to PyTorch and its autograd, afresh on each
call. Where such a value meets the state, it becomes a parameter of the kernel.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from snn_rhythm.adapter import Gated, Phase, Role, State, features_of
from snn_rhythm.engines.stage import Stage
from snn_rhythm.errors import NotFusableError
from snn_rhythm.functional import routed_linear

_RANDOM = re.compile("rand|dropout|bernoulli|poisson|multinomial|^(normal|uniform|exponential)_?$")
_INPUT = "(input)"


class Product(NamedTuple):
    """An `F.linear` inside the step, of the input or of a state variable."""

    source: str
    weight: Tensor
    route: Tensor | None = None
    branch: int = 0
    """Of a `routed_linear`, each branch is a product of its own."""

    @property
    def masked_weight(self) -> Tensor:
        return self.weight if self.route is None else self.weight * (self.route == self.branch)


class StandIns(NamedTuple):
    """Tensors of the state's shape that replace the step's parameters and products while it is recorded."""

    params: Sequence[Tensor]
    projections: Sequence[Tensor]
    feedbacks: Sequence[Tensor]


class Probe:
    """What one step of a layer reads now, and a `signature` that changes whenever its arithmetic does."""

    def __init__(self, stage: Stage, x: Tensor, fresh: State) -> None:
        assert stage.adapter is not None
        self.stage, self.adapter, self.device = stage, stage.adapter, x.device
        if any(isinstance(part, nn.modules.batchnorm._NormBase) and part.training for part in stage.layer.modules()):
            raise NotFusableError("in training, its BatchNorm couples the samples of a batch at every step")
        features = features_of(fresh)
        # A batch size that is no width of the layer tells per-sample tensors from weights.
        widths = {*features, *x.shape[1:], *(size for weight in stage.layer.parameters() for size in weight.shape)}
        batch = next(size for size in itertools.count(3, 2) if size not in widths)
        self.shape, self.input_shape = (batch, *features), (batch, *x.shape[1:])
        self.roles = {name: self.adapter.role(stage.layer, name) for name in fresh}
        self.skips_reset = isinstance(stage.layer, Gated) and not stage.layer.reset_on_wake

        with recording_gradients():
            state = {name: x.new_ones(self.shape).requires_grad_() for name in fresh}
            flag = torch.ones(self.shape, dtype=torch.bool, device=x.device)
            step_input = x.new_ones(self.input_shape).requires_grad_()
            split, output, new = self.step(step_input, state, Phase(flag, flag), None)
            results = tuple(split.describe(value) for value in (output, *new.values()))
            surrogates = tuple(_surrogate_signatures([output, *new.values()]))
        self.params, self.projections, self.feedbacks = split.params, split.projections, split.feedbacks
        learned = tuple(param.requires_grad for param in self.params)
        self.signature = tuple(split.calls), results, surrogates, learned, tuple(self.roles.items()), stage.variable

    def step(
        self, x: Tensor, state: State, phase: Phase, stand_ins: StandIns | None
    ) -> tuple["_Splitter", Tensor, State]:
        """One bare step under a splitter."""
        phase = phase if self.skips_reset else Phase(phase.on, None)
        split = _Splitter(self, x, state, phase, stand_ins)
        with split:
            output, new = self.adapter.step(
                self.stage.layer, x, state, phase if isinstance(self.stage.layer, Gated) else None
            )
        return split, output, {name: new[name] for name in state}


@contextmanager
def recording_gradients() -> Iterator[None]:
    """Plain autograd, whatever the caller has in force: no_grad, inference mode or checkpointing's hooks."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(_unchanged, _unchanged),
    ):
        yield


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor.data


class _CallLog(TorchFunctionMode):
    """Lists the calls made on per-sample tensors, in a form that can be compared between runs."""

    def __init__(self, per_sample: Sequence[Tensor]) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []
        self._numbers: dict[int, int] = {}
        self._alive: list[Tensor] = []
        for tensor in per_sample:
            self.follow(tensor)

    def follow(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self._numbers.setdefault(id(value), len(self._numbers))
            self._alive.append(value)
        elif isinstance(value, tuple | list):
            for item in value:
                self.follow(item)
        return value

    def varies(self, value: Any) -> bool:
        return any(map(self.varies, value)) if isinstance(value, tuple | list) else id(value) in self._numbers

    def describe(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(self.describe, value))
        if not isinstance(value, Tensor):
            return repr(value)
        return self._numbers[id(value)] if id(value) in self._numbers else self.describe_shared(value)

    def describe_shared(self, tensor: Tensor) -> Any:
        if tensor.numel() > 1 or tensor.requires_grad:
            raise NotFusableError("its surrogate gradient has a parameter that is learned or per neuron")
        return repr(tensor.item())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if _RANDOM.search(name):
            raise NotFusableError(f"its step draws random numbers ({name})")
        if name == "__get__" or not self.varies([*args, *kwargs.values()]):
            return self.untracked(func(*args, **kwargs), func, args)
        return self.follow(self.tracked(func, args, kwargs))

    def untracked(self, result: Any, func: Any, args: Any) -> Any:
        if self.varies(args) and isinstance(result, Tensor):  # A property, such as `.data`.
            self.calls.append((func, self.describe(args)))
            self.follow(result)
        return result

    def tracked(self, func: Any, args: Any, kwargs: Any) -> Any:
        self.calls.append((func, self.describe(args), tuple(kwargs), self.describe([*kwargs.values()])))
        return func(*args, **kwargs)


class _Splitter(_CallLog):
    """Collects the parameters and products of a step and, given `stand_ins`, puts those in their place."""

    def __init__(self, probe: Probe, x: Tensor, state: State, phase: Phase, stand_ins: StandIns | None) -> None:
        super().__init__([x, *state.values()])
        self.follow(tuple(flag for flag in phase[:2] if flag is not None))
        self.probe, self.stand_ins = probe, stand_ins
        self.params: list[Tensor] = []
        self.projections: list[Product] = []
        self.feedbacks: list[Product] = []
        self._sources = {id(x): _INPUT} | {id(value): name for name, value in state.items()}

    def describe_shared(self, tensor: Tensor) -> Any:
        return "param", self._slot(tensor), tensor.dtype

    def _slot(self, tensor: Tensor) -> int:
        if tensor.requires_grad and not torch.is_grad_enabled():
            raise NotFusableError("its step passes a learned parameter into an autograd.Function or no_grad block")
        sizes = zip(tensor.shape[::-1], (1, *self.probe.shape[1:])[::-1], strict=False)
        if tensor.ndim > len(self.probe.shape) or any(size not in (1, width) for size, width in sizes):
            raise NotFusableError(f"its step mixes neurons, through a tensor of shape {tuple(tensor.shape)}")
        for slot, param in enumerate(self.params):
            if param is tensor:
                return slot
        self.params.append(tensor)
        return len(self.params) - 1

    def untracked(self, result: Any, func: Any, args: Any) -> Any:
        result = super().untracked(result, func, args)
        if isinstance(result, Tensor) and result.shape == self.probe.shape and not self.varies(result):
            # Made from the shape alone, as by torch.full.
            self.calls.append((func, tuple(repr(arg) for arg in args if not isinstance(arg, tuple | list))))
            self.follow(result)
        return result

    def tracked(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is routed_linear:
            return [self._product(*args[:2], route=args[2], branch=branch) for branch in range(args[3])]
        if func is F.linear:
            return self._product(*args, **kwargs)
        self.calls.append((func, self.describe(args), tuple(kwargs), self.describe([*kwargs.values()])))
        result = func(*map(self._substitute, args), **{key: self._substitute(arg) for key, arg in kwargs.items()})
        if func is Tensor.clone and id(args[0]) in self._sources:
            self._sources[id(result)] = self._sources[id(args[0])]
        elif func.__name__.endswith("_") and result is args[0]:
            self._sources.pop(id(result), None)
        return result

    def _substitute(self, value: Any) -> Any:
        if self.stand_ins is None or not isinstance(value, Tensor) or self.varies(value):
            return value
        stand_in = self.stand_ins.params[self._slot(value)]
        return stand_in != 0 if value.dtype == torch.bool else stand_in

    def _product(self, input: Tensor, weight: Tensor, bias: Tensor | None = None, **routing: Any) -> Tensor:
        source, shape = self._sources.get(id(input)), self.probe.shape
        if source is None or (source != _INPUT and self.probe.roles[source] is not Role.SPIKE):
            raise NotFusableError("its step mixes neurons through something other than its input and its last spikes")
        if self.varies([weight, bias]) or input.ndim != 2 or len(weight) != shape[-1] or weight.dtype != input.dtype:
            raise NotFusableError("its step has a product that is not a float32 map from [B, in] to [B, size]")
        if input.shape[1] != weight.shape[1]:
            raise ValueError(f"layer {self.probe.stage.name} takes {weight.shape[1]} features, got {input.shape[1]}")
        products = self.projections if source == _INPUT else self.feedbacks
        products.append(Product(source, weight, **routing))
        self.calls.append((F.linear, source))
        if self.stand_ins is None:
            current = input.new_ones(shape).requires_grad_()
        else:
            current = (self.stand_ins.projections if source == _INPUT else self.stand_ins.feedbacks)[len(products) - 1]
        current = self.follow(current.clone())
        return current if bias is None else self.tracked(torch.add, (current, bias), {})


def _surrogate_signatures(results: Sequence[Tensor]) -> Iterator[tuple[Any, ...]]:
    """The calls in each hand-written backward, so that a surrogate's slope can be annealed like anything else."""
    pending, seen = [result.grad_fn for result in results], set()
    while pending:
        node: Any = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [parent for parent, _ in node.next_functions]
        if isinstance(node, BackwardCFunction):
            node_: Any = node
            grads = [results[0].new_ones(meta.shape) for meta in node_._input_metadata]
            if grads[0].shape != results[0].shape:
                continue  # It acts on parameters alone, and so runs in PyTorch.
            with torch.no_grad(), _BackwardLog([*grads, *node.saved_tensors], results[0].shape) as log:
                node.apply(*grads)
            yield tuple(log.calls)


class _BackwardLog(_CallLog):
    def __init__(self, tensors: Sequence[Tensor], shape: torch.Size) -> None:
        super().__init__([tensor for tensor in tensors if tensor is not None and tensor.shape == shape])
        self.shape = shape

    def varies(self, value: Any) -> bool:
        # Saved tensors are unpacked anew on each access, so they are recognised by their shape.
        if isinstance(value, Tensor) and id(value) not in self._numbers and value.shape == self.shape:
            self.follow(value)
        return super().varies(value)

    def describe(self, value: Any) -> Any:
        self.varies(value)
        return super().describe(value)
