"""Turns a neuron's step into nodes of a circuit: a cell, and products for the weights that the neuron owns."""

import functools
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.adapter import Role, State
from snn_rhythm.compiler.backends.protocol import Backend
from snn_rhythm.compiler.ir.arithmetic import Expr
from snn_rhythm.compiler.ir.circuit import Cell, Feedback, Product, Tap, copy_of, size_of
from snn_rhythm.compiler.ir.graph import producers_of
from snn_rhythm.compiler.ir.masks import On
from snn_rhythm.compiler.ir.nodes import Call, Dynamics, NeuronStep
from snn_rhythm.compiler.ir.ops import Kind
from snn_rhythm.compiler.ir.schedule import Flag, Timing
from snn_rhythm.compiler.ir.values import Value
from snn_rhythm.compiler.lowering.filters import with_filters
from snn_rhythm.compiler.lowering.fragments import Fragment
from snn_rhythm.compiler.lowering.neurons import LoweredNeuron, TracedNeuron
from snn_rhythm.compiler.lowering.pause import after_pause, evaluate, geometric
from snn_rhythm.compiler.lowering.trace import Tracer
from snn_rhythm.errors import NotFusableError
from snn_rhythm.phase import Phase


def lower_neuron(
    tracer: Tracer,
    backend: Backend,
    node: NeuronStep,
    wanted: Container[Value],
    finals: Mapping[Value, Value],
    is_brief: bool,
) -> Fragment:
    """Return the fragment of a neuron's step.

    `wanted` are the sequences that something reads, and `finals` maps state sequences to their last values.
    """
    step = node.dynamics
    results, shape = dict(zip(step.results, node.results, strict=True)), node.results[0].shape
    if len(shape) < 2 or any(value.shape != shape for value in node.results):
        raise NotFusableError("the kernels need a batch axis, and an output that is shaped like the state")
    fragment, keeps_state = Fragment(), node.carries_own_state
    x = fragment.wire(node.x)
    traced = TracedNeuron(tracer, step, x, [results[name] for name in step.variables], is_brief)
    given = dict[Value, Any](zip(traced.state, node.state, strict=True))
    taps = {} if keeps_state else {value: fragment.tap(fragment.wire(given[value]), shape) for value in given}
    if traced.x in traced.step.varying:
        taps[traced.x] = fragment.tap(x, shape)
    taps |= {value: fragment.tap(value, shape) for value in traced.step.invariants}

    # The spikes that feed back are an output too, even if nothing outside the neuron reads them.
    sources = {product: _source_of(product, traced) for product in traced.step.products}
    fed_back = {
        traced.dynamics.variables[traced.state.index(each)] for each in sources.values() if each is not traced.x
    }
    names = [name for name, value in results.items() if value in wanted or name in fed_back]
    if not backend.HAS_DELAYS and len(fed_back) > 1:
        raise NotFusableError("more than one of its state variables feeds back")
    feedback, wires = [], {traced.x: x}
    for product, source in sources.items():
        outputs = {value: Value.like(value, is_sequence=True) for value in product.results}
        nodes = _products(fragment, backend, product, tuple(outputs.values()), source)
        if source is traced.x or backend.HAS_DELAYS:
            wires[source] = wires.get(source) or fragment.wire(given[source])
            fragment.nodes += [replace(each, source=wires[source]) for each in nodes]
        else:
            spikes = traced.state.index(source), names.index(next(iter(fed_back)))
            feedback += [Feedback(at, *spikes, each.weight, each.bias) for at, each in enumerate(nodes, len(taps))]
        taps |= {value: Tap(wire) for value, wire in outputs.items()}
    if backend.HAS_FILTERS and traced.is_gated and keeps_state and not is_brief and all(map(traced.is_silent, names)):
        firsts = zip(step.variables, given.values(), strict=True)
        ends = {name: (first.initial, finals.get(results[name])) for name, first in firsts}
        traced, taps = with_filters(fragment, traced, taps, ends)
    lowered = traced.lower(list(taps), names, keeps_state)

    cell = _cell(fragment, traced, lowered, tuple(taps.values()), {name: results[name] for name in names})
    if keeps_state:
        last = {name: finals.get(results[name]) for name in traced.roles}
        cell = replace(cell, state=tuple(given[value].initial for value in traced.state), finals=tuple(last.values()))
    cell = replace(cell, feedback=tuple(feedback))
    if lowered.skips_off_steps and set(traced.roles.values()) != {Role.HELD}:
        cell = _with_pauses(fragment, traced, lowered, cell, x)
    fragment.nodes.insert(len(fragment.nodes) - len(_copies(fragment, cell)), cell)
    fragment.note = lowered.note
    return fragment


def _copies(fragment: Fragment, cell: Cell) -> list[Any]:
    return [node for node in fragment.nodes if isinstance(node, Cell) and node.drives[0].wire in cell.outputs]


