"""Takes out of a gated neuron the variables that go on filtering its weighted input, such as dendritic branches.

Left in the neuron's cell, they would make it visit every step. As `Filter`s they cost two multiply-adds per step, and
the cell visits only the neurons that are on.
"""

import copy
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from snn_rhythm.adapter import Role
from snn_rhythm.compiler.ir.arithmetic import Expr, ancestors, with_zeros
from snn_rhythm.compiler.ir.circuit import Filter, Product, Tap, size_of, sum_of
from snn_rhythm.compiler.ir.graph import inputs_of, needed_for
from snn_rhythm.compiler.ir.values import Value
from snn_rhythm.compiler.lowering.fragments import Fragment
from snn_rhythm.compiler.lowering.neurons import TracedNeuron
from snn_rhythm.compiler.lowering.pause import decay_of, evaluate
from snn_rhythm.compiler.lowering.trace import Visit


class _Update(NamedTuple):
    """A variable follows `new = decay * old + offset + sum(gain * drive)`, with factors made of parameters alone."""

    decay: Expr
    offset: Expr
    gains: dict[Value, Expr]


def with_filters(
    fragment: Fragment,
    traced: TracedNeuron,
    taps: dict[Value, Tap],
    ends: Mapping[str, tuple[Value, Value | None]],
) -> tuple[TracedNeuron, dict[Value, Tap]]:
    """Add a filter to `fragment` for each free-running variable, and return the rest of the neuron and its drives.

    If any of them is no such filter, nothing changes. `ends` has each variable's first value, and its last if wanted.
    """
    step, names = traced.step, list(traced.roles)
    old, new = dict(zip(names, traced.state, strict=True)), dict(zip(names, step.results[1:], strict=True))
    found = {name: _update_of(traced, old[name], new[name]) for name in names if traced.roles[name] is Role.FREE}
    updates = {name: update for name, update in found.items() if update is not None}
    if not updates or len(updates) < len(found):
        return traced, taps

    # The rest of the step takes their new values as drives, and must need nothing that went into them.
    rest, cut = copy.copy(traced), {new[name] for name in updates}
    rest.roles = {name: role for name, role in traced.roles.items() if name not in updates}
    rest.state, results = [old[name] for name in rest.roles], [step.results[0], *(new[name] for name in rest.roles)]
    calls = needed_for(results, [call for call in step.calls if cut.isdisjoint(call.results)])
    used, drives = {*inputs_of(calls), *results}, [drive for update in updates.values() for drive in update.gains]
    if used & {*drives, *map(old.get, updates)} or len(set(drives)) < len(drives) or not rest.roles:
        return traced, taps
    rest.step = replace(step, calls=calls, results=results, params=[each for each in step.params if each in used])

    params = [fragment.per_neuron(param, step.shape, step.device) for param in step.params]
    like = Value((size_of(traced.state[0]),), torch.float32, step.device, any(each.requires_grad for each in params))

    def per_neuron(expr: Expr) -> Value:
        return fragment.outside(functools.partial(_evaluated, expr, like), *params, like=Value.like(like))

    gains = {taps[drive].wire: per_neuron(gain) for update in updates.values() for drive, gain in update.gains.items()}
    fragment.nodes[:] = [
        _scaled(fragment, node, gains) if isinstance(node, Product) else node for node in fragment.nodes
    ]
    rest_taps = {value: tap for value, tap in taps.items() if value not in drives}
    for name, update in updates.items():
        source, *others = (taps[drive].wire for drive in update.gains)
        if others:
            fragment.nodes.append(total := sum_of([source, *others], Value.like(source)))
            (source,) = total.outputs
        rest_taps[new[name]] = Tap(output := Value.like(source, requires_grad=True))
        fragment.nodes.append(Filter(output, source, per_neuron(update.decay), per_neuron(update.offset), *ends[name]))
    return rest, rest_taps


def _update_of(traced: TracedNeuron, old: Value, new: Value) -> _Update | None:
    """Return the variable's update if it is affine in the variable and in some of the step's products."""
    step = replace(traced.step, calls=needed_for([new], traced.step.calls), results=[new])
    read = set(inputs_of(step.calls)) - {value for call in step.calls for value in call.results}
    drives = [value for product in step.products for value in product.results if value in read]
    if not drives or not read <= {old, *drives, *step.params}:
        return None
    visit = Visit(traced.tracer, step, drives, [old])
    with visit.lowering_arithmetic():
        expr = visit.lowering.expr_of(*step.run(visit.env))
    inputs = ["state0", *(f"drive{at}" for at in range(len(drives)))]
    factors = [factor for name in inputs if (factor := decay_of(expr, name)) is not None]
    is_arithmetic = all(part.op in ("input", "const", "add", "sub", "mul", "div", "neg") for part in ancestors([expr]))
    if len(factors) < len(inputs) or not is_arithmetic or visit.lowering.settings:
        return None
    return _Update(factors[0], with_zeros([expr], inputs)[0], dict(zip(drives, factors[1:], strict=True)))


def _evaluated(expr: Expr, like: Value, *params: Tensor) -> Tensor:
    zeros = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
    return zeros + evaluate(expr, [param.flatten() for param in params])


def _scaled(fragment: Fragment, product: Product, gains: Mapping[Value, Value]) -> Product:
    """Fold the `gains` of the product's outputs into its weights."""
    own = [gains.get(wire) for wire in product.outputs]
    is_learned = any(gain.requires_grad for gain in own if gain is not None)

    def scaled(tensor: Value) -> Value:
        like = Value.like(tensor, requires_grad=tensor.requires_grad or is_learned)
        return fragment.outside(_times_gains, tensor, product.route, *own, like=like)

    return (
        replace(product, weight=scaled(product.weight), bias=product.bias and scaled(product.bias))
        if any(own)
        else product
    )


def _times_gains(tensor: Tensor, route: Tensor | None, *gains: Tensor | None) -> Tensor:
    """Multiply weights, [out, in], or a bias, [out], by the gain of the output on which each ends."""
    table = torch.stack([tensor.new_ones(len(tensor)) if gain is None else gain for gain in gains], dim=1)
    return tensor * (table.view(-1, *[1] * (tensor.ndim - 1)) if route is None else table.gather(1, route.long()))
