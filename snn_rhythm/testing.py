"""Checks that an adapter gates its neuron correctly. Run them in your own tests:

```python
from snn_rhythm.testing import check_conformance

check_conformance(lambda: MyNeuron(), input_shape=(7,))
```

Each check takes a function that builds a fresh, ungated neuron, and an input [T, B, ...]. It raises AssertionError.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm.adapter import Role, State, features_of
from snn_rhythm.frontends.sequential import Sequential, StreamState
from snn_rhythm.gating.gates import gate
from snn_rhythm.gating.registry import adapter_for
from snn_rhythm.phase import Phase
from snn_rhythm.rhythms.rhythm import Rhythm

Factory = Callable[[], nn.Module]


def check_conformance(make: Factory, input_shape: Sequence[int], *, scale: float = 1.0, fused: bool = False) -> None:
    """Run every check on seeded random input.

    Args:
        make: Builds the neuron.
        input_shape: Of one step of one sample.
        scale: Of the input. It must be large enough to make the neuron spike.
        fused: Also require that the fused engine runs the neuron and agrees with the reference.
    """
    noise = torch.randn(24, 3, *input_shape, generator=torch.Generator().manual_seed(0))
    x = scale * (noise + 0.5)
    check_always_on(make, x)
    check_silence_and_holding(make, x)
    check_own_time(make, x)
    check_reset_on_waking(make, x)
    if fused:
        check_engines_agree(Sequential(gate(_build(make), _uneven_rhythm())), x)


def check_always_on(make: Factory, x: Tensor) -> None:
    """Behind an open gate the neuron gives the bare neuron's outputs, state and gradients."""
    bare = _results(Sequential(_build(make), engine="reference"), x, None)
    _require(bool(bare["output"].any()), "the neuron never responded, so nothing was checked: raise `scale`")
    gated = Sequential(gate(_build(make), Rhythm.always_on()), engine="reference")
    _require_close(_results(gated, x, None, only=bare), bare, 1e-5)


def check_silence_and_holding(make: Factory, x: Tensor) -> None:
    """An off neuron emits no spike, or its held voltage. Its held variables keep every bit, and free ones run on."""
    neuron, twin, rhythm = _build(make), _build(make), _uneven_rhythm()
    adapter = adapter_for(gate(neuron, rhythm))
    gate(twin, rhythm)
    state = adapter.initial_state(neuron, x[0])
    shape = rhythm.fit(features_of(state))
    for t, step in enumerate(x):
        on = rhythm.at(t).view(shape)
        # The bare equations, which may consult the gate but are not held by it.
        bare_output, bare = adapter.step(twin, step, state, twin.phase_at(t, state))  # type: ignore[operator]
        output, new = adapter.call(neuron, step, state, t)
        resting: dict[Role, Any] = {Role.HELD: state, Role.SPIKE: dict.fromkeys(state, 0), Role.FREE: bare}
        expected = {name: resting[adapter.role(neuron, name)][name] for name in state}
        source = next((name for name in state if bare[name] is bare_output), adapter.output_variable(neuron))
        expected_output = 0 if source is None else expected[source]
        _require(not (~on & (output != expected_output)).any(), f"an off neuron emitted at step {t}")
        for name, value in new.items():
            _require(not (~on & (value != expected[name])).any(), f"{name} is wrong in an off neuron at step {t}")
        state = new


def check_own_time(make: Factory, x: Tensor) -> None:
    """On its on-steps the neuron gives what the bare neuron gives when fed only those steps.

    A pause leaves two marks on the bare neuron: spikes that feed back are gone, and free variables have run on.
    """
    bare, rhythm = _build(make), _common_rhythm()
    dormant = gate(_build(make), rhythm)
    adapter, on = adapter_for(dormant), rhythm.mask(len(x))
    state, outputs = adapter.initial_state(dormant, x[0]), []
    roles = {name: adapter.role(dormant, name) for name in state}
    # Only a gated neuron has a variable for a reset that it owes, and `check_reset_on_waking` looks into that.
    awake = bare if adapter.initial_state(bare, x[0]).keys() == state.keys() else dormant
    for step, is_on in zip(x, on, strict=True):
        if is_on:
            output, state = adapter.step(awake, step, state, None if awake is bare else Phase(is_on, None))
            outputs.append(output)
        else:
            new = adapter.step(dormant, step, state, Phase(is_on, None))[1]
            state |= {name: new[name] for name, role in roles.items() if role is Role.FREE}
            state |= {name: torch.zeros_like(new[name]) for name, role in roles.items() if role is Role.SPIKE}
    expected = {"the output on the on-steps": torch.stack(outputs), **state}
    y, last = Sequential(gate(_build(make), rhythm), engine="reference").stream(x)
    _require_close({"the output on the on-steps": y[on], **last.layers["0"]}, expected, 1e-5)


