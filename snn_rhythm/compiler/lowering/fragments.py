"""Turns one call of a loop into nodes of a circuit, or says why it cannot be done."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.compiler.ir.circuit import Cell, Convolution, Delay, Node, Noise, Product, Select, Tap, size_of
from snn_rhythm.compiler.ir.masks import Index
from snn_rhythm.compiler.ir.nodes import Call, Reduce
from snn_rhythm.compiler.ir.nodes import Node as GraphNode
from snn_rhythm.compiler.ir.ops import REARRANGEMENTS, Kind
from snn_rhythm.compiler.ir.values import Operand, Value, is_varying
from snn_rhythm.compiler.lowering import geometry
from snn_rhythm.compiler.lowering.trace import SplitStep, Tracer, Visit, broadcasts
from snn_rhythm.errors import NotFusableError
from snn_rhythm.sequence import reduction

COUPLES_SAMPLES = "in training, a BatchNorm couples the samples of a batch at every step"
LENGTH = Value()
"""The number of steps of the kernel that is running."""


@dataclass
class Fragment:
    """The part of a circuit that one node of a graph becomes."""

    nodes: list[Node] = field(default_factory=list)
    prelude: list[GraphNode] = field(default_factory=list)
    """They give the nodes their parameters, outside the loop."""
    postlude: list[GraphNode] = field(default_factory=list)
    note: str = "computed only where it is read and may be other than zero"
    pauses: dict[Value, Cell] = field(default_factory=dict)
    """Values that depend on a call's place in time: a cell's `Window.pauses`, or else who is off at the end."""

    def wire(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        self.nodes.append(Delay(Value.like(operand.sequence), operand.sequence, operand.initial))
        return self.nodes[-1].output  # type: ignore[union-attr]

    def outside(self, func: Callable[..., Any], *args: Any, like: Value) -> Value:
        """The result of a call in the prelude."""
        self.prelude.append(Call((like,), func, args))
        return like

    def per_neuron(self, param: Value, shape: tuple[int, ...], device: torch.device) -> Value:
        """`param` as a kernel takes it: float32 on the `device`, with one entry or one per neuron."""
        entries = math.prod(param.shape)
        if entries in (1, math.prod(shape[1:])) and param.dtype is torch.float32 and param.device == device:
            return param
        target = Value((1, *shape[1:]) if entries > 1 else (), torch.float32, device, param.requires_grad)
        return self.outside(_spread, param, target.shape, device, like=target)

    def tap(self, wire: Value, shape: tuple[int, ...]) -> Tap:
        """`wire`, broadcast to `shape`."""
        if wire.shape == shape:
            return Tap(wire)
        if not broadcasts(wire.shape, shape):
            raise NotFusableError("it mixes neurons")
        if not wire.is_sequence:
            return Tap(self.outside(Tensor.expand, wire, shape, like=Value.like(wire, shape=shape)))
        if len(wire.shape) != len(shape) or wire.shape[0] != shape[0]:
            raise NotFusableError(f"it spreads a tensor of shape {wire.shape} over the batch")
        return Tap(wire, geometry.index_of(geometry.numbered(wire.shape[1:]).expand(shape[1:])))

    def params_of(self, step: SplitStep) -> tuple[Value, ...]:
        self.prelude[:0] = step.prelude
        return tuple(self.per_neuron(param, step.shape, step.device) for param in step.params)


def _spread(param: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    if param.device != device and param.ndim == 0 and not param.requires_grad:
        return torch.full((), param.item(), dtype=torch.float32, device=device)  # A copy would wait for the GPU.
    return param.to(device, torch.float32).reshape(()) if not shape else param.to(device, torch.float32).expand(shape)


def lower_call(tracer: Tracer, call: Call) -> Fragment:
    """Return the fragment of any call in a loop."""
    kind = call.op.kind
    if type(call) is not Call:
        is_norm = kind is Kind.BATCH_NORM
        raise NotFusableError(COUPLES_SAMPLES if is_norm else f"the kernels do not know {call.name} in place")
    if kind is Kind.DROPOUT:
        return _dropout(tracer, call)
    if call.is_random:
        raise NotFusableError("it draws random numbers")
    if not any(map(is_varying, call.operands)):
        raise NotFusableError("it reads nothing that changes from step to step")
    if not call.records_gradient and torch.is_grad_enabled():
        raise NotFusableError("it runs under no_grad")
    if kind in _LOWERINGS:
        return _LOWERINGS[kind](tracer, call)
    if kind is Kind.JOIN or (kind in REARRANGEMENTS and all(map(is_varying, call.operands))):
        return _rearrangement(tracer, call)
    if len(call.results) != 1:
        raise NotFusableError(f"the kernels do not know {call.name}")

    def function(*tensors: Tensor) -> Sequence[Tensor]:
        queue = iter(tensors)
        return call.apply(lambda _: next(queue))

    fragment = Fragment()
    return elementwise(tracer, fragment, function, [*map(fragment.wire, call.operands)], call.results[0])


def elementwise(
    tracer: Tracer,
    fragment: Fragment,
    function: Callable[..., Sequence[Tensor]],
    operands: Sequence[Value | Tap],
    output: Value,
    state: Value | None = None,
    fixed: Sequence[int] = (),
) -> Fragment:
    """Add a cell that computes `function(*operands)`. With a `state`, that comes first, and `output` is its last value.

    `fixed` are the places of operands that need no gradient.
    """
    shape, taps, arguments = output.shape, {}, []
    for operand in operands:
        if isinstance(operand, Tap) or operand.is_sequence:
            tap = operand if isinstance(operand, Tap) else fragment.tap(operand, shape)
            dtype = torch.bool if tap.wire.dtype is torch.bool else torch.float32
            arguments.append(Value(shape, dtype, output.device, requires_grad=dtype is torch.float32))
            taps[arguments[-1]] = tap
        else:
            arguments.append(operand)
    own = [] if state is None else [Value(shape, torch.float32, output.device, requires_grad=True)]
    step = tracer.trace(function, [*own, *arguments], [*own, *taps], shape)
    if step.products:
        raise NotFusableError("its weights change from step to step")
    taps |= {value: fragment.tap(value, shape) for value in step.invariants}
    visit = Visit(tracer, step, list(taps), own, [arguments[at] for at in fixed])
    with visit.lowering_arithmetic():
        results = step.run(visit.env)
        program = visit.program([], results) if own else visit.program(results, [])
    wires: Any = {"outputs": (), "state": (state,), "finals": (output,)} if own else {"outputs": (output,)}
    cell = Cell(program, size_of(output), tuple(taps.values()), params=fragment.params_of(step), **wires)
    fragment.nodes.append(cell)
    return fragment


def _linear(_: Tracer, call: Call) -> Fragment:
    given = call.arguments
    fragment = Fragment(note="uses only the weights between neurons that are on")
    if call.op.kind is Kind.MATRIX_PRODUCT:
        given = _as_linear(fragment, *(given[name] for name in call.op.parameters))
    _require_fixed_weights(given, rank=2)
    source, output = fragment.wire(given["input"]), call.results[0]
    if len(output.shape) == 2:
        fragment.nodes.append(Product(call.results, source, given["weight"], given["bias"]))
        return fragment
    # The same map at each position, as for a graph's nodes or a text's tokens, is a convolution with one tap.
    batch, positions = output.shape[0], math.prod(output.shape[1:-1])
    before, after = (Value.like(wire, shape=(batch, wire.shape[-1], positions)) for wire in (source, output))
    fragment.nodes += [
        Select(before, source, geometry.index_of(geometry.numbered((positions, source.shape[-1])).T)),
        Convolution(after, before, given["weight"], given["bias"], 1, geometry.own_positions(positions)),
        Select(output, after, geometry.index_of(geometry.numbered(after.shape[1:]).T)),
    ]
    return fragment


def _as_linear(fragment: Fragment, x: Operand, matrix: Operand) -> dict[str, Any]:
    """Return the arguments with which `linear` gives `x @ matrix`."""
    _require_fixed_weights({"weight": matrix, "bias": None}, rank=2)
    assert isinstance(matrix, Value)
    weight = fragment.outside(_transposed, matrix, like=Value.like(matrix, shape=matrix.shape[::-1]))
    return {"input": x, "weight": weight, "bias": None}


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.T.contiguous()


def _require_fixed_weights(given: dict[str, Any], rank: int) -> None:
    weight, bias = given["weight"], given["bias"]
    if is_varying(weight) or is_varying(bias):
        raise NotFusableError("its weights change from step to step")
    if len(weight.shape) != rank or (bias is not None and bias.shape != weight.shape[:1]):
        raise NotFusableError("its weights have an unusual shape")


def _convolution(_: Tracer, call: Call) -> Fragment:
    given = call.arguments
    fragment, output = Fragment(note="computes only the channels and positions that are on"), call.results[0]
    source = fragment.wire(given["input"])
    _require_fixed_weights(given, rank=len(source.shape))
    taps = geometry.window_taps(source.shape[2:], output.shape[2:], given["weight"].shape[2:], given)
    fragment.nodes.append(Convolution(output, source, given["weight"], given["bias"], given["groups"], taps))
    return fragment


def _pooling(tracer: Tracer, call: Call) -> Fragment:
    is_max, rank, given = call.op.kind is Kind.MAX_POOL, call.op.rank, call.arguments
    fragment, output = Fragment(), call.results[0]
    source = fragment.wire(given["input"])
    if len(source.shape) != rank + 2 or given.get("divisor_override"):
        raise NotFusableError("the kernels pool [batch, channels, ...] only, with no divisor")
    windows = geometry.pooling_windows(source.shape[1:], output.shape[2:], given)
    return elementwise(
        tracer, fragment, _highest if is_max else _mean, [Tap(source, index) for index in windows], output
    )


def _highest(*window: Tensor) -> list[Tensor]:
    """As in PyTorch, the first of equal values gets the gradient, and NaN wins."""
    return [functools.reduce(lambda best, x: torch.where((x > best) | x.isnan(), x, best), window)]


def _mean(*window: Tensor) -> list[Tensor]:
    return [functools.reduce(torch.add, window) / len(window)]


def _frozen_norm(tracer: Tracer, call: Call) -> Fragment:
    given = call.arguments
    names = [name for name in ("running_mean", "running_var", "weight", "bias") if given[name] is not None]
    if given["training"]:
        raise NotFusableError(COUPLES_SAMPLES)
    if any(is_varying(given[name]) for name in names):
        raise NotFusableError("its statistics change from step to step")

    def normalise(x: Tensor, *values: Tensor) -> list[Tensor]:
        own = {name: value.reshape(-1, *[1] * (x.ndim - 2)) for name, value in zip(names, values, strict=True)}
        scale = own.get("weight", 1) * torch.rsqrt(own["running_var"] + given["eps"])
        return [x * scale + (own.get("bias", 0) - own["running_mean"] * scale)]

    fragment = Fragment()
    operands = [fragment.wire(given["input"]), *(given[name] for name in names)]
    return elementwise(tracer, fragment, normalise, operands, call.results[0])


def _dropout(tracer: Tracer, call: Call) -> Fragment:
    given, output = call.arguments, call.results[0]
    fragment = Fragment(note="drops only the spikes of neurons that are on")
    source = fragment.wire(given["input"])
    if not call.is_random and (given["p"] < 1 or not given["training"]):
        fragment.nodes.append(Select(output, source, None))
        return fragment
    noise = Noise(Value.like(output), given["p"])
    fragment.nodes.append(noise)
    return elementwise(tracer, fragment, lambda x, kept: [x * kept], [Tap(source), noise.output], output, fixed=[1])


def _rearrangement(tracer: Tracer, call: Call) -> Fragment:
    fragment = Fragment(note="only renames neurons")
    wires = [*map(fragment.wire, call.operands)]
    for output, indices in zip(call.results, geometry.rearranged(call, wires), strict=True):
        taps = [Tap(wire, index) for wire, index in zip(wires, indices, strict=True) if index is not False]  # type: ignore[arg-type]
        if len(taps) == 1:
            fragment.nodes.append(Select(output, *taps[0]))
        else:  # Each is zero outside its own part.
            elementwise(tracer, fragment, lambda *parts: [functools.reduce(torch.add, parts)], taps, output)
    return fragment


def lower_reduction(tracer: Tracer, node: Reduce) -> Fragment:
    """Return the fragment that reduces a sequence which is made in the same kernel."""
    sequence, output, weights = node.sequence, node.results[0], node.weights
    fragment = Fragment(note="gathers its result step by step, so the sequence is never stored")
    if sequence.dtype is torch.bool:
        raise NotFusableError("the kernels count in float32")
    if node.kind == "last":  # As a weighted sum it need not visit neurons that are off.
        one_hot = Value((sequence.shape[0], 1), torch.float32, sequence.device, is_sequence=True)
        weights = fragment.outside(_last_step, LENGTH, *one_hot.form, like=one_hot)
    row = Value((1, *output.shape[1:]), torch.float32, output.device)
    filling = row.shape, reduction.start(node.kind, torch.float32)
    fragment.prelude.append(Call((row,), torch.full, filling, {"dtype": row.dtype, "device": row.device}))
    start = fragment.outside(Tensor.expand, row, output.shape, like=Value.like(row, shape=output.shape))
    operands = [Tap(sequence), *[Tap(weights, Index(geometry.zeros(size_of(output))))] * (weights is not None)]  # type: ignore[arg-type]

    def update(*tensors: Tensor) -> list[Tensor]:
        return [reduction.update(node.kind, *tensors)]

    return elementwise(tracer, fragment, update, operands, output, start, fixed=range(1, len(operands)))


def _last_step(steps: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return (torch.arange(steps, device=device) == steps - 1).to(dtype).view(steps, 1, 1).expand(steps, *shape)


_LOWERINGS: dict[Kind, Callable[[Tracer, Call], Fragment]] = {
    Kind.LINEAR: _linear,
    Kind.MATRIX_PRODUCT: _linear,
    Kind.CONVOLUTION: _convolution,
    Kind.MAX_POOL: _pooling,
    Kind.AVERAGE_POOL: _pooling,
    Kind.BATCH_NORM: _frozen_norm,
}
LOWERED_KINDS = (*_LOWERINGS, Kind.DROPOUT, Kind.JOIN, *sorted(REARRANGEMENTS, key=lambda kind: kind.name))
"""Beside elementwise arithmetic, `lower_call` takes these."""
