"""Follows an example through a model, to see where each layer's spikes go and what the result is made of."""

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from snn_rhythm import clock
from snn_rhythm.adapter import Role, features_of
from snn_rhythm.conventions.gated_step import Observation
from snn_rhythm.gating.gain import can_amplify
from snn_rhythm.gating.registry import supported_neurons

Senders = frozenset[str | None]
"""The layers whose spikes a signal is made of. None stands for anything that no rhythm thins, such as the input."""
Columns = tuple[tuple[int, Senders], ...]
"""The width and the senders of each part of a concatenation."""

Weight = tuple[str, str]
"""The name of a module, and that of its weight."""

_STEADY: Senders = frozenset([None])

_PRODUCT = re.compile(r"(routed_)?linear|conv(_transpose)?\dd|r?matmul|(add|badd)?b?mm|einsum|tensordot|.*_cell")
"""Operations whose weight can take a gain."""
_OTHER_WEIGHTED = re.compile(r"bilinear|lstm|gru|rnn_.*|.*attention.*")
_NORMALISATION = re.compile(r".*norm|normalize|.*softmax")
_KEEPS_A_FACTOR = re.compile(
    r"t|T|mT|transpose|permute|view|reshape|flatten|(un)?squeeze|expand|contiguous|getitem|chunk|split|unbind"
    r"|to|type_as|float|r?mul|neg|abs|relu|dropout"
)
"""Operations on a weight, for which it is the same whether the gain comes before or after."""
_STOCK_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass
class Layer:
    """One neuron layer. What an example would have shown is None without one."""

    is_output: bool = False
    hears_input: bool = False
    """No other neurons come before it."""
    shape: tuple[int, ...] | None = None
    """Of its state, with the batch."""
    batch_axis: int | None = 0
    """None if it has no batch."""
    steps: int | None = None
    has_still_input: bool = False
    """It is given the same at every step."""
    is_integrator: bool = False
    """It is an output layer, and its spikes, if it has any, are not part of the result."""
    lacks_gain: bool = False
    """Something reads its spikes that cannot be given a gain."""
    width: int | None = None
    """Of the `Linear` just before it, where there is no example."""

    @property
    def features(self) -> tuple[int, ...] | None:
        """The shape that a rhythm must fit."""
        return self.shape and (self.shape[1:] or self.shape)


@dataclass
class Reader:
    """One weight of one module, and what it multiplies."""

    senders: Senders = frozenset()
    columns: set[Columns] = field(default_factory=set)
    """For each use. It is empty where the input is all of one kind."""
    receivers: set[str] = field(default_factory=set)
    """The layers that the product goes to."""


class Origin(NamedTuple):
    """What a tensor was computed from."""

    layers: frozenset[str] = frozenset()
    """The last neurons on each way to it."""
    direct: frozenset[str] = frozenset()
    """The layers from which it has come with no weights in between."""
    senders: Senders = _STEADY
    columns: Columns = ()
    reach: float = 0
    """Roughly how many steps of the last neurons went into it."""
    weights: frozenset[Weight] = frozenset()
    """Those that it has passed since the last neurons."""