def check_reset_on_waking(make: Factory, x: Tensor) -> None:
    """A last spike that acts only on its own neuron's held variables is a reset, and no pause makes it disappear."""
    bare, rhythm = _build(make), _common_rhythm()
    adapter, on = adapter_for(bare), rhythm.mask(len(x))
    state, outputs = adapter.initial_state(bare, x[0]), []
    if not _is_reset_by_its_spike(bare, x[0], state):
        return
    for step in x[on]:
        output, state = adapter.step(bare, step, state, None)
        outputs.append(output)
    y = Sequential(gate(_build(make), rhythm), engine="reference")(x)
    name = "a reset that is owed over a pause is not paid on waking; the output"
    _require_close({name: y[on]}, {name: torch.stack(outputs)}, 1e-5)


def _is_reset_by_its_spike(bare: nn.Module, x: Tensor, state: State) -> bool:
    adapter = adapter_for(bare)
    roles = {name: adapter.role(bare, name) for name in state}
    spikes = [name for name in state if roles[name] is Role.SPIKE and not adapter.feeds_back(bare, name)]
    if not spikes or Role.FREE in roles.values():
        return False
    is_first = torch.arange(state[spikes[0]].numel(), device=x.device).view_as(state[spikes[0]]) == 0
    charged = {name: value + 0.5 * (name not in spikes) for name, value in state.items()}
    quiet, fired = (
        adapter.step(bare, x, charged | {name: (is_first * spike).to(x) for name in spikes}, None)[1]
        for spike in (0, 1)
    )
    return all(torch.equal(quiet[name][~is_first], fired[name][~is_first]) for name in state)


def check_engines_agree(net: Sequential, x: Tensor, state: StreamState | None = None, tolerance: float = 1e-4) -> None:
    """The fused engine gives the reference's output, last state and gradients, relative to their largest entries."""
    engine, results = net.engine, []
    try:
        for net.engine in ("fused", "reference"):
            results.append(_results(net, x, state))
    finally:
        net.engine = engine
    _require_close(results[0], results[1], tolerance)


def _build(make: Factory) -> nn.Module:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return make()


def _common_rhythm() -> Rhythm:
    return Rhythm.from_steps(period=5, on=2, shift=1)


def _uneven_rhythm() -> Rhythm:
    return Rhythm(period=(2, 6), duty=(0.3, 0.8), seed=1)


def _results(net: Sequential, x: Tensor, state: StreamState | None, only: State | None = None) -> State:
    """Returns by name the output, the last state, and the gradients of a random weighting of them all."""
    leaves = {"the input": x.detach().requires_grad_()}
    leaves |= {name: parameter for name, parameter in net.named_parameters() if parameter.requires_grad}
    if state is not None:
        state = state.detach()
        leaves |= {f"the starting {name}": value.requires_grad_() for name, value in _variables(state).items()}
    output, last = net.stream(leaves["the input"], state)
    variables = {name: value for name, value in _variables(last).items() if only is None or name in only}
    results = {"output": output, **variables}
    generator = torch.Generator().manual_seed(0)
    loss = sum((value * torch.randn(value.shape, generator=generator).to(value)).sum() for value in results.values())
    grads = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True, materialize_grads=True)  # type: ignore[arg-type]
    return results | {f"the gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)}


def _variables(state: StreamState) -> State:
    return {f"{name} of layer {layer}": value for layer, own in state.layers.items() for name, value in own.items()}


def _require_close(actual: State, expected: State, tolerance: float) -> None:
    _require(actual.keys() == expected.keys(), f"expected {list(expected)}, got {list(actual)}")
    for name, value in expected.items():
        margin = tolerance * max(value.detach().abs().max().item(), 1e-2)
        torch.testing.assert_close(actual[name], value, rtol=0, atol=margin, msg=f"{name}: {{}}".format)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)
