"""Restates the SpikingJelly nodes whose own step is one opaque operator, of which no kernel could be made."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.adapter import State

Equations = Callable[[Any, Tensor, State], tuple[Tensor, State]]


def _fire(node: Any, v: Tensor, spike_function: Any = None) -> tuple[Tensor, State]:
    spike = (spike_function or node.surrogate_function)(v - node.v_threshold)
    fired = spike.detach() if node.detach_reset else spike
    if node.v_reset is None:
        return spike, {"v": node.apply_soft_reset(v, fired, node.v_threshold)}
    return spike, {"v": node.apply_hard_reset(v, fired, node.v_reset)}


def _leak(node: Any, x: Tensor, v: Tensor, scaled: Callable[[Tensor], Tensor]) -> Tensor:
    excess = v - node.v_reset if node.v_reset else v
    return v + scaled(x - excess) if node.decay_input else v - scaled(excess) + x


def _parabola(node: Any, v: Tensor) -> Tensor:
    return node.a0 * (v - node.v_rest) * (v - node.v_c)


def _spike_without_gradient(x: Tensor) -> Tensor:
    return (x >= 0).to(x.dtype)


def _perfect(node: Any, x: Tensor, state: State) -> tuple[Tensor, State]:
    return _fire(node, state["v"] + x)


def _leaky(node: Any, x: Tensor, state: State) -> tuple[Tensor, State]:
    return _fire(node, _leak(node, x, state["v"], lambda change: change / node.tau))


def _parametric(node: Any, x: Tensor, state: State) -> tuple[Tensor, State]:
    return _fire(node, _leak(node, x, state["v"], lambda change: change * node.w.sigmoid()))


def _online(node: Any, x: Tensor, state: State) -> tuple[Tensor, State]:
    v = _leak(node, x, state["v"].detach() if node.training else state["v"], lambda change: change / node.tau)
    return _fire(node, v, None if node.training else _spike_without_gradient)


def _quadratic(node: Any, x: Tensor, state: State) -> tuple[Tensor, State]:
    return _fire(node, state["v"] + (x + _parabola(node, state["v"])) / node.tau)


def _exponential(node: Any, x: Tensor, state: State) -> tuple[Tensor, State]:
    v = state["v"]
    upswing = node.delta_T * torch.exp((v - node.theta_rh) / node.delta_T)
    return _fire(node, v + (x + node.v_rest - v + upswing) / node.tau)


def _izhikevich(node: Any, x: Tensor, state: State) -> tuple[Tensor, State]:
    v, w = state["v"], state["w"]
    v = v + (x + _parabola(node, v) - w) / node.tau
    spike, new = _fire(node, v)
    return spike, new | {"w": w + (node.a * (v - node.v_rest) - w) / node.tau_w + node.b * spike}


def _complementary(node: Any, x: Tensor, state: State) -> tuple[Tensor, State]:
    v = state["v"] - state["v"] / node.tau + x
    has_gradient = node.training or not node.surrogate_function.spiking
    spike = (node.surrogate_function if has_gradient else _spike_without_gradient)(v - node.v_threshold)
    m = state["m"] * torch.sigmoid(v / node.tau) + spike
    return spike, {"v": v - spike * (node.v_threshold + torch.sigmoid(m)), "m": m}


EQUATIONS: dict[str, Equations] = {
    "adapt.IzhikevichNode": _izhikevich,
    "integrate_and_fire.HalfThresholdIFNode": _perfect,
    "integrate_and_fire.IFNode": _perfect,
    "lif.LIFNode": _leaky,
    "lif_variants.ComplementaryLIFNode": _complementary,
    "nonlinear_if.EIFNode": _exponential,
    "nonlinear_if.QIFNode": _quadratic,
    "online_learning._OnlineLIFNode": _online,
    "plif.ParametricLIFNode": _parametric,
}
"""Each is listed under the class that defines the step."""