class Flow(TorchFunctionMode):
    """Give it every step of the model's neurons with `see`, and every call of a module with `enter` and `leave`.

    Only the `excused` layers may run with several shapes.
    """

    def __init__(self, model: nn.Module, inputs: Iterable[Tensor], excused: Container[str]) -> None:
        super().__init__()
        self.layers: dict[str, Layer] = {}
        self.read_by_weights: set[str] = set()
        self.fed_back: set[str] = set()
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._owners = {id(weight): name for name, neuron in supported_neurons(model) for weight in neuron.parameters()}
        self._excused = excused
        self._origins = WeakIdKeyDictionary({tensor: Origin() for tensor in inputs})
        self._parameters = WeakIdKeyDictionary()  # For a weight that is transposed or masked, the parameter behind it.
        self._running: list[nn.Module] = []
        self._readers: dict[Weight, Reader] = {}
        self._otherwise_used: set[Weight] = set()
        self._unserved: set[str | None] = set()
        self._first_inputs: dict[str, Tensor] = {}
        self._calls: dict[str, int] = {}

    def origin_of(self, value: Any) -> Origin | None:
        """None for what owes nothing to the input."""
        return self._origins.get(value) if isinstance(value, Tensor) else None

    def readers(self) -> dict[Weight, Reader]:
        """The weights that can take a gain, by their module's name and their own. It settles `Layer.lacks_gain`."""
        refused = [self._readers[key].senders for key in self._otherwise_used & self._readers.keys()]
        for name, layer in self.layers.items():
            layer.lacks_gain = name in self._unserved.union(*refused)
        return {key: reader for key, reader in self._readers.items() if key not in self._otherwise_used}

    def enter(self, module: nn.Module, _: Any) -> None:
        self._running.append(module)

    def leave(self, *_: Any) -> None:
        self._running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), clock.name_of(func).strip("_")
        results = _tensors([args[0] if name == "setitem" else result])
        if not results or name.endswith("_like") or name.startswith("new_"):
            return result
        tensors = _tensors([*args, *kwargs.values()])
        origins = [self._origins[tensor] for tensor in tensors if tensor in self._origins]
        if _PRODUCT.fullmatch(name) or _OTHER_WEIGHTED.fullmatch(name):
            origin = self._after_weights(name, tensors, origins)
        else:
            self._follow_weights(name, tensors, results, is_alone=not origins)
            origin = self._after(name, tensors, origins, results[0]) if origins else None
        if origin is not None:
            for tensor in results:
                self._origins[tensor] = origin
        return result

    def _after(self, name: str, tensors: list[Tensor], origins: list[Origin], result: Tensor) -> Origin:
        origin = _merged(origins)
        if _NORMALISATION.fullmatch(name):
            return origin._replace(senders=_STEADY, columns=())
        if name in ("cat", "concat", "concatenate") and len({each.senders for each in origins}) > 1:
            axis = next((at for at, size in enumerate(result.shape) if size != tensors[0].shape[at]), 0)
            parts = [(part.shape[axis], self._origins.get(part, Origin())) for part in tensors if part.ndim > axis]
            columns = [each.columns or ((width, each.senders),) for width, each in parts]
            return origin._replace(columns=sum(columns, ()))
        if name in ("getitem", "select", "gather", "unbind", "narrow") and self.layers:
            steps = max(layer.steps or 1 for layer in self.layers.values())
            if tensors[0].shape.count(steps) > result.shape.count(steps):  # Some steps of a record.
                return origin._replace(reach=origin.reach * result.numel() / max(1, tensors[0].numel()))
        return origin

    def _after_weights(self, name: str, tensors: list[Tensor], origins: list[Origin]) -> Origin | None:
        if not origins:
            return None
        own = {self._owners.get(id(self._parameters.get(tensor, tensor))) for tensor in tensors}
        origin = _merged(origins)
        self.read_by_weights |= origin.direct - own
        # A recurrent cell's other weight reads its own hidden state.
        heard = self._origins.get(tensors[0], Origin()) if name.endswith("_cell") else origin
        key = self._weight_among(tensors) if _PRODUCT.fullmatch(name) else None
        if key is None:
            self._unserved |= heard.senders
        else:
            reader = self._readers.setdefault(key, Reader())
            reader.senders |= heard.senders
            reader.columns.add(heard.columns if self._has_columns(key[1], name, tensors) else ())
        return Origin(origin.layers, reach=origin.reach, weights=origin.weights.union([key] if key else []))

    def _weight_among(self, tensors: list[Tensor]) -> Weight | None:
        """The weight of a product, if it belongs to the module that is running and can take a gain there."""
        module = self._running[-1]
        names = [self._name_in(module, tensor) for tensor in tensors if tensor.ndim > 1]
        if isinstance(module, _STOCK_LAYERS) and not _is_own_parameter(module, "weight"):
            names = ["weight"]  # It is normalised or pruned, and so computed.
        name = next(filter(None, names), None)
        key = self._paths[id(module)], name or ""
        return key if name and (key in self._readers or can_amplify(module, name)) else None

    def _has_columns(self, weight: str, operation: str, tensors: list[Tensor]) -> bool:
        """Whether the weight's second axis is known to run over the features of the input."""
        module = self._running[-1]
        is_as_it_is = not _is_own_parameter(module, weight) or tensors[1] is getattr(module, weight)
        return is_as_it_is and re.fullmatch(r"linear|conv\dd", operation) is not None

    def _name_in(self, module: nn.Module, tensor: Tensor) -> str | None:
        parameter = self._parameters.get(tensor, tensor)
        if not isinstance(parameter, nn.Parameter):
            return None
        return next((name for name, own in module.named_parameters(recurse=False) if own is parameter), None)

    def _follow_weights(self, name: str, tensors: list[Tensor], results: list[Tensor], is_alone: bool) -> None:
        """A module with a gain sees the product wherever it reads the weight, so it must only multiply by it."""
        weights = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter) or tensor in self._parameters]
        if len(weights) == 1 and is_alone and _KEEPS_A_FACTOR.fullmatch(name) and results[0] is not weights[0]:
            for tensor in results:
                self._parameters[tensor] = self._parameters.get(weights[0], weights[0])
        elif weights and name not in ("to", "type_as", "float", "contiguous", "dropout"):
            for module in self._running:
                names = filter(None, (self._name_in(module, weight) for weight in weights))
                self._otherwise_used |= {(self._paths[id(module)], own) for own in names}

    def see(self, name: str, step: Observation) -> Observation:
        largest = max([step.output, *step.state.values()], key=torch.numel)  # Norse's fields can be 0-d.
        heard = self._origins.get(step.input, Origin())
        if name not in self.layers:
            self.layers[name] = Layer(
                hears_input=not heard.layers, shape=tuple(largest.shape), steps=0, has_still_input=True
            )
            self._first_inputs[name] = step.input.clone()
        layer, order, features = self.layers[name], list(self.layers), features_of({name: largest})
        if layer.features != features and name not in self._excused:
            raise ValueError(
                f"layer {name!r} is used with the shapes {layer.features} and {features}, but a rhythm has one wave "
                "per neuron. Give each use a neuron object of its own, or exclude this one."
            )
        self.fed_back |= heard.layers & set(order[order.index(name) + 1 :])
        self._calls[name] = self._calls.get(name, 0) + 1
        layer.steps = max(layer.steps or 0, min(step.t + 1, self._calls[name]))
        layer.has_still_input = layer.has_still_input and torch.equal(step.input, self._first_inputs[name])
        for value in (step.input, step.output, *step.state.values()):  # A neuron may own weights.
            for weight in self._origins.get(value, Origin()).weights:
                self._readers[weight].receivers.add(name)
        # Spikes that reach an output layer through no weights are as good as the output themselves.
        own = Origin(frozenset([name]), heard.direct | {name}, frozenset([name]), reach=1)
        spikes = [value for key, value in step.state.items() if step.roles[key] is Role.SPIKE]
        spikes += [step.output] if step.spikes else []
        for value in (step.output, *step.state.values()):
            is_spike = any(value is each for each in spikes)
            # A potential is held through a pause, so it is as strong as what drives it.
            senders = own.senders if is_spike else self._origins.get(value, Origin()).senders - own.senders
            self._origins[value] = own._replace(senders=senders or _STEADY)
        return step


def _is_own_parameter(module: nn.Module, name: str) -> bool:
    return any(name == own for own, _ in module.named_parameters(recurse=False))


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    flat = (part for value in values for part in (value if isinstance(value, tuple | list) else [value]))
    return [value for value in flat if isinstance(value, Tensor)]


def _merged(origins: list[Origin]) -> Origin:
    if len(origins) == 1:
        return origins[0]
    layers, direct, senders, columns, reach, weights = zip(*origins, strict=True)
    return Origin(
        frozenset().union(*layers),
        frozenset().union(*direct),
        frozenset().union(*senders),
        columns[0] if len(set(columns)) == 1 else (),
        sum(reach),
        frozenset().union(*weights),
    )