def _cell(
    fragment: Fragment, traced: TracedNeuron, lowered: LoweredNeuron, drives: tuple[Tap, ...], outputs: dict[Any, Value]
) -> Cell:
    shape, program = traced.step.shape, lowered.program
    cell = Cell(program, size_of(traced.state[0]), drives, tuple(outputs.values()), fragment.params_of(traced.step))
    if not traced.is_gated:
        return cell
    flags = frozenset(Flag(expr.position) for expr in program.exprs if expr.kind == "flag")
    flags |= {Flag.FIRST} if lowered.decays else set()
    timing = Timing(On.of(traced.dynamics.neuron.rhythm, shape[1:]), lowered.skips_off_steps, flags)
    is_silent, wires = tuple(map(traced.is_silent, outputs)), list(outputs.values())
    if not lowered.skips_off_steps:  # Whatever reads the spikes should still skip those of off neurons.
        for at, output in enumerate(outputs.values()):
            if is_silent[at]:
                wires[at] = Value.like(output)
                fragment.nodes.append(copy_of(Tap(wires[at]), output))
    return replace(cell, outputs=tuple(wires), timing=timing, is_silent=is_silent, is_deaf=lowered.is_deaf)


def _source_of(product: Call, traced: TracedNeuron) -> Value:
    """The input or spike variable that a product inside the step reads."""
    step, source = traced.step, product.arguments["input"]
    producers = producers_of(step.calls)
    while source in producers and getattr(producers[source], "func", None) is Tensor.clone:
        source = producers[source].inputs[0]
    spikes = [value for value, role in zip(traced.state, traced.roles.values(), strict=True) if role is Role.SPIKE]
    if source is not traced.x and source not in spikes:
        raise NotFusableError("its step mixes neurons through something other than its input and its last spikes")
    varying = {traced.x, *traced.state, *producers, *producers_of(step.products)}
    if not varying.isdisjoint(product.inputs[1:]) or len(source.shape) != 2 or product.results[0].shape != step.shape:
        raise NotFusableError("its step has a product that is not a fixed map from [B, in] to [B, size]")
    return source


def _products(
    fragment: Fragment, backend: Backend, product: Call, outputs: tuple[Value, ...], source: Value
) -> list[Product]:
    given = product.arguments
    if product.op.kind is Kind.LINEAR:
        return [Product(outputs, source, given["weight"], given["bias"])]
    weight, route, branches = given["weight"], given["route"], given["branches"]
    if backend.takes_routes(branches):
        route = fragment.outside(_checked_route, route, weight, branches, like=Value.like(route, dtype=torch.uint8))
        return [Product(outputs, source, weight, route=route)]
    masked = [fragment.outside(_masked, weight, route, branch, like=Value.like(weight)) for branch in range(branches)]
    return [Product((output,), source, own) for output, own in zip(outputs, masked, strict=True)]


def _masked(weight: Tensor, route: Tensor, branch: int) -> Tensor:
    return weight * (route == branch)


def _checked_route(route: Tensor, weight: Tensor, branches: int) -> Tensor:
    """The kernels use it as an address, unchecked."""
    if route.shape != weight.shape or route.min() < 0 or route.max() >= branches:
        raise ValueError(f"a dendritic layer needs a branch from 0 to {branches - 1} for each weight")
    return route.to(torch.uint8)


def _with_pauses(fragment: Fragment, traced: TracedNeuron, lowered: LoweredNeuron, cell: Cell, x: Value) -> Cell:
    """Adds the closed form of pauses, and brings the last state from each neuron's last visit to the call's end."""
    pauses, factors, device = Value(), {}, traced.step.device
    learned, params = any(param.requires_grad for param in cell.params), cell.params
    for name, decay in lowered.decays.items():
        values = tuple(Value((cell.size,), torch.float32, device, learned) for _ in range(6))
        fragment.prelude.append(Call(values, _pause_factors, (decay, pauses, *cell.params)))
        params, factors[name] = (*params, *values[:4]), values[4:]
    cell = replace(cell, params=params)
    if any(cell.finals):
        visited = tuple(Value(traced.step.shape, torch.float32, device, True) for _ in cell.state)
        ends = tuple(final or Value.like(value) for final, value in zip(cell.finals, visited, strict=True))
        finish = functools.partial(_after_last_visit, traced.dynamics, traced.roles, x.shape, tuple(factors))
        fragment.postlude.append(Call(ends, finish, (visited, pauses, tuple(factors.values()))))
        cell = replace(cell, finals=visited)
    if factors or any(cell.finals):
        fragment.pauses[pauses] = cell
    return cell


def _pause_factors(decay: Expr, pauses: Tensor, *params: Tensor) -> tuple[Tensor, ...]:
    """`geometric`'s two factors for each of the three kinds of pause, each [size]."""
    per_step = evaluate(decay, [param.flatten() for param in params])
    power, total = geometric(torch.as_tensor(per_step, device=pauses.device), pauses - 1)
    return power[0], total[0], power[1], total[1], power[2], total[2]


def _after_last_visit(
    step: Dynamics, roles: Any, input_shape: Any, free: tuple[str, ...], values: Any, pauses: Tensor, factors: Any
) -> tuple[Tensor, ...]:
    state, features = dict(zip(roles, values, strict=True)), values[0].shape[1:]

    def off_step(state: State) -> State:
        off = Phase(pauses.new_zeros((), dtype=torch.bool), None)
        return step.adapter.step(step.neuron, values[0].new_zeros(input_shape), state, off)[1]

    shaped = {
        name: (power.view(features), total.view(features)) for name, (power, total) in zip(free, factors, strict=True)
    }
    return tuple(after_pause(off_step, state, roles, (pauses[-1] > 0).view(features), shaped).values())
