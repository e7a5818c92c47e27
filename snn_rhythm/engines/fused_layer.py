"""Turns one layer, for one call, into a link of a chain."""

from typing import Any

import torch
from torch import Tensor

from snn_rhythm.adapter import Gated, Phase, State, features_of
from snn_rhythm.engines.chain import Backend, Link, LinkTensors
from snn_rhythm.engines.schedule import Waves, dense_schedule, gated_schedule
from snn_rhythm.engines.stage import Stage
from snn_rhythm.engines.tracing.pause import after_pause, geometric
from snn_rhythm.engines.tracing.probe import Probe, Product
from snn_rhythm.engines.tracing.program import PASS_THROUGH
from snn_rhythm.engines.tracing.trace import Gating, trace


class FusedLayer:
    """A neuron layer over `steps` steps shaped like `x`, from step `start`. May raise `NotFusableError`."""

    def __init__(self, stage: Stage, x: Tensor, start: int, steps: int, backend: Backend) -> None:
        self.stage, self.backend, self._blank = stage, backend, x
        self._fresh = stage.starting_state(x, None)
        self.features = features_of(self._fresh)
        waves = Waves.of(stage.layer.rhythm, self.features) if isinstance(stage.layer, Gated) else None
        gating = (
            Gating.NONE if waves is None or waves.always_on else Gating.IRREGULAR if waves.wrap else Gating.PERIODIC
        )
        with torch.autocast(x.device.type, enabled=False):
            self._probe = Probe(stage, x, self._fresh)
            self.trace = trace(self._probe, gating)
        self.has_own_weights = bool(self._probe.projections)
        if waves is None or waves.always_on:
            self.visits = self._emits = dense_schedule(steps, self.features, x.device)
        else:
            self.visits = gated_schedule(waves, start, steps, x.device, self.trace.skips_off_steps)
            self._emits = gated_schedule(waves, start, steps, x.device, self.trace.silent_when_off)
        self._pause_factors: dict[str, tuple[Tensor, Tensor]] = {}

    def link(self, linear: Any, carried: State | None) -> Link:
        """The layer behind `linear` (or None), starting from `carried` (None: fresh)."""
        blank, size, probe = self._blank, self.visits.size, self._probe
        state = self._fresh if carried is None else self.stage.starting_state(blank, carried)
        params = [self._per_neuron(param) for param in probe.params]
        for name, decay in self.trace.decays(params).items():
            power, total = self._pause_factors[name] = geometric(decay, self.visits.pauses - 1)
            params += [power[0], total[0], power[1], total[1]]
        weights, route = self._weights(probe.projections) if linear is None else ([linear.weight], None)
        feedback_weights, feedback_route = self._weights(probe.feedbacks)
        has_bias = linear is not None and linear.bias is not None
        tensors = LinkTensors(
            _stack(params, blank, size),
            _stack([value.flatten(1) for value in state.values()], blank),
            _stack(weights, blank, size, size),
            linear.bias[None] if has_bias else blank.new_zeros(len(weights), size),
            _stack(feedback_weights, blank, size, size),
        )
        return Link(self.trace.program, self.visits, self._emits, tensors, route=route, feedback_route=feedback_route)

    def final_state(self, last: Tensor) -> State:
        """The kernel leaves each neuron at its last visit, [variables, B, size]; bring it to the end of the chunk."""
        state = dict(zip(self._fresh, last.unflatten(2, self.features), strict=True))
        if self.visits.is_dense:
            return state
        off = Phase(self._blank.new_zeros((), dtype=torch.bool), None)
        factors = {
            name: (power[2].view(self.features), total[2].view(self.features))
            for name, (power, total) in self._pause_factors.items()
        }

        def step(state: State) -> State:
            return self._probe.adapter.step(self.stage.layer, self._blank, state, off)[1]

        with torch.autocast(last.device.type, enabled=False):
            return after_pause(step, state, self._probe.roles, (self.visits.pauses[2] > 0).view(self.features), factors)

    def _weights(self, products: list[Product]) -> tuple[list[Tensor], Tensor | None]:
        """A matrix per product; or, if all are branches of one `routed_linear`, its matrix and route."""
        route = products[0].route if products else None
        is_one_call = all(each.route is route and each.branch == index for index, each in enumerate(products))
        if route is not None and is_one_call and self.backend.takes_routes(len(products)):
            # The kernels use the route as an address, unchecked.
            if route.shape != products[0].weight.shape or route.min() < 0 or route.max() >= len(products):
                raise ValueError(
                    f"layer {self.stage.name} needs a branch from 0 to {len(products) - 1} for each weight"
                )
            return [products[0].weight], route.to(torch.uint8).contiguous()
        return [each.masked_weight for each in products], None

    def _per_neuron(self, param: Tensor) -> Tensor:
        """[size], in float32 on the layer's device."""
        if param.device != self._blank.device and param.ndim == 0 and not param.requires_grad:
            return self._blank.new_full((self.visits.size,), param.item())  # A copy would wait for the GPU.
        return param.to(self._blank).expand(1, *self.features).reshape(-1)


def linear_link(linear: Any, x: Tensor) -> Link:
    """A linear layer at the end of a chain whose input is `x`, [T, B, ...]."""
    weight, size = linear.weight, linear.out_features
    everyone = dense_schedule(len(x), (size,), x.device)
    biases = weight.new_zeros(1, size) if linear.bias is None else linear.bias[None]
    empty = weight.new_empty
    tensors = LinkTensors(empty(0, size), empty(0, x.shape[1], size), weight[None], biases, empty(0, size, size))
    return Link(PASS_THROUGH, everyone, everyone, tensors)


def _stack(tensors: list[Tensor], like: Tensor, *shape: int) -> Tensor:
    """Without a copy for one tensor, and [0, *shape] for none."""
    if not tensors:
        return like.new_empty(0, *shape)
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)
